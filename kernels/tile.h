// The register tile under every matrix product, in matmul.h and in attention alike.
#pragma once

#include "pack.h"

namespace nt {

constexpr int kTileRows = 6, kTileColumns = kTileVectors * kLanes;

// A right operand, (words, columns), readable in whole vectors.
struct Right {
  const float* words;
  i64 stride;
};

// Where a product goes: out = product + bias, added to what is there if accumulate.
template <class T>
struct Output {
  T* out;
  i64 stride;
  bool accumulate = false;
  const float* bias = nullptr;

  Output at(i64 row, i64 column) const {
    return {out + row * stride + column, stride, accumulate, bias ? bias + column : nullptr};
  }
};

template <bool kPairs, int kRows, int kVectors, class T>
__attribute__((noinline)) void tile(const Left& a, const Right& b, const Output<T>& c, i64 columns, i64 words) {
  Vec sum[kRows][kVectors];
  NT_UNROLL for (int r = 0; r < kRows; r++) {
    NT_UNROLL for (int v = 0; v < kVectors; v++) {
      sum[r][v] = Vec{};
      if (v * kLanes * sizeof(T) % 64 == 0) __builtin_prefetch(c.out + r * c.stride + v * kLanes, 1);
    }
  }
  const float *left = a.words, *right = b.words;
  do {
    Vec column[kVectors];
    NT_UNROLL for (int v = 0; v < kVectors; v++) column[v] = load(right + v * kLanes);
    NT_UNROLL for (int r = 0; r < kRows; r++) {
      uint32_t bits;
      std::memcpy(&bits, left + r * a.row_stride, sizeof bits);
      Vec word = (Vec)(Bits{} + bits);
      NT_UNROLL for (int v = 0; v < kVectors; v++) {
        if constexpr (kPairs) sum[r][v] = dot_pairs(sum[r][v], word, column[v]);
        else sum[r][v] += word * column[v];
      }
    }
    left += a.word_stride;
    right += b.stride;
  } while (--words);

  const Output<T> to = c;  // a copy, which the stores cannot alias
  auto write_out = [&](i64 width, const float* bias, bool accumulate) __attribute__((always_inline)) {
    NT_UNROLL for (int r = 0; r < kRows; r++) {
      NT_UNROLL for (int v = 0; v < kVectors; v++) {
        i64 n = v + 1 < kVectors ? kLanes : width - v * kLanes;
        T* out = to.out + r * to.stride + v * kLanes;
        Vec value = sum[r][v];
        if (bias) value += load(bias + v * kLanes, n);
        if (accumulate) value += load(out, n);
        store(out, value, n);
      }
    }
  };
  // Attention's and LoRA's products are so shallow that these branches count.
  if (kRows < kTileRows || columns < kVectors * kLanes || to.bias) write_out(columns, to.bias, to.accumulate);
  else if (to.accumulate) write_out(kVectors * kLanes, nullptr, true);
  else write_out(kVectors * kLanes, nullptr, false);
}

// Picks the smallest tile that covers rows x columns, or the full one.
template <bool kPairs, int kRows = kTileRows, int kVectors = kTileVectors, class T>
NT_INLINE void fitted_tile(const Left& a, const Right& b, const Output<T>& c, i64 rows, i64 columns, i64 words) {
  if constexpr (kVectors > 1 && kRows == kTileRows) {
    if (columns <= (kVectors - 1) * kLanes) {
      return fitted_tile<kPairs, kRows, kVectors - 1>(a, b, c, rows, columns, words);
    }
  }
  if constexpr (kRows > 1) {
    if (rows < kRows) return fitted_tile<kPairs, kRows - 1, kVectors>(a, b, c, rows, columns, words);
  }
  tile<kPairs, kRows, kVectors>(a, b, c, columns, words);
}

// c (rows, columns) = a (rows, words) x b (words, columns), for operands in cache; words > 0.
template <bool kPairs, class T>
void multiply(Left a, Right b, Output<T> c, i64 rows, i64 columns, i64 words) {
  for (i64 row = 0; row < rows; row += kTileRows) {
    Left left{a.words + row * a.row_stride, a.row_stride, a.word_stride};
    for (i64 column = 0; column < columns; column += kTileColumns) {
      fitted_tile<kPairs>(left, {b.words + column, b.stride}, c.at(row, column), rows - row, columns - column, words);
    }
  }
}

}  // namespace nt
