// Expands a tile of an int4 weight, for a matmul in floating point.
#pragma once

#include "../threads.h"

namespace nt {

// A group is 32 values in 16 bytes: the first half in the low bits, the second in the high ones. Its
// range is a step and a minimum. out is (rows, groups * 32), and the weight has `stride` groups a row.
template <class T>
void expand_int4(const int8_t* values, const fp16* ranges, T* out, i64 rows, i64 groups, i64 stride) {
  constexpr i64 kGroup = 32, kGroupBytes = kGroup / 2;
  parallel_rows(rows, groups * kGroup, [=](i64 row) {
    for (i64 first = 0; first < groups; first += kLanes / 2) {
      i64 count = std::min<i64>(kLanes / 2, groups - first);
      Vec range = load(ranges + 2 * (row * stride + first), 2 * count);
      for (i64 g = 0; g < count; g++) {
        float step = range[2 * g], minimum = range[2 * g + 1];
        for (i64 i = 0; i < kGroupBytes; i += kLanes) {
          Ints bytes = load(values + kGroupBytes * (row * stride + first + g) + i);
          T* to = out + kGroup * (row * groups + first + g) + i;
          store(to, to_float(bytes & 15) * step + minimum);
          store(to + kGroup / 2, to_float(bytes >> 4 & 15) * step + minimum);
        }
      }
    }
  });
}

}  // namespace nt
