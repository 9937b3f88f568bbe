// Lays operands out as a micro-kernel's words (see arch/generic.h), which are stored as floats.
// Packing also converts, which is why fp32 weights need no bf16 copy.
#pragma once

#include "../common.h"

namespace nt {

// The micro-kernel for products of activations of type T.
template <class T>
using KernelFor = std::conditional_t<std::is_same_v<T, bf16>, Bf16Kernel, Fp32Kernel>;

// Whether contiguous elements of type T are words already.
template <class Kernel, class T>
constexpr bool kIsOperand = std::is_same_v<T, typename Kernel::Operand>;

template <class Kernel>
constexpr i64 words_in(i64 depth) { return ceil_div(depth, Kernel::kPerWord); }

// The same, and zeros up to the kernel's next whole step.
template <class Kernel>
constexpr i64 padded_words(i64 depth) { return round_up(words_in<Kernel>(depth), Kernel::kWordStep); }

// An odd number of cache lines, so that rows this far apart fall in different sets.
constexpr i64 pitch(i64 words) { return round_up(words, kLineFloats) | kLineFloats; }

// One of the two strides is 1; for c, column_stride is.
struct Matrix {
  void* data;
  Dtype dtype;
  i64 row_stride, column_stride;

  bool is_transposed() const { return column_stride != 1; }

  // Calls body with a typed pointer to an element.
  template <class Body>
  NT_INLINE void visit(i64 row, i64 column, Body body) const {
    i64 offset = row * row_stride + column * column_stride;
    with_weight_type(dtype, [&](auto type) { body(static_cast<const decltype(type)*>(data) + offset); });
  }
};

// Word w of row r is words[r * row_stride + w * word_stride].
struct LeftOperand {
  const float* words;
  i64 row_stride, word_stride;

  LeftOperand at(i64 row, i64 word) const {
    return {words + row * row_stride + word * word_stride, row_stride, word_stride};
  }
};

// (words, columns), readable in whole vectors.
struct RightOperand {
  const float* words;
  i64 stride;

  RightOperand at(i64 word, i64 column) const { return {words + word * stride + column, stride}; }
};

// Where a product goes: data = product + bias, added to what is there if accumulate.
template <class T>
struct Output {
  T* data;
  i64 stride;
  bool accumulate = false;
  const float* bias = nullptr;

