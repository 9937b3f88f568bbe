// c = a x b for any mix of element types and transposes, summed in fp32. Unlike torch's CPU
// matmul, it takes fp32 weights as bf16 operands without a copy, and writes or adds to fp32.
//
// A task packs one block of b into its L2 cache and streams rows of a past it.
#pragma once

#include "blocks.h"

namespace nt {

// One of the two strides is 1; for c, column_stride is.
struct Matrix {
  void* data;
  Dtype dtype;
  i64 row_stride, column_stride;

  template <class Body>
  void visit(i64 row, i64 column, Body body) const {
    i64 offset = row * row_stride + column * column_stride;
    with_weight_type(dtype, [&](auto type) { body(static_cast<const decltype(type)*>(data) + offset); });
  }
};

template <bool kPairs>
class Matmul {
 public:
  Matmul(Matrix a, Matrix b, i64 rows, i64 columns, i64 depth) : a_(a), b_(b), rows_(rows), columns_(columns), depth_(depth) {
    // A transposed a is packed again for each block of b, so those blocks are shallow and wide.
    // So are those in fp32, where one long chain of additions would be the largest error.
    i64 words = words_in<kPairs>(depth), most_words = kPairs && a.column_stride == 1 ? 1024 : 256;
    block_words_ = ceil_div(words, ceil_div(words, most_words));
    block_depth_ = block_words_ * kPerWord<kPairs>;
  }

  template <class T>
  void run(Output<T> c) const {
    Blocks blocks(rows_, columns_, depth_, block_words_, depth_ / 256);
    if (blocks.layers() == 1) {
      return blocks.each([&](Range rows, Range columns, i64) { run_block(c, rows, columns, {0, depth_}); });
    }
    i64 stride = pitch(columns_), layer_size = rows_ * stride;
    float* layers = shared_scratch.floats(blocks.layers() * layer_size);
    blocks.each([&](Range rows, Range columns, i64 layer) {
      Output<float> partial{layers + layer * layer_size, stride, false, layer ? nullptr : c.bias};
      run_block(partial, rows, columns, share(depth_, kDepthUnit, layer, blocks.layers()));
    });
    parallel_rows(rows_, blocks.layers() * columns_, [&](i64 row) {
      add_up(layers + row * stride, blocks.layers(), layer_size, c.at(row, 0), columns_);
    });
  }

 private:
  static constexpr i64 kStripRows = 96;  // rows of a that are packed at once
  static constexpr i64 kDepthUnit = 32;  // layers begin on cache lines
  static constexpr i64 kRowsAhead = 8;   // of a strided operand, which no hardware prefetcher follows

  // One row of c from fp32 partial sums.
  template <class T>
  static void add_up(const float* partials, i64 count, i64 stride, Output<T> c, i64 columns) {
    each_vector(columns, [=](i64 i, i64 n) NT_LAMBDA {
      store(c.out + i, sum_parts(partials + i, count, stride) + (c.accumulate ? load(c.out + i, n) : Vec{}), n);
    });
  }

  template <class T>
  void run_block(Output<T> whole, Range rows, Range columns, Range layer) const {
    Output<T> c = whole.at(rows.first, columns.first);
    // Partial sums over a deep product stay in fp32 until the last is in.
    bool staged = !std::is_same_v<T, float> && layer.count > block_depth_;
    i64 padded = round_up(columns.count, kTileColumns);
    float *panels, *strip, *stage;
    task_scratch.divide({{panels, block_words_ * padded},
                         {strip, kStripRows / kTileRows * tile_pitch()},
                         {stage, staged ? rows.count * padded : 0}});
    for (i64 k = 0; k < layer.count; k += block_depth_) {
      Range depth{layer.first + k, std::min(block_depth_, layer.count - k)};
      const float* bias = k ? nullptr : c.bias;
      pack_block(depth, columns, panels);
      if (staged) stream(Output<float>{stage, padded, k > 0, bias}, rows, columns.count, depth, panels, strip);
      else stream(Output<T>{c.out, c.stride, c.accumulate || k > 0, bias}, rows, columns.count, depth, panels, strip);
    }
    for (i64 row = 0; staged && row < rows.count; row++) add_up(stage + row * padded, 1, 0, c.at(row, 0), columns.count);
  }

  // A block of b as panels of (words, kTileColumns), one after another.
  void pack_block(Range depth, Range columns, float* panels) const {
    i64 words = words_in<kPairs>(depth.count);
    // Rows of b are read a few at a time across all panels, in the order they lie in memory.
    i64 step = b_.column_stride == 1 ? kRowsAhead : depth.count;
    for (i64 k = 0; k < depth.count; k += step) {
      for (i64 column = 0; column < columns.count; column += kTileColumns) {
        i64 width = std::min<i64>(kTileColumns, columns.count - column), deep = std::min(step, depth.count - k);
        float* out = panels + column * words + k / kPerWord<kPairs> * kTileColumns;
        b_.visit(depth.first + k, columns.first + column, [&](auto* b) {
          if (b_.column_stride != 1) return pack_transposed<kPairs>(b, b_.column_stride, width, deep, out, kTileColumns);
          for (i64 row = 0; row < deep; row++) prefetch(b, (step + row) * b_.row_stride, width);
          pack_columns<kPairs>(b, b_.row_stride, deep, width, out, kTileColumns);
        });
      }
    }
  }

