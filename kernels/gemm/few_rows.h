// c = a x w' for an a of few rows, as in generating tokens. Packing w would cost more than the
// product, so w is read once, as it lies.
#pragma once

#include "../threads.h"
#include "tile.h"

namespace nt {

constexpr i64 kFewRows = 8, kMostSwappedRows = 128;  // as in nanotrain/ops/cpu/products.py

// Each result is a dot product along the depth, in fp32. For so few rows that memory sets the pace.
template <class B>
class DotMatmul {
 public:
  DotMatmul(const B* w, i64 w_stride, i64 rows, i64 columns, i64 depth)
      : w_(w), w_stride_(w_stride), rows_(rows), columns_(columns), depth_(depth),
        pitch_(pitch(round_up(depth, kStep))) {}

  template <class A, class C>
  void run(const A* source, i64 stride, Output<C> c) const {
    float* a = shared_scratch.floats(rows_ * pitch_);
    std::fill_n(a, rows_ * pitch_, 0.f);
    pack_rows<Fp32Kernel>(source, stride, rows_, depth_, a, pitch_);
    parallel_rows(ceil_div(columns_, kStrip), kStrip * depth_, [&](i64 strip) {
      i64 first = strip * kStrip, count = std::min(kStrip, columns_ - first);
      float* sums = task_scratch.floats(rows_ * kStrip);
      for (i64 column = 0; column < count; column += kColumns) {
        for (i64 row = 0; row < rows_; row += kRows) {
          with_count<kRows>(rows_ - row, [&](auto height) {
            dots<height>(a + row * pitch_, first + column, sums + row * kStrip + column);
          });
        }
      }
      for (i64 row = 0; row < rows_; row++) write_sums(sums + row * kStrip, c.at(row, first), count);
    });
  }

 private:
  static constexpr int kRows = 4, kColumns = kLanes >= 16 ? 4 : 3;
  static constexpr int kStep = kLineBytes / sizeof(B);  // values that are read at once
  static constexpr i64 kStrip = 48;                     // columns

  template <int kCount>
  NT_NOINLINE void dots(const float* a, i64 first, float* sums) const {
    const i64 stride = pitch_;
    const B* columns[kColumns];  // past the last, it is repeated
    NT_UNROLL for (int j = 0; j < kColumns; j++) columns[j] = w_ + std::min(first + j, columns_ - 1) * w_stride_;
    constexpr int kSets = kCount == 1 ? 2 : 1;  // one row has too few sums to hide the latency
    Vec sum[kSets][kCount][kColumns] = {};
    each_vector<kStep>(depth_, [&](i64 k, i64 n) NT_LAMBDA {
      prefetch(columns[0], kColumns * (w_stride_ + k), kColumns * kStep);  // the next rows, in the order of memory
      NT_UNROLL for (int v = 0; v < kStep / kLanes; v++) {
        Vec weights[kColumns];
        i64 i = v * kLanes;
        NT_UNROLL for (int j = 0; j < kColumns; j++) weights[j] = n > i ? load(columns[j] + k + i, n - i) : Vec{};
        NT_UNROLL for (int r = 0; r < kCount; r++) {
          Vec x = load(a + r * stride + k + v * kLanes);
          NT_UNROLL for (int j = 0; j < kColumns; j++) sum[v % kSets][r][j] += x * weights[j];
        }
      }
    });
    NT_UNROLL for (int r = 0; r < kCount; r++) {
      NT_UNROLL for (int j = 0; j < kColumns; j++) {
        sums[r * kStrip + j] = sum_lanes(kSets == 1 ? sum[0][r][j] : sum[0][r][j] + sum[kSets - 1][r][j]);
      }
    }
  }

