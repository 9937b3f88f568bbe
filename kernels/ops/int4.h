// Expands an int4 weight for a matmul in floating point: a tile at a time, or in registers.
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

// For DotMatmul, which takes a group at a time.
struct Int4Weight {
  static constexpr int kStep = 32;
  const int8_t* values;
  const fp16* ranges;
  i64 groups;  // of a row

  NT_INLINE Vec vector(i64 row, i64 k, int v, i64) const {
    constexpr int kBytes = kStep / 2;
    i64 group = row * groups + k / kStep;
    Ints bytes = load(values + kBytes * group + v * kLanes % kBytes);
    Vec levels = to_float((v * kLanes < kBytes ? bytes : bytes >> 4) & 15);
    return levels * splat_half(ranges[2 * group]) + splat_half(ranges[2 * group + 1]);
  }
  NT_INLINE void ask_for(i64 row, i64 k, i64 count) const {
    prefetch(values, (row * groups * kStep + k) / 2, count / 2);
  }

  static NT_INLINE Vec splat_half(fp16 x) { return Isa::from_fp16(Halves{} + x.bits); }
};

}  // namespace nt
