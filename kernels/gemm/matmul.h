// c = a x b for any mix of element types and transposes, summed in fp32. Unlike torch's CPU
// matmul, it takes fp32 weights as bf16 operands without a copy, and writes or adds to fp32.
//
// A task packs one block of b into its L2 cache and streams rows of a past it.
#pragma once

#include "blocks.h"
#include "few_rows.h"
#include "matrix_unit.h"

namespace nt {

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

template <class Kernel>
class Matmul {
 public:
  Matmul(Matrix a, Matrix b, i64 rows, i64 columns, i64 depth)
      : a_(a), b_(b), rows_(rows), columns_(columns), depth_(depth) {
    // A transposed a is packed again for each block of b, so those blocks are shallow and wide.
    // So are those in fp32, where one long chain of additions would be the largest error.
    bool shallow = a.is_transposed() || kIsOperand<Kernel, float>;
    i64 words = words_in<Kernel>(depth);
    i64 depth_blocks = ceil_div(words, shallow ? kShallowWords : kDeepWords);
    block_words_ = ceil_div(words, depth_blocks);
    block_depth_ = block_words_ * kPerWord;
  }

  template <class T>
  void run(Output<T> c) const {
    Blocks<Kernel> blocks(rows_, columns_, depth_, block_words_, depth_ / kMinSplitDepth);
    i64 splits = blocks.splits();
    if (splits == 1) {
      return blocks.each([&](Range rows, Range columns, i64) { run_block(c, rows, columns, {0, depth_}); });
    }
    i64 stride = pitch(columns_);
    i64 partial_size = rows_ * stride;
    float* partials = shared_scratch.floats(splits * partial_size);
    blocks.each([&](Range rows, Range columns, i64 split) {
      Output<float> partial{partials + split * partial_size, stride, false, split == 0 ? c.bias : nullptr};
      run_block(partial, rows, columns, share(depth_, kSplitUnit, split, splits));
    });
    parallel_rows(rows_, splits * columns_, [&](i64 row) {
      reduce_row(partials + row * stride, splits, partial_size, c.at(row, 0), columns_);
    });
  }

 private:
  static constexpr i64 kPerWord = Kernel::kPerWord, kTileRows = Kernel::kTileRows, kTileColumns = Kernel::kTileColumns;
  static constexpr i64 kShallowWords = 256, kDeepWords = 1024;  // the most in a block of b
  static constexpr i64 kMinSplitDepth = 256;                    // a thinner split does not pay for its partial result
  static constexpr i64 kSplitUnit = 32;                         // splits begin on cache lines
  static constexpr i64 kStripRows = 16 * kTileRows;             // rows of a that are packed at once
  static constexpr i64 kRowsAhead = 8;  // of a strided operand, which no hardware prefetcher follows

  // One row of c from fp32 partial sums.
  template <class T>
  static void reduce_row(const float* partials, i64 count, i64 stride, Output<T> c, i64 columns) {
    each_vector(columns, [=](i64 i, i64 n) NT_LAMBDA {
      Vec sum = sum_parts(partials + i, count, stride);
      Vec old = c.accumulate ? load(c.data + i, n) : Vec{};
      store(c.data + i, sum + old, n);
    });
  }

  template <class T>
  void run_block(Output<T> whole, Range rows, Range columns, Range split) const {
    Output<T> c = whole.at(rows.first, columns.first);
    // Partial sums over a deep product stay in fp32 until the last is in.
    bool staged = !std::is_same_v<T, float> && split.count > block_depth_;
    i64 padded = round_up(columns.count, kTileColumns);
    float *panels, *strip, *stage;
    task_scratch.divide({{panels, block_words_ * padded},
                         {strip, kStripRows / kTileRows * tile_pitch()},
                         {stage, staged ? rows.count * padded : 0}});
    for (i64 k = 0; k < split.count; k += block_depth_) {
      Range depth{split.first + k, std::min(block_depth_, split.count - k)};
      const float* bias = k == 0 ? c.bias : nullptr;
      pack_b(depth, columns, panels);
      if (staged) {
        multiply_panels(Output<float>{stage, padded, k > 0, bias}, rows, columns.count, depth, panels, strip);
      } else {
        Output<T> out{c.data, c.stride, c.accumulate || k > 0, bias};
        multiply_panels(out, rows, columns.count, depth, panels, strip);
      }
    }
    if (!staged) return;
    for (i64 row = 0; row < rows.count; row++) reduce_row(stage + row * padded, 1, 0, c.at(row, 0), columns.count);
  }

  // A block of b as panels of (words, kTileColumns), one after another.
  void pack_b(Range depth, Range columns, float* panels) const {
    i64 words = words_in<Kernel>(depth.count);
    // Rows of b are read a few at a time across all panels, in the order they lie in memory.
    i64 step = b_.is_transposed() ? depth.count : kRowsAhead;
    for (i64 k = 0; k < depth.count; k += step) {
      for (i64 column = 0; column < columns.count; column += kTileColumns) {
        i64 width = std::min(kTileColumns, columns.count - column);
        i64 height = std::min(step, depth.count - k);
        float* out = panels + column * words + k / kPerWord * kTileColumns;
        b_.visit(depth.first + k, columns.first + column, [&](auto* b) {
          if (b_.is_transposed()) return pack_transposed<Kernel>(b, b_.column_stride, width, height, out, kTileColumns);
          for (i64 row = 0; row < height; row++) prefetch(b, (step + row) * b_.row_stride, width);
          pack_columns<Kernel>(b, b_.row_stride, height, width, out, kTileColumns);
        });
      }
    }
  }