  const B* w_;
  i64 w_stride_, rows_, columns_, depth_, pitch_;
};

// c (rows, columns) from sums (columns, rows), whose rows are readable in whole vectors.
template <class C>
void write_transposed(const float* sums, i64 stride, i64 rows, i64 columns, Output<C> c) {
  each_vector(rows, [&](i64 row, i64 height) NT_LAMBDA {
    each_vector(columns, [&](i64 column, i64 n) NT_LAMBDA {
      Vec block[kLanes];
      NT_UNROLL for (int i = 0; i < kLanes; i++) block[i] = i < n ? load(sums + (column + i) * stride + row) : Vec{};
      transpose(block);
      for (i64 i = 0; i < height; i++) {
        Vec sum[1][1] = {{block[i]}};
        write_tile(sum, c.at(row + i, column), n);
      }
    });
  });
}

// Computes c' = w x a' on the usual tiles. Only a is packed, and it stays in the L2 cache.
template <class Kernel>
class SwappedMatmul {
 public:
  SwappedMatmul(i64 rows, i64 columns, i64 depth)
      : rows_(rows), columns_(columns), depth_(depth), words_(words_in<Kernel>(depth)),
        padded_(round_up(rows, kTileColumns)) {}

  bool fits_cache() const { return words_ * padded_ <= 2 * kCacheFloats; }

  template <class A, class B, class C>
  void run(const A* a, i64 a_stride, const B* w, i64 w_stride, Output<C> c) const {
    float* panels = shared_scratch.floats(words_ * padded_);
    parallel(padded_ / kTileColumns, [&](i64 panel) {
      i64 first = panel * kTileColumns, count = std::min(kTileColumns, rows_ - first);
      float* out = panels + first * words_;
      std::fill_n(out, count < kTileColumns ? words_ * kTileColumns : 0, 0.f);
      pack_transposed<Kernel>(a + first * a_stride, a_stride, count, depth_, out, kTileColumns);
    });
    parallel(ceil_div(columns_, kStrip), [&](i64 strip) {
      i64 first = strip * kStrip, count = std::min(kStrip, columns_ - first);
      float *buffer, *stage;
      task_scratch.divide({{buffer, kTileRows * round_up(words_, kLanes)}, {stage, kStrip * padded_}});
      for (i64 i = 0; i < count; i += kTileRows) {
        multiply_rows(w + (first + i) * w_stride, w_stride, count - i, panels, buffer, stage + i * padded_);
      }
      write_transposed(stage, padded_, rows_, count, c.at(0, first));
    });
  }

 private:
  static constexpr i64 kTileRows = Kernel::kTileRows, kTileColumns = Kernel::kTileColumns;
  static constexpr i64 kStrip = 48;       // rows of w in a task
  static constexpr i64 kMostWords = 288;  // in one chain of additions
  static_assert(kStrip % kTileRows == 0 && kStrip % kLanes == 0);

  // One tile's rows of w by all of a. Meanwhile the next rows are fetched, a part with each tile.
  template <class B>
  void multiply_rows(const B* w, i64 stride, i64 count, const float* panels, float* buffer, float* out) const {
    LeftOperand left = left_operand<Kernel>(w, stride, std::min(kTileRows, count), depth_, buffer);
    i64 blocks = ceil_div(words_, kMostWords), tiles = blocks * padded_ / kTileColumns;
    i64 fetched = 0, part = ceil_div(kTileRows * stride, tiles);
    for (i64 block = 0; block < blocks; block++) {
      Range words = share(words_, 1, block, blocks);
      for (i64 row = 0; row < rows_; row += kTileColumns, fetched += part) {
        prefetch(w, kTileRows * stride + fetched, part);
        RightOperand right{panels + row * words_ + words.first * kTileColumns, kTileColumns};
        Output<float> sums{out + row, padded_, block > 0};
        fitted_tile<Kernel>(left.at(0, words.first), right, sums, count, round_up(rows_ - row, kLanes), words.count);
      }
    }
  }

  i64 rows_, columns_, depth_, words_, padded_;
};

}  // namespace nt
