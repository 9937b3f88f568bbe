// Lays operands out for tile.h. The unit is a 32-bit word: with kPairs, two bf16 values that are
// neighbours along the summed dimension (the depth); without, one float. Packing also converts,
// which is why fp32 weights need no bf16 copy.
#pragma once

#include "../common.h"

namespace nt {

template <bool kPairs>
constexpr i64 kPerWord = kPairs ? 2 : 1;

template <bool kPairs>
constexpr i64 words_in(i64 depth) { return ceil_div(depth, kPerWord<kPairs>); }

// Whether contiguous elements of type T are words already.
template <bool kPairs, class T>
constexpr bool kIsWordType = std::is_same_v<T, std::conditional_t<kPairs, bf16, float>>;

// Whether products of activations of type T take pairs.
template <class T>
constexpr bool kMultipliesPairs = kHasBf16Dot && std::is_same_v<T, bf16>;

// An odd number of cache lines, so that rows this far apart fall in different sets.
constexpr i64 pitch(i64 words) { return round_up(words, 16) | 16; }

// Calls body with true_type where bf16 operands are asked for and can be multiplied as pairs.
// Elsewhere they are widened and multiplied as floats.
template <class Body>
NT_INLINE void with_pairs(Dtype operands, Body body) {
  if (kHasBf16Dot && operands == kBf16) body(std::bool_constant<kHasBf16Dot>{});
  else body(std::false_type{});
}

// A vector of words from the n elements at p.
template <bool kPairs, class T>
NT_INLINE Vec words_along(const T* p, i64 n) {
  if constexpr (!kPairs) {
    return load(p, n);
  } else {
    if (kIsWordType<kPairs, T> && (n >= 2 * kLanes || n % 2 == 0)) return read<Vec>(p, n / 2);
    return pairs_along(load(p, n), n > kLanes ? load(p + kLanes, n - kLanes) : Vec{});
  }
}

// A vector of words from row p and, for pairs, the next of the remaining rows.
template <bool kPairs, class T>
NT_INLINE Vec words_across(const T* p, i64 stride, i64 remaining, i64 n) {
  if constexpr (!kPairs) {
    return load(p, n);
  } else {
    Vec first = load(p, n), second = remaining > 1 ? load(p + stride, n) : Vec{};
    if constexpr (kIsWordType<kPairs, T>) return (Vec)((Bits)first >> 16 | (Bits)second);
    else return pairs_across(first, second);
  }
}

// Neighbouring rows that are in registers, as rows of words.
template <bool kPairs, int kRows>
NT_INLINE void store_words(float* out, i64 stride, const Vec (&rows)[kRows]) {
  NT_UNROLL for (int i = 0; i < kRows; i += kPerWord<kPairs>, out += stride) {
    if constexpr (kPairs) store(out, pairs_across(rows[i], rows[i + 1]));
    else store(out, rows[i]);
  }
}

// Each function writes whole vectors, zero beyond the source: out_stride is a multiple of kLanes.

// source (rows, depth) -> out (rows, words)
template <bool kPairs, class T>
void pack_rows(const T* source, i64 stride, i64 rows, i64 depth, float* out, i64 out_stride) {
  for (i64 row = 0; row < rows; row++, source += stride, out += out_stride) {
    each_vector<kLanes * kPerWord<kPairs>>(depth, [=](i64 k, i64 n) NT_LAMBDA {
      store(out + k / kPerWord<kPairs>, words_along<kPairs>(source + k, n));
    });
  }
}

// source (rows, depth) -> out (words, rows)
template <bool kPairs, class T>
void pack_transposed(const T* source, i64 stride, i64 rows, i64 depth, float* out, i64 out_stride) {
  each_vector(rows, [=](i64 row, i64 height) NT_LAMBDA {
    each_vector<kLanes * kPerWord<kPairs>>(depth, [=](i64 k, i64 n) NT_LAMBDA {
      Vec block[kLanes];
      NT_UNROLL for (int i = 0; i < kLanes; i++) {
        block[i] = i < height ? words_along<kPairs>(source + (row + i) * stride + k, n) : Vec{};
      }
      transpose(block);
      NT_UNROLL for (int i = 0; i < kLanes; i++) {
        if (i < words_in<kPairs>(n)) store(out + (k / kPerWord<kPairs> + i) * out_stride + row, block[i]);
      }
    });
  });
}

// source (depth, columns) -> out (words, columns)
template <bool kPairs, class T>
void pack_columns(const T* source, i64 stride, i64 depth, i64 columns, float* out, i64 out_stride) {
  each_vector<kPerWord<kPairs>>(depth, [=](i64 k, i64 height) NT_LAMBDA {
    each_vector(columns, [=](i64 column, i64 n) NT_LAMBDA {
      store(out + k / kPerWord<kPairs> * out_stride + column, words_across<kPairs>(source + k * stride + column, stride, height, n));
    });
  });
}

// A left operand: word w of row r is words[r * row_stride + w * word_stride].
struct Left {
  const float* words;
  i64 row_stride, word_stride;

  Left at(i64 row, i64 word) const { return {words + row * row_stride + word * word_stride, row_stride, word_stride}; }
};

template <bool kPairs>
constexpr i64 packed_row_stride(i64 depth) { return round_up(words_in<kPairs>(depth), kLanes); }

// source (rows, depth) as a left operand: in place where its rows are whole words, else in buffer.
template <bool kPairs, class T>
Left left_rows(const T* source, i64 stride, i64 rows, i64 depth, float* buffer) {
  if (kIsWordType<kPairs, T> && (depth | stride) % kPerWord<kPairs> == 0) {
    return {reinterpret_cast<const float*>(source), stride / kPerWord<kPairs>, 1};
  }
  pack_rows<kPairs>(source, stride, rows, depth, buffer, packed_row_stride<kPairs>(depth));
  return {buffer, packed_row_stride<kPairs>(depth), 1};
}

// The transpose of source (depth, rows) as a left operand, in buffer.
template <bool kPairs, class T>
Left left_columns(const T* source, i64 stride, i64 depth, i64 rows, float* buffer) {
  pack_columns<kPairs>(source, stride, depth, rows, buffer, round_up(rows, kLanes));
  return {buffer, 1, round_up(rows, kLanes)};
}

}  // namespace nt