  // A strip of a transposed a as tiles of (words, kTileRows), so that each is read in one run. A
  // store reaches past its word, into what the next ones overwrite.
  void pack_transposed_a(Range rows, Range depth, float* tiles) const {
    i64 stride = a_.column_stride, step = tile_pitch();
    a_.visit(rows.first, depth.first, [=](auto* a) {
      for (i64 k = 0; k < depth.count; k += kPerWord, a += kPerWord * stride) {
        for (i64 i = 0; i < kPerWord; i++) prefetch(a, (kRowsAhead + i) * stride, rows.count);
        float* out = tiles + k / kPerWord * kTileRows;
        i64 row = 0, remaining = depth.count - k;
        bool one_store_per_tile = kLanes >= kTileRows && remaining >= kPerWord;
        for (; one_store_per_tile && row + kLanes <= rows.count; row += kTileRows, out += step) {
          store(out, words_across<Kernel>(a + row, stride, kPerWord, kLanes));
        }
        for (; row < rows.count; row += kTileRows, out += step) {
          for (i64 i = 0; i < kTileRows && row + i < rows.count; i += kLanes) {
            store(out + i, words_across<Kernel>(a + row + i, stride, remaining, rows.count - row - i));
          }
        }
      }
    });
  }

  i64 tile_pitch() const { return pitch(block_words_ * kTileRows + kLanes); }

  // c = some rows of a x the packed block of b.
  template <class T>
  void multiply_panels(Output<T> c, Range rows, i64 columns, Range depth, const float* panels, float* strip) const {
    i64 words = words_in<Kernel>(depth.count);
    bool transposed = a_.is_transposed();
    for (i64 row = 0; row < rows.count; row += kTileRows) {
      i64 first = rows.first + row, remaining = rows.count - row;
      LeftOperand left{strip + row % kStripRows / kTileRows * tile_pitch(), 1, kTileRows};
      if (!transposed) {
        a_.visit(first, depth.first, [&](auto* a) {
          left = left_operand<Kernel>(a, a_.row_stride, std::min(kTileRows, remaining), depth.count, strip);
        });
      } else if (row % kStripRows == 0) {
        pack_transposed_a({first, std::min(kStripRows, remaining)}, depth, strip);
      }
      for (i64 column = 0, next = kTileRows; column < columns; column += kTileColumns, next++) {
        if (!transposed && next < 2 * kTileRows) {  // with each tile, one of the next rows of a
          a_.visit(first, depth.first, [&](auto* a) { prefetch(a, next * a_.row_stride, depth.count); });
        }
        RightOperand right{panels + column * words, kTileColumns};
        fitted_tile<Kernel>(left, right, c.at(row, column), remaining, columns - column, words);
      }
    }
  }

  Matrix a_, b_;
  i64 rows_, columns_, depth_, block_words_, block_depth_;
};

#if defined(NT_MATRIX_UNIT)
inline bool has_matrix_unit() { return NT_MATRIX_UNIT::is_usable(); }
#else
inline bool has_matrix_unit() { return false; }
#endif

// c (rows, columns) = a (rows, depth) x b (depth, columns) + bias; all three sizes are positive.
template <class Kernel>
void matmul(Matrix a, Matrix b, Matrix c, const float* bias, bool accumulate, i64 rows, i64 columns, i64 depth) {
  with_type(c.dtype, [&](auto type) {
    using T = decltype(type);
    Output<T> output{static_cast<T*>(c.data), c.row_stride, accumulate, bias};
    SwappedMatmul<Kernel> swapped(rows, columns, depth);
    bool is_for_unit = kIsOperand<Kernel, bf16> && has_matrix_unit();
    bool is_short = rows <= kFewRows || (rows <= kMostSwappedRows && (is_for_unit || swapped.fits_cache()));
    if (!is_short || a.column_stride != 1 || b.row_stride != 1 || a.dtype == kFp16) {
      return Matmul<Kernel>(a, b, rows, columns, depth).run(output);
    }
    with_type(a.dtype, [&](auto a_type) {
      auto* x = static_cast<const decltype(a_type)*>(a.data);
      b.visit(0, 0, [&](auto* w) {
#if defined(NT_MATRIX_UNIT)
        if (is_for_unit && rows > kFewRows) {
          return UnitMatmul<NT_MATRIX_UNIT>(rows, columns, depth).run(x, a.row_stride, w, b.column_stride, output);
        }
#endif
        if (rows > kFewRows) return swapped.run(x, a.row_stride, w, b.column_stride, output);
        DenseWeight<std::decay_t<decltype(*w)>> weight{w, b.column_stride};
        dot_matmul(x, a.row_stride, weight, output, rows, columns, depth);
      });
    });
  });
}

}  // namespace nt