  // A strip of a transposed a as tiles of (words, kTileRows), so that each is read in one run. A
  // store reaches past its word, into what the next ones overwrite.
  void pack_strip(Range rows, Range depth, float* tiles) const {
    i64 stride = a_.column_stride, step = tile_pitch();
    a_.visit(rows.first, depth.first, [=](auto* a) {
      for (i64 k = 0; k < depth.count; k += kPerWord<kPairs>, a += kPerWord<kPairs> * stride) {
        for (i64 i = 0; i < kPerWord<kPairs>; i++) prefetch(a, (kRowsAhead + i) * stride, rows.count);
        float* out = tiles + k / kPerWord<kPairs> * kTileRows;
        i64 row = 0, remaining = depth.count - k;
        for (; kLanes >= kTileRows && remaining > 1 && row + kLanes <= rows.count; row += kTileRows, out += step) {
          store(out, words_across<kPairs>(a + row, stride, 2, kLanes));
        }
        for (; row < rows.count; row += kTileRows, out += step) {
          for (i64 i = 0; i < kTileRows && row + i < rows.count; i += kLanes) {
            store(out + i, words_across<kPairs>(a + row + i, stride, remaining, rows.count - row - i));
          }
        }
      }
    });
  }

  i64 tile_pitch() const { return pitch(block_words_ * kTileRows + kLanes); }

  template <class T>
  void stream(Output<T> c, Range rows, i64 columns, Range depth, const float* panels, float* buffer) const {
    i64 words = words_in<kPairs>(depth.count);
    bool transposed = a_.column_stride != 1;
    for (i64 row = 0; row < rows.count; row += kTileRows) {
      i64 first = rows.first + row, remaining = rows.count - row;
      Left left{buffer + row % kStripRows / kTileRows * tile_pitch(), 1, kTileRows};
      if (!transposed) {
        a_.visit(first, depth.first, [&](auto* a) {
          left = left_rows<kPairs>(a, a_.row_stride, std::min<i64>(kTileRows, remaining), depth.count, buffer);
        });
      } else if (row % kStripRows == 0) {
        pack_strip({first, std::min(kStripRows, remaining)}, depth, buffer);
      }
      for (i64 column = 0, next = kTileRows; column < columns; column += kTileColumns, next++) {
        if (!transposed && next < 2 * kTileRows) {  // with each tile, one of the next rows of a
          a_.visit(first, depth.first, [&](auto* a) { prefetch(a, next * a_.row_stride, depth.count); });
        }
        Right right{panels + column * words, kTileColumns};
        fitted_tile<kPairs>(left, right, c.at(row, column), remaining, columns - column, words);
      }
    }
  }

  Matrix a_, b_;
  i64 rows_, columns_, depth_, block_words_, block_depth_;
};

// One row by a transposed b, as in generating a token: b is read once, as it lies.
template <class A, class B, class C>
void row_product(const A* a, const B* b, i64 stride, Output<C> c, i64 columns, i64 depth) {
  parallel_rows(ceil_div(columns, kLanes), kLanes * depth, [=](i64 task) {
    i64 first = task * kLanes, count = columns - first;
    Vec result = (c.bias ? load(c.bias + first, count) : Vec{}) + (c.accumulate ? load(c.out + first, count) : Vec{});
    Vec sums[kLanes] = {};
    for (i64 j = 0; j < std::min<i64>(kLanes, count); j++) {
      const B* row = b + (first + j) * stride;
      Vec parts[4] = {};
      i64 k = 0;
      for (; k + 4 * kLanes <= depth; k += 4 * kLanes) {
        prefetch(row, k + 1024, 4 * kLanes);
        NT_UNROLL for (int v = 0; v < 4; v++) parts[v] += load(a + k + v * kLanes) * load(row + k + v * kLanes);
      }
      for (; k < depth; k += kLanes) parts[0] += load(a + k, depth - k) * load(row + k, depth - k);
      sums[j] = (parts[0] + parts[1]) + (parts[2] + parts[3]);
    }
    transpose(sums);
    for (int half = kLanes / 2; half > 0; half /= 2) {
      for (int i = 0; i < half; i++) sums[i] += sums[i + half];
    }
    store(c.out + first, result + sums[0], count);
  });
}

// c (rows, columns) = a (rows, depth) x b (depth, columns) + bias; all three sizes are positive.
inline void matmul(Dtype operands, Matrix a, Matrix b, Matrix c, const float* bias, bool accumulate, i64 rows,
                   i64 columns, i64 depth) {
  with_pairs(operands, [&](auto pairs) {
    with_type(c.dtype, [&](auto type) {
      using T = decltype(type);
      Output<T> output{static_cast<T*>(c.data), c.row_stride, accumulate, bias};
      if (rows > 1 || a.column_stride != 1 || b.row_stride != 1) {
        return Matmul<decltype(pairs)::value>(a, b, rows, columns, depth).run(output);
      }
      a.visit(0, 0, [&](auto* row) {
        b.visit(0, 0, [&](auto* weight) { row_product(row, weight, b.column_stride, output, columns, depth); });
      });
    });
  });
}

}  // namespace nt
