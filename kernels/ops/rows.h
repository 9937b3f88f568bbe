// Two small ops, so that a pass needs none of torch's and can be replayed.
#pragma once

#include "../threads.h"

namespace nt {

// out (width) = the sum of x's rows, added to what is there if accumulate.
template <class T>
void sum_rows(const T* x, float* out, i64 rows, i64 width, bool accumulate) {
  constexpr i64 kColumns = 256, kRows = 64;  // summed apart, or one long chain of additions would lose digits
  parallel_rows(ceil_div(width, kColumns), rows * kColumns, [=](i64 part) {
    i64 first = part * kColumns;
    for (i64 row = 0; row < std::max<i64>(rows, 1); row += kRows) {
      each_vector(std::min(kColumns, width - first), [=](i64 i, i64 n) NT_LAMBDA {
        Vec sum{};
        for (i64 r = row; r < std::min(rows, row + kRows); r++) sum += load(x + r * width + first + i, n);
        store(out + first + i, accumulate || row ? sum + load(out + first + i, n) : sum, n);
      });
    }
  });
}

// table[slots[i]] = x[i]
inline void put_rows(float* table, const i64* slots, const float* x, i64 stride, i64 rows, i64 width) {
  parallel_rows(rows, width, [=](i64 row) { std::copy_n(x + row * stride, width, table + slots[row] * width); });
}

}  // namespace nt