  Output at(i64 row, i64 column) const {
    return {data + row * stride + column, stride, accumulate, bias ? bias + column : nullptr};
  }
};

// A vector of words from the n elements at p.
template <class Kernel, class T>
NT_INLINE Vec words_along(const T* p, i64 n) {
  constexpr i64 kPerWord = Kernel::kPerWord;
  if (kIsOperand<Kernel, T> && (n >= kPerWord * kLanes || n % kPerWord == 0)) return read<Vec>(p, n / kPerWord);
  Vec parts[kPerWord];
  NT_UNROLL for (int i = 1; i < kPerWord; i++) parts[i] = n > i * kLanes ? load(p + i * kLanes, n - i * kLanes) : Vec{};
  parts[0] = load(p, n);  // last, or GCC spills more in pack_transposed
  return Kernel::pack_along(parts);
}

// A vector of words from n columns of the first kPerWord rows at p, of which `height` exist.
template <class Kernel, class T>
NT_INLINE Vec words_across(const T* p, i64 stride, i64 height, i64 n) {
  Vec rows[Kernel::kPerWord] = {load(p, n)};
  NT_UNROLL for (int i = 1; i < Kernel::kPerWord; i++) rows[i] = height > i ? load(p + i * stride, n) : Vec{};
  if constexpr (kIsOperand<Kernel, T> && std::is_same_v<T, bf16>) {
    return (Vec)((Bits)rows[0] >> 16 | (Bits)rows[1]);  // nothing to round
  } else {
    return Kernel::pack_across(rows);
  }
}

// Neighbouring rows that are in registers, as rows of words.
template <class Kernel, int kRows>
NT_INLINE void store_words(float* out, i64 stride, const Vec (&rows)[kRows]) {
  static_assert(kRows % Kernel::kPerWord == 0);
  NT_UNROLL for (int first = 0; first < kRows; first += Kernel::kPerWord, out += stride) {
    Vec word_rows[Kernel::kPerWord];
    NT_UNROLL for (int i = 0; i < Kernel::kPerWord; i++) word_rows[i] = rows[first + i];
    store(out, Kernel::pack_across(word_rows));
  }
}

// Each pack function writes whole vectors, zero beyond the source: out_stride is a multiple of kLanes.

// source (rows, depth) -> out (rows, words)
template <class Kernel, class T>
void pack_rows(const T* source, i64 stride, i64 rows, i64 depth, float* out, i64 out_stride) {
  for (i64 row = 0; row < rows; row++, source += stride, out += out_stride) {
    each_vector<kLanes * Kernel::kPerWord>(depth, [=](i64 k, i64 n) NT_LAMBDA {
      store(out + k / Kernel::kPerWord, words_along<Kernel>(source + k, n));
    });
  }
}

// source (rows, depth) -> out (words, rows)
template <class Kernel, class T>
void pack_transposed(const T* source, i64 stride, i64 rows, i64 depth, float* out, i64 out_stride) {
  each_vector(rows, [=](i64 row, i64 height) NT_LAMBDA {
    each_vector<kLanes * Kernel::kPerWord>(depth, [=](i64 k, i64 n) NT_LAMBDA {
      Vec block[kLanes];
      NT_UNROLL for (int i = 0; i < kLanes; i++) {
        block[i] = i < height ? words_along<Kernel>(source + (row + i) * stride + k, n) : Vec{};
      }
      transpose(block);
      NT_UNROLL for (int i = 0; i < kLanes; i++) {
        if (i < words_in<Kernel>(n)) store(out + (k / Kernel::kPerWord + i) * out_stride + row, block[i]);
      }
    });
  });
}

// source (depth, columns) -> out (words, columns)
template <class Kernel, class T>
void pack_columns(const T* source, i64 stride, i64 depth, i64 columns, float* out, i64 out_stride) {
  each_vector<Kernel::kPerWord>(depth, [=](i64 k, i64 height) NT_LAMBDA {
    each_vector(columns, [=](i64 column, i64 n) NT_LAMBDA {
      Vec words = words_across<Kernel>(source + k * stride + column, stride, height, n);
      store(out + k / Kernel::kPerWord * out_stride + column, words);
    });
  });
}

// source (depth, rows) -> out (rows, words), with whole vectors of rows too
template <class Kernel, class T>
void pack_columns_transposed(const T* source, i64 stride, i64 depth, i64 rows, float* out, i64 out_stride) {
  constexpr i64 kPerWord = Kernel::kPerWord;
  each_vector<kLanes * kPerWord>(depth, [=](i64 k, i64 height) NT_LAMBDA {
    each_vector(rows, [=](i64 row, i64 n) NT_LAMBDA {
      Vec block[kLanes];
      NT_UNROLL for (int i = 0; i < kLanes; i++) {
        i64 left = height - i * kPerWord;
        block[i] = left > 0 ? words_across<Kernel>(source + (k + i * kPerWord) * stride + row, stride, left, n) : Vec{};
      }
      transpose(block);
      NT_UNROLL for (int i = 0; i < kLanes; i++) store(out + (row + i) * out_stride + k / kPerWord, block[i]);
    });
  });
}

// Zeros after the words of a right operand that is `depth` deep.
template <class Kernel>
void pad_words(float* words, i64 stride, i64 depth) {
  std::fill(words + words_in<Kernel>(depth) * stride, words + padded_words<Kernel>(depth) * stride, 0.f);
}

// source (rows, depth) as a left operand of padded words: in place where its rows are those, else in buffer.
template <class Kernel, class T>
LeftOperand left_operand(const T* source, i64 stride, i64 rows, i64 depth, float* buffer) {
  bool is_whole = depth == padded_words<Kernel>(depth) * Kernel::kPerWord && stride % Kernel::kPerWord == 0;
  if (kIsOperand<Kernel, T> && is_whole) {
    return {reinterpret_cast<const float*>(source), stride / Kernel::kPerWord, 1};
  }
  i64 row_stride = round_up(words_in<Kernel>(depth), kLanes);
  pack_rows<Kernel>(source, stride, rows, depth, buffer, row_stride);
  return {buffer, row_stride, 1};
}

// The transpose of source (depth, rows) as a left operand, in a buffer of pitch(depth) x pitch(rows).
template <class Kernel, class T>
LeftOperand transposed_left_operand(const T* source, i64 stride, i64 depth, i64 rows, float* buffer) {
  if constexpr (Kernel::kIsUnit) {
    i64 row_stride = pitch(words_in<Kernel>(depth));
    pack_columns_transposed<Kernel>(source, stride, depth, rows, buffer, row_stride);
    return {buffer, row_stride, 1};
  } else {
    pack_columns<Kernel>(source, stride, depth, rows, buffer, pitch(rows));
    return {buffer, 1, pitch(rows)};
  }
}

}  // namespace nt
