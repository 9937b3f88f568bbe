// c = a x b for any mix of element types and transposes, summed in fp32. Unlike torch's CPU
// matmul, it takes fp32 weights as bf16 operands without a copy, and writes or adds to fp32.
//
// A task packs one block of b into its L2 cache and streams rows of a past it.
#pragma once

#include <vector>

#include "blocks.h"
#include "few_rows.h"
#include "int8_weight.h"
#include "matrix_unit.h"
#include "unit_strips.h"

namespace nt {

// b may also be an Int8Operand, which becomes floating point as it is packed.
template <class Kernel, class B = Matrix>
class Matmul {
 public:
  Matmul(Matrix a, B b, i64 rows, i64 columns, i64 depth)
      : a_(a), b_(b), rows_(rows), columns_(columns), depth_(depth) {
    // A transposed a is packed again for each block of b, so those blocks are shallow and wide.
    // So are those in fp32, where one long chain of additions would be the largest error.
    bool shallow = (a.is_transposed() && !Kernel::kIsUnit) || kIsOperand<Kernel, float>;
    i64 words = words_in<Kernel>(depth);
    i64 depth_blocks = ceil_div(words, shallow ? kShallowWords : kDeepWords);
    block_words_ = round_up(ceil_div(words, depth_blocks), Kernel::kWordStep);
    block_depth_ = block_words_ * kPerWord;
  }

  bool only_upper_half = false;  // of c. What lies below the blocks on the diagonal may then be garbage

