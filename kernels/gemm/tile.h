// The register tile under every matrix product: a micro-kernel's multiply_add, looped over packed operands.
#pragma once

#include "unit_tile.h"

namespace nt {

// Adds the outer product of a's and b's first words to sum, and moves both on by a word.
template <class Kernel, int kRows, int kVectors>
NT_INLINE void add_word(typename Kernel::Accumulator (&sum)[kRows][kVectors], LeftOperand& a, RightOperand& b) {
  using Words = typename Kernel::Accumulator;
  Words columns[kVectors];
  NT_UNROLL for (int v = 0; v < kVectors; v++) columns[v] = (Words)load(b.words + v * kLanes);
  NT_UNROLL for (int r = 0; r < kRows; r++) {
    uint32_t word;
    std::memcpy(&word, a.words + r * a.row_stride, sizeof word);
    Words broadcast = (Words)(Bits{} + word);
    NT_UNROLL for (int v = 0; v < kVectors; v++) sum[r][v] = Kernel::multiply_add(sum[r][v], broadcast, columns[v]);
  }
  a.words += a.word_stride;
  b.words += b.stride;
}

// sum = a x b; words > 0.
template <class Kernel, int kRows, int kVectors>
NT_INLINE void sum_tile(Vec (&sum)[kRows][kVectors], LeftOperand a, RightOperand b, i64 words) {
  NT_UNROLL for (int r = 0; r < kRows; r++) {
    NT_UNROLL for (int v = 0; v < kVectors; v++) sum[r][v] = Vec{};
  }
  if constexpr (kVectors == 2 && kRows == Kernel::kTileRows) {  // so small a step that the loop's own cost shows
    _Pragma("GCC unroll 4") for (i64 word = 0; word < words; word++) add_word<Kernel>(sum, a, b);
  } else if constexpr (kVectors > 1) {
    do add_word<Kernel>(sum, a, b);
    while (--words);
  } else {  // too few sums to hide the latency, so words take turns among several sets
    constexpr int kSets = kRows > 3 ? 2 : 4;
    Vec sets[kSets][kRows][1];
    NT_UNROLL for (int set = 0; set < kSets; set++) {
      NT_UNROLL for (int r = 0; r < kRows; r++) sets[set][r][0] = Vec{};
    }
    for (; words >= kSets; words -= kSets) {
      NT_UNROLL for (int set = 0; set < kSets; set++) add_word<Kernel>(sets[set], a, b);
    }
    for (; words; words--) add_word<Kernel>(sets[0], a, b);
    NT_UNROLL for (int r = 0; r < kRows; r++) {
      NT_UNROLL for (int set = 0; set < kSets; set += 2) sum[r][0] += sets[set][r][0] + sets[set + 1][r][0];
    }
  }
}

template <int kRows, int kVectors, class T>
NT_INLINE void write_tile(const Vec (&sum)[kRows][kVectors], Output<T> c, i64 columns) {
  NT_UNROLL for (int r = 0; r < kRows; r++, c.data += c.stride) {
    NT_UNROLL for (int v = 0; v < kVectors; v++) {
      i64 n = v + 1 < kVectors ? kLanes : columns - v * kLanes;
      Vec value = sum[r][v];
      if (c.bias) value += load(c.bias + v * kLanes, n);
      if (c.accumulate) value += load(c.data + v * kLanes, n);
      store(c.data + v * kLanes, value, n);
    }
  }
}

template <class Kernel, int kRows, int kVectors, class T>
NT_NOINLINE void tile(const LeftOperand& a, const RightOperand& b, const Output<T>& c, i64 columns, i64 words) {
  NT_UNROLL for (int r = 0; r < kRows; r++) {
    NT_UNROLL for (int v = 0; v < kVectors; v++) {
      if (v * kLanes * sizeof(T) % kLineBytes == 0) __builtin_prefetch(c.data + r * c.stride + v * kLanes, 1);
    }
  }
  Vec sum[kRows][kVectors];
  sum_tile<Kernel>(sum, a, b, words);
  // The common cases pass constants, which leaves no branch among their stores.
  if (kRows < Kernel::kTileRows || columns < kVectors * kLanes || c.bias) write_tile(sum, c, columns);
  else if (c.accumulate) write_tile(sum, Output<T>{c.data, c.stride, true}, kVectors * kLanes);
  else write_tile(sum, Output<T>{c.data, c.stride}, kVectors * kLanes);
}

// Picks the smallest tile that covers rows x columns, or the full one.
template <class Kernel, int kRows = Kernel::kTileRows, int kVectors = Kernel::kTileVectors, class T>
NT_INLINE void fitted_tile(const LeftOperand& a, const RightOperand& b, const Output<T>& c, i64 rows, i64 columns,
                           i64 words) {
  if constexpr (kVectors > 1 && kRows == Kernel::kTileRows) {
    if (columns <= (kVectors - 1) * kLanes) {
      return fitted_tile<Kernel, kRows, kVectors - 1>(a, b, c, rows, columns, words);
    }
  }
  if constexpr (kRows > 1) {
    if (rows < kRows) return fitted_tile<Kernel, kRows - 1, kVectors>(a, b, c, rows, columns, words);
  }
  tile<Kernel, kRows, kVectors>(a, b, c, columns, words);
}

// Attention's and LoRA's products are so shallow that a call and a branch for each tile would count.
template <class Kernel, bool kAccumulate, class T, int kVectors = Kernel::kTileVectors>
NT_NOINLINE void whole_tiles(LeftOperand a, RightOperand b, T* out, i64 stride, i64 rows, i64 columns, i64 words) {
  constexpr i64 kColumns = kVectors * kLanes;
  i64 done = round_down(columns, kColumns);
  for (i64 row = 0; done && row < rows; row += Kernel::kTileRows) {
    for (i64 column = 0; column < done; column += kColumns) {
      Vec sum[Kernel::kTileRows][kVectors];
      sum_tile<Kernel>(sum, a.at(row, 0), b.at(0, column), words);
      write_tile(sum, Output<T>{out + row * stride + column, stride, kAccumulate}, kColumns);
    }
  }
  if constexpr (kVectors > 1) {
    i64 rest = columns - done;
    if (!rest) return;
    whole_tiles<Kernel, kAccumulate, T, kVectors - 1>(a, b.at(0, done), out + done, stride, rows, rest, words);
  }
}

template <class Kernel, class T>
void multiply_in_registers(LeftOperand a, RightOperand b, Output<T> c, i64 rows, i64 columns, i64 words) {
  i64 whole_rows = round_down(rows, Kernel::kTileRows);
  i64 whole_columns = round_down(columns, kLanes);
  auto interior = c.accumulate ? whole_tiles<Kernel, true, T> : whole_tiles<Kernel, false, T>;
  interior(a, b, c.data, c.stride, whole_rows, whole_columns, words);

  // The right and the bottom edge.
  i64 first_row = whole_columns < columns ? 0 : whole_rows;
  for (i64 row = first_row; row < rows; row += Kernel::kTileRows) {
    i64 first_column = row < whole_rows ? whole_columns : 0;
    for (i64 column = first_column; column < columns; column += Kernel::kTileColumns) {
      fitted_tile<Kernel>(a.at(row, 0), b.at(0, column), c.at(row, column), rows - row, columns - column, words);
    }
  }
}

// c (rows, columns) = a (rows, words) x b (words, columns), for operands in cache; words > 0, and no bias.
template <class Kernel, class T>
NT_INLINE void multiply(LeftOperand a, RightOperand b, Output<T> c, i64 rows, i64 columns, i64 words) {
  if constexpr (Kernel::kIsUnit) unit_multiply<typename Kernel::Unit>(a, b, c, rows, columns, words);
  else multiply_in_registers<Kernel>(a, b, c, rows, columns, words);
}

}  // namespace nt
