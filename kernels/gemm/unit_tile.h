// The tiles of a matrix unit, which take the place of the register tile where a processor has one.
#pragma once

#include "pack.h"

namespace nt {

constexpr i64 kUnitSide = 16;  // rows, columns and words of a tile

// Has the words of Bf16Kernel. A left operand's must lie next to each other.
template <class MatrixUnit>
struct UnitKernel : Bf16Kernel {
  using Unit = MatrixUnit;
  using InUse = typename Unit::InUse;
  static constexpr bool kIsUnit = true;
  static constexpr int kTileRows = 2 * kUnitSide, kTileColumns = 2 * kUnitSide;
  static constexpr i64 kWordStep = kUnitSide;
  static constexpr i64 kCacheShares = 2;
};

// Up to 2 x 2 tiles of sums. Tiles 4 and 5 hold the left operand, and 6 and 7 the right one.
template <class Unit, bool kTall = true, bool kWide = true>
struct UnitSums {
  static NT_INLINE void clear() {
    Unit::template clear<0>();
    if (kWide) Unit::template clear<1>();
    if (kTall) Unit::template clear<2>();
    if (kTall && kWide) Unit::template clear<3>();
  }

  static NT_INLINE void load(const float* p, i64 stride) {
    Unit::template load<0>(p, stride);
    if (kWide) Unit::template load<1>(p + kUnitSide, stride);
    if (kTall) Unit::template load<2>(p + kUnitSide * stride, stride);
    if (kTall && kWide) Unit::template load<3>(p + kUnitSide * stride + kUnitSide, stride);
  }

  static NT_INLINE void store(float* p, i64 stride) {
    Unit::template store<0>(p, stride);
    if (kWide) Unit::template store<1>(p + kUnitSide, stride);
    if (kTall) Unit::template store<2>(p + kUnitSide * stride, stride);
    if (kTall && kWide) Unit::template store<3>(p + kUnitSide * stride + kUnitSide, stride);
  }

  // Of 16 words.
  template <bool kReadsRightOnce = false>
  static NT_INLINE void add_product(const float* a, i64 a_stride, const float* b, i64 b_stride) {
    Unit::template load<4>(a, a_stride);
    Unit::template load<6, kReadsRightOnce>(b, b_stride);
    Unit::template multiply_add<0, 4, 6>();
    if (kWide) Unit::template load<7, kReadsRightOnce>(b + kUnitSide, b_stride);
    if (kWide) Unit::template multiply_add<1, 4, 7>();
    if (kTall) Unit::template load<5>(a + kUnitSide * a_stride, a_stride);
    if (kTall) Unit::template multiply_add<2, 5, 6>();
    if (kTall && kWide) Unit::template multiply_add<3, 5, 7>();
  }
};

// Sums that are readable in whole vectors, into a row of c.
template <class T>
NT_INLINE void write_sums(const float* sums, Output<T> c, i64 columns) {
  each_vector(columns, [&](i64 i, i64 n) NT_LAMBDA {
    Vec value = load(sums + i);
    if (c.bias) value += load(c.bias + i, n);
    store(c.data + i, c.accumulate ? value + load(c.data + i, n) : value, n);
  });
}

// Operands that fill no whole tile are copied into one.
template <class Unit, bool kTall, bool kWide, class T>
NT_INLINE void unit_block(LeftOperand a, RightOperand b, Output<T> c, i64 rows, i64 columns, i64 words) {
  using Sums = UnitSums<Unit, kTall, kWide>;
  constexpr i64 kRows = (1 + kTall) * kUnitSide, kColumns = (1 + kWide) * kUnitSide;
  alignas(kLineBytes) float left[kRows * kUnitSide], right[kUnitSide * kColumns], sums[kRows * kColumns];
  bool is_in_place = std::is_same_v<T, float> && rows >= kRows && columns >= kColumns;
  if (is_in_place && c.accumulate) Sums::load(reinterpret_cast<float*>(c.data), c.stride);
  else Sums::clear();
  for (i64 word = 0; word < words; word += kUnitSide) {
    LeftOperand x = a.at(0, word);
    RightOperand y = b.at(word, 0);
    i64 count = words - word;
    if (count < kUnitSide || rows < kRows) {
      for (i64 r = 0; r < kRows; r++) store(left + r * kUnitSide, r < rows ? load(x.at(r, 0).words, count) : Vec{});
      x = {left, kUnitSide, 1};
    }
    if (count < kUnitSide) {
      for (i64 i = 0; i < kUnitSide * kColumns; i += kLanes) {
        store(right + i, i / kColumns < count ? load(y.at(i / kColumns, i % kColumns).words) : Vec{});
      }
      y = {right, kColumns};
    }
    Sums::add_product(x.words, x.row_stride, y.words, y.stride);
  }
  if (is_in_place) return Sums::store(reinterpret_cast<float*>(c.data), c.stride);
  Sums::store(sums, kColumns);
  for (i64 r = 0; r < std::min(rows, kRows); r++) {
    if (columns >= kColumns) write_sums(sums + r * kColumns, Output<T>{c.at(r, 0).data, 0, c.accumulate}, kColumns);
    else write_sums(sums + r * kColumns, c.at(r, 0), columns);
  }
}

// As multiply in tile.h.
template <class Unit, class T>
void unit_multiply(LeftOperand a, RightOperand b, Output<T> c, i64 rows, i64 columns, i64 words) {
  for (i64 row = 0; row < rows; row += 2 * kUnitSide) {
    for (i64 column = 0; column < columns; column += 2 * kUnitSide) {
      i64 height = rows - row, width = columns - column;
      LeftOperand left = a.at(row, 0);
      RightOperand right = b.at(0, column);
      Output<T> out = c.at(row, column);
      if (height > kUnitSide && width > kUnitSide) unit_block<Unit, true, true>(left, right, out, height, width, words);
      else if (height > kUnitSide) unit_block<Unit, true, false>(left, right, out, height, width, words);
      else if (width > kUnitSide) unit_block<Unit, false, true>(left, right, out, height, width, words);
      else unit_block<Unit, false, false>(left, right, out, height, width, words);
    }
  }
}

#if defined(NT_MATRIX_UNIT)
inline bool uses_matrix_unit = NT_MATRIX_UNIT::is_usable();
#else
inline bool uses_matrix_unit = false;
#endif

// Calls body with the best kernel for activations of type T.
template <class T, class Body>
NT_INLINE void with_kernel(Body body) {
#if defined(NT_MATRIX_UNIT)
  if constexpr (std::is_same_v<T, bf16>) {
    if (uses_matrix_unit) return body(UnitKernel<NT_MATRIX_UNIT>{});
  }
#endif
  body(KernelFor<T>{});
}

}  // namespace nt
