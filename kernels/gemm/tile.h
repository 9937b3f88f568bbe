// The register tile under every matrix product, in matmul.h and in attention alike.
#pragma once

#include "pack.h"

namespace nt {

constexpr int kTileRows = 6, kTileColumns = kTileVectors * kLanes;

// A right operand, (words, columns), readable in whole vectors.
struct Right {
  const float* words;
  i64 stride;

  Right at(i64 word, i64 column) const { return {words + word * stride + column, stride}; }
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

template <bool kPairs, int kRows, int kVectors>
NT_INLINE void add_word(Vec (&sum)[kRows][kVectors], Left& a, Right& b) {
  Vec column[kVectors];
  NT_UNROLL for (int v = 0; v < kVectors; v++) column[v] = load(b.words + v * kLanes);
  NT_UNROLL for (int r = 0; r < kRows; r++) {
    uint32_t bits;
    std::memcpy(&bits, a.words + r * a.row_stride, sizeof bits);
    Vec word = (Vec)(Bits{} + bits);
    NT_UNROLL for (int v = 0; v < kVectors; v++) {
      if constexpr (kPairs) sum[r][v] = dot_pairs(sum[r][v], word, column[v]);
      else sum[r][v] += word * column[v];
    }
  }
  a.words += a.word_stride;
  b.words += b.stride;
}

// sum = a x b; words > 0.
template <bool kPairs, int kRows, int kVectors>
NT_INLINE void sum_tile(Vec (&sum)[kRows][kVectors], Left a, Right b, i64 words) {
  NT_UNROLL for (int r = 0; r < kRows; r++) {
    NT_UNROLL for (int v = 0; v < kVectors; v++) sum[r][v] = Vec{};
  }
  if constexpr (kVectors > 1) {
    do add_word<kPairs>(sum, a, b);
    while (--words);
  } else {  // so few sums would wait for each other: words take turns among several sets
    constexpr int kSets = kRows > 3 ? 2 : 4;
    Vec sets[kSets][kRows][1];
    NT_UNROLL for (int set = 0; set < kSets; set++) {
      NT_UNROLL for (int r = 0; r < kRows; r++) sets[set][r][0] = Vec{};
    }
    for (; words >= kSets; words -= kSets) {
      NT_UNROLL for (int set = 0; set < kSets; set++) add_word<kPairs>(sets[set], a, b);
    }
    for (; words; words--) add_word<kPairs>(sets[0], a, b);
    NT_UNROLL for (int r = 0; r < kRows; r++) {
      NT_UNROLL for (int set = 0; set < kSets; set += 2) sum[r][0] += sets[set][r][0] + sets[set + 1][r][0];
    }
  }
}

template <int kRows, int kVectors, class T>
NT_INLINE void write_tile(const Vec (&sum)[kRows][kVectors], Output<T> c, i64 columns) {
  NT_UNROLL for (int r = 0; r < kRows; r++, c.out += c.stride) {
    NT_UNROLL for (int v = 0; v < kVectors; v++) {
      i64 n = v + 1 < kVectors ? kLanes : columns - v * kLanes;
      Vec value = sum[r][v];
      if (c.bias) value += load(c.bias + v * kLanes, n);
      if (c.accumulate) value += load(c.out + v * kLanes, n);
      store(c.out + v * kLanes, value, n);
    }
  }
}

template <bool kPairs, int kRows, int kVectors, class T>
__attribute__((noinline)) void tile(const Left& a, const Right& b, const Output<T>& c, i64 columns, i64 words) {
  NT_UNROLL for (int r = 0; r < kRows; r++) {
    NT_UNROLL for (int v = 0; v < kVectors; v++) {
      if (v * kLanes * sizeof(T) % 64 == 0) __builtin_prefetch(c.out + r * c.stride + v * kLanes, 1);
    }
  }
  Vec sum[kRows][kVectors];
  sum_tile<kPairs>(sum, a, b, words);
  if (kRows < kTileRows || columns < kVectors * kLanes || c.bias) write_tile(sum, c, columns);
  else if (c.accumulate) write_tile(sum, Output<T>{c.out, c.stride, true}, kVectors * kLanes);
  else write_tile(sum, Output<T>{c.out, c.stride}, kVectors * kLanes);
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

// Attention's and LoRA's products are so shallow that a call and a branch for each tile would count.
template <bool kPairs, bool kAccumulate, int kVectors = kTileVectors, class T>
__attribute__((noinline)) void whole_tiles(Left a, Right b, T* out, i64 stride, i64 rows, i64 columns, i64 words) {
  constexpr i64 kColumns = kVectors * kLanes;
  i64 done = columns / kColumns * kColumns;
  for (i64 row = 0; done && row < rows; row += kTileRows) {
    for (i64 column = 0; column < done; column += kColumns) {
      Vec sum[kTileRows][kVectors];
      sum_tile<kPairs>(sum, a.at(row, 0), b.at(0, column), words);
      write_tile(sum, Output<T>{out + row * stride + column, stride, kAccumulate}, kColumns);
    }
  }
  if constexpr (kVectors > 1) {
    if (done == columns) return;
    whole_tiles<kPairs, kAccumulate, kVectors - 1>(a, b.at(0, done), out + done, stride, rows, columns - done, words);
  }
}

// c (rows, columns) = a (rows, words) x b (words, columns), for operands in cache; words > 0, and no bias.
template <bool kPairs, class T>
void multiply(Left a, Right b, Output<T> c, i64 rows, i64 columns, i64 words) {
  i64 whole_rows = rows / kTileRows * kTileRows, whole_columns = columns / kLanes * kLanes;
  auto run = c.accumulate ? whole_tiles<kPairs, true, kTileVectors, T> : whole_tiles<kPairs, false, kTileVectors, T>;
  run(a, b, c.out, c.stride, whole_rows, whole_columns, words);
  for (i64 row = whole_columns < columns ? 0 : whole_rows; row < rows; row += kTileRows) {
    for (i64 column = row < whole_rows ? whole_columns : 0; column < columns; column += kTileColumns) {
      fitted_tile<kPairs>(a.at(row, 0), b.at(0, column), c.at(row, column), rows - row, columns - column, words);
    }
  }
}

}  // namespace nt