  template <class T>
  void run(Output<T> c) const {
    Blocks<Kernel> blocks(rows_, columns_, depth_, block_words_, depth_ / kMinSplitDepth);
    i64 splits = blocks.splits();
    if constexpr (Kernel::kIsUnit) {
      if (splits == 1 && blocks.tasks() > 1 && blocks.tasks() <= 4 * thread_count()) return run_together(c, blocks);
    }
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
  static constexpr i64 kShallowWords = 256, kDeepWords = Kernel::kIsUnit ? 384 : 1024;  // the most in a block of b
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

  // A shared machine's matrix unit drops to a quarter of its speed for stretches, and blocks are too few to even
  // that out. So a thread that has finished its own packs another's block too, and they share its remaining strips.
  template <class T>
  void run_together(Output<T> c, const Blocks<Kernel>& blocks) const {
    constexpr i64 kRowsWorthPacking = 4 * kTileRows;
    i64 count = blocks.tasks(), threads = std::min(count, thread_count());
    i64 stride = pitch(round_up(columns_, kTileColumns));
    bool is_staged = !std::is_same_v<T, float> && depth_ > block_depth_;
    Output<float> stage{shared_scratch.floats(is_staged ? rows_ * stride : 0), stride};
    for (i64 k = 0; k < depth_; k += block_depth_) {
      Range depth{k, std::min(block_depth_, depth_ - k)};
      std::vector<Strips> all_strips(count);
      std::vector<std::atomic<bool>> is_taken(count);
      for (i64 i = 0; i < count; i++) all_strips[i].set(blocks.rows(i), blocks.columns(i), only_upper_half);
      auto work_on = [&](Strips& strips) {
        float *panels, *strip;
        task_scratch.divide({{panels, panel_floats(strips.columns)}, {strip, strip_floats()}});
        pack_b(depth, strips.columns, panels);
        i64 row = strips.rows.first, column = strips.columns.first;
        Output<float> own_stage = is_staged ? stage.at(row, column) : stage;
        multiply_on_unit(c.at(row, column), own_stage, strips, depth, {0, depth_}, panels, strip);
      };
      parallel(threads, [&](i64 thread) {
        for (i64 turn = 0; turn < 2 * count; turn++) {  // first those that nobody has begun
          i64 i = (thread * count / threads + turn) % count;
          if (turn < count ? !is_taken[i].exchange(true) : all_strips[i].rows_left() > kRowsWorthPacking) {
            work_on(all_strips[i]);
          }
        }
      });
    }
  }

  i64 panel_floats(Range columns) const { return block_words_ * round_up(columns.count, kTileColumns); }
  i64 strip_floats() const {
    return Kernel::kIsUnit ? kTileRows * pitch(block_words_) : kStripRows / kTileRows * tile_pitch();
  }

  template <class T>
  void run_block(Output<T> whole, Range rows, Range columns, Range split) const {
    Output<T> c = whole.at(rows.first, columns.first);
    // Partial sums over a deep product stay in fp32 until the last is in.
    bool staged = !std::is_same_v<T, float> && split.count > block_depth_;
    i64 padded = round_up(columns.count, kTileColumns);
    float *panels, *strip, *stage;
    task_scratch.divide({{panels, panel_floats(columns)}, {strip, strip_floats()},
                         {stage, staged ? rows.count * padded : 0}});
    for (i64 k = 0; k < split.count; k += block_depth_) {
      Range depth{split.first + k, std::min(block_depth_, split.count - k)};
      const float* bias = k == 0 ? c.bias : nullptr;
      pack_b(depth, columns, panels);
      if constexpr (Kernel::kIsUnit) {
        Strips strips;
        strips.set(rows, columns, only_upper_half);
        multiply_on_unit(c, {stage, padded}, strips, depth, split, panels, strip);
      } else if (staged) {
        multiply_panels(Output<float>{stage, padded, k > 0, bias}, rows, columns, depth, panels, strip);
      } else {
        Output<T> out{c.data, c.stride, c.accumulate || k > 0, bias};
        multiply_panels(out, rows, columns, depth, panels, strip);
      }
    }
    if (!staged || Kernel::kIsUnit) return;
    for (i64 row = 0; row < rows.count; row++) reduce_row(stage + row * padded, 1, 0, c.at(row, 0), columns.count);
  }

  // A block of b as panels of (words, kTileColumns), one after another.
  void pack_b(Range depth, Range columns, float* panels) const {
    i64 words = padded_words<Kernel>(depth.count);
    for (i64 column = 0; column < columns.count; column += kTileColumns) {
      pad_words<Kernel>(panels + column * words, kTileColumns, depth.count);
    }
    pack_block(b_, depth, columns, words, panels);
  }

  // Rows of b are read a few at a time across all panels, in the order they lie in memory.
  static NT_INLINE void pack_block(const Matrix& b, Range depth, Range columns, i64 words, float* panels) {
    i64 step = b.is_transposed() ? depth.count : kRowsAhead;
    for (i64 k = 0; k < depth.count; k += step) {
      for (i64 column = 0; column < columns.count; column += kTileColumns) {
        i64 width = std::min(kTileColumns, columns.count - column), height = std::min(step, depth.count - k);
        float* out = panels + column * words + k / kPerWord * kTileColumns;
        b.visit(depth.first + k, columns.first + column, [&](auto* p) {
          if (b.is_transposed()) return pack_transposed<Kernel>(p, b.column_stride, width, height, out, kTileColumns);
          for (i64 row = 0; row < height; row++) prefetch(p, (kRowsAhead + row) * b.row_stride, width);
          pack_columns<Kernel>(p, b.row_stride, height, width, out, kTileColumns);
        });
      }
    }
  }

  // A square at a time, of which a block may need only a part.
  static NT_NOINLINE void pack_block(const Int8Operand& b, Range depth, Range columns, i64 words, float* panels) {
    auto expand_square = [&](i64 column, i64 k) NT_LAMBDA {
      alignas(kLineBytes) uint8_t memory[kPanel * kPanel];
      Panels square = b.panels({column, kPanel}, {k, kPanel}, memory);
      if (b.is_forward) prefetch(square.bytes, 2048, kPanel * kPanel);
      for (i64 j = std::max(column, columns.first); j < std::min(column + kPanel, columns.end()); j += kLanes) {
        i64 own = j - columns.first, end = std::min(k + kPanel, depth.end());
        float* out = panels + round_down(own, kTileColumns) * words + own % kTileColumns;
        Vec scales = load(b.column_scales + j, columns.end() - j);
        for (i64 i = std::max(k, depth.first); i < end; i += kPerWord) {
          Bits bytes = (Bits)read<Vec>(square.at(j - column, (i - k) & ~3), kLanes) ^ 0x80808080;
          Vec rows[kPerWord];
          NT_UNROLL for (int part = 0; part < kPerWord; part++) {
            Vec values = to_float((Ints)(bytes << (24 - 8 * ((i + part) & 3))) >> 24);
            rows[part] = i + part < end ? values * (scales * b.depth_scales[i + part]) : Vec{};
          }
          store(out + (i - depth.first) / kPerWord * kTileColumns, Kernel::pack_across(rows));
        }
      }
    };
    i64 first_column = round_down(columns.first, kPanel), first_k = round_down(depth.first, kPanel);
    i64 wide = ceil_div(columns.end() - first_column, kPanel), deep = ceil_div(depth.end() - first_k, kPanel);
    for (i64 outer = 0; outer < (b.is_forward ? wide : deep); outer++) {  // in the order of memory
      for (i64 inner = 0; inner < (b.is_forward ? deep : wide); inner++) {
        auto [column, k] = b.is_forward ? std::pair(outer, inner) : std::pair(inner, outer);
        expand_square(first_column + column * kPanel, first_k + k * kPanel);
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

  // One block of the `whole` depth. Sums for a c that is not fp32 wait in the stage until the last.
  template <class T>
  void multiply_on_unit(Output<T> c, Output<float> stage, Strips& strips, Range depth, Range whole, const float* panels,
                        float* strip) const {
    bool is_first = depth.first == whole.first, is_last = depth.end() == whole.end();
    Output<float> earlier = is_first || std::is_same_v<T, float> ? Output<float>{} : stage;
    if (std::is_same_v<T, float> && !is_first) c = {c.data, c.stride, true};
    if (std::is_same_v<T, float> || is_last) multiply_strips<Kernel>(a_, c, earlier, strips, depth, panels, strip);
    else multiply_strips<Kernel>(a_, stage, earlier, strips, depth, panels, strip);
  }

  // c = some rows of a x the packed block of b.
  template <class T>
  void multiply_panels(Output<T> c, Range rows, Range block, Range depth, const float* panels, float* strip) const {
    i64 columns = block.count;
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
      i64 skipped = only_upper_half ? round_down(std::max<i64>(0, first - block.first - kLanes), kTileColumns) : 0;
      for (i64 column = skipped, next = kTileRows; column < columns; column += kTileColumns, next++) {
        if (!transposed && next < 2 * kTileRows) {  // with each tile, one of the next rows of a
          a_.visit(first, depth.first, [&](auto* a) { prefetch(a, next * a_.row_stride, depth.count); });
        }
        RightOperand right{panels + column * words, kTileColumns};
        fitted_tile<Kernel>(left, right, c.at(row, column), remaining, columns - column, words);
      }
    }
  }

  Matrix a_;
  B b_;
  i64 rows_, columns_, depth_, block_words_, block_depth_;
};

// For an a of few rows and a weight that is read as it lies. Returns whether it took the product.
template <class Kernel, class A, class B, class C>
bool short_matmul(const A* a, i64 a_stride, const B* w, i64 w_stride, Output<C> c, i64 rows, i64 columns, i64 depth) {
  if (rows > kMostSwappedRows) return false;
  if (rows <= kFewRows) {
    DotMatmul(w, w_stride, rows, columns, depth).run(a, a_stride, c);
  } else if constexpr (Kernel::kIsUnit) {
    UnitMatmul<typename Kernel::Unit>(rows, columns, depth).run(a, a_stride, w, w_stride, c);
  } else {
    SwappedMatmul<Kernel> swapped(rows, columns, depth);
    if (!swapped.fits_cache()) return false;
    swapped.run(a, a_stride, w, w_stride, c);
  }
  return true;
}

// c (rows, columns) = a (rows, depth) x b (depth, columns) + bias; all three sizes are positive.
template <class Kernel>
void matmul(Matrix a, Matrix b, Matrix c, const float* bias, bool accumulate, i64 rows, i64 columns, i64 depth) {
  with_type(c.dtype, [&](auto type) {
    using T = decltype(type);
    Output<T> output{static_cast<T*>(c.data), c.row_stride, accumulate, bias};
    bool is_done = false;
    if (a.column_stride == 1 && b.row_stride == 1 && a.dtype != kFp16) {
      with_type(a.dtype, [&](auto a_type) {
        auto* x = static_cast<const decltype(a_type)*>(a.data);
        b.visit(0, 0, [&](auto* w) {
          is_done = short_matmul<Kernel>(x, a.row_stride, w, b.column_stride, output, rows, columns, depth);
        });
      });
    }
    if (!is_done) Matmul<Kernel>(a, b, rows, columns, depth).run(output);
  });
}

}  // namespace nt
