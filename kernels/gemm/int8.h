// c = a x w + bias for an int8 w, multiplied as integers.
//
// w has a scale for each row and each column, so one copy serves the forward pass and, transposed,
// the input's gradient. a is rounded to int8 as it comes, with a scale for each group of values of
// a row, which keeps an outlying channel from costing the whole row its digits.
#pragma once

#include "blocks.h"
#include "int8_weight.h"

namespace nt {

template <class Kernel>
class Int8Matmul {
 public:
  // `norms` has, for each 32 of the depth and each of their two 16-bit sums, the greatest length of a column's values.
  Int8Matmul(Int8Operand w, const float* norms, i64 rows, i64 columns, i64 depth)
      : w_(w), norms_(norms), rows_(rows), columns_(columns), depth_(depth), groups_(ceil_div(depth, kGroup)),
        block_groups_(ceil_div(groups_, ceil_div(depth, kMaxBlockDepth))) {}

  template <class A, class C>
  void run(const A* a, i64 a_stride, Output<C> c) const {
    i64 tiles = ceil_div(rows_, kTileRows);
    auto* groups = reinterpret_cast<Group*>(shared_scratch.floats(tiles * groups_ * sizeof(Group) / sizeof(float)));
    parallel_rows(tiles, kTileRows * depth_, [&](i64 tile) {
      i64 first = tile * kTileRows, count = std::min<i64>(kTileRows, rows_ - first);
      if (count == kTileRows) return round_rows<kTileRows>(a + first * a_stride, a_stride, groups + tile * groups_, 0);
      for (i64 r = 0; r < count; r++) round_rows<1>(a + (first + r) * a_stride, a_stride, groups + tile * groups_, r);
    });
    Blocks<Kernel> blocks(rows_, columns_, depth_, block_groups_ * kGroup / 4, 1);
    blocks.each([&](Range rows, Range columns, i64) {
      run_block(groups, c.at(rows.first, columns.first), rows, columns);
    });
  }

 private:
  static constexpr int kTileRows = Kernel::kTileRows, kTileVectors = Kernel::kTileVectors;
  static constexpr i64 kTileColumns = Kernel::kTileColumns, kTileFloats = kTileRows * kTileColumns;
  static constexpr i64 kGroup = Kernel::kGroup, kGroupVectors = kGroup / kLanes;
  static constexpr i64 kMaxBlockDepth = 2048;

  struct Group {  // of one tile of a
    int8_t values[kTileRows][kGroup];
    float scales[kTileRows];
    int32_t starts[kTileRows];     // of the sums: they take the weights' offset back out
    int32_t multiples[kTileRows];  // of the scale, for each of two 16-bit sums
  };

  template <class A>
  NT_INLINE void scale_group(const A* a, i64 k, i64 n, Vec (&out)[kGroupVectors]) const {
    NT_UNROLL for (int i = 0; i < kGroup; i += kLanes) {
      out[i / kLanes] = i < n ? load(a + i, n - i) * load(w_.depth_scales + k + i, n - i) : Vec{};
    }
  }

  // Each stage is done for all rows before the next, which hides the latency of reducing across lanes.
  template <int kRows, class A>
  NT_NOINLINE void round_rows(const A* a, i64 stride, Group* group, i64 first) const {
    constexpr int kAll = kLanes - 1, kSameHalf = kAll & ~2;  // of a word: lanes 0 and 1, or 2 and 3
    constexpr float kRounder = 0x1.8p23f;                    // adding it leaves the nearest integer in the low bits
    auto larger = [](Vec x, Vec y) NT_LAMBDA { return max(x, y); };
    auto added = [](Vec x, Vec y) NT_LAMBDA { return x + y; };
    for (i64 k = 0; k < depth_; k += kGroup, group++) {
      Vec values[kRows][kGroupVectors], factors[kRows];
      if (depth_ - k >= kGroup) {
        for (int r = 0; r < kRows; r++) scale_group(a + r * stride + k, k, kGroup, values[r]);
      } else {
        for (int r = 0; r < kRows; r++) scale_group(a + r * stride + k, k, depth_ - k, values[r]);
      }
      for (int r = 0; r < kRows; r++) {
        Vec largest = splat(1e-28f);
        NT_UNROLL for (Vec x : values[r]) {
          largest = max(largest, magnitude(x));
          // The instruction adds two products of a byte up to 255, and saturates.
          if (Kernel::kHas16BitSums) largest = max(largest, magnitude(across_lanes<1>(x, added)));
        }
        factors[r] = 127.f / across_lanes<Kernel::kHas16BitSums ? kSameHalf : kAll>(largest, larger);
      }
      Vec units[kRows];  // of the finished sums
      for (int r = 0; r < kRows; r++) {
        if constexpr (Kernel::kHas16BitSums) {
          Vec squares{}, norms = select((lane_index() & 2) == 0, splat(norms_[k / 16]), splat(norms_[k / 16 + 1]));
          NT_UNROLL for (Vec x : values[r]) squares += (x * factors[r]) * (x * factors[r]);
          // A sum may wrap on its way. It ends in range by Cauchy-Schwarz; rounding adds at most 2 to a length.
          Vec longest = 32767.f / max(norms, splat(1)) - 2.3f, length = sqrt(across_lanes<kSameHalf>(squares, added));
          // Each half has a scale of its own, as a whole multiple of the unit, which `finish` applies for nothing.
          Vec scales = max(length, longest) / (longest * factors[r]);
          units[r] = across_lanes<2>(scales, larger) * 0x1p-14f;
          Vec multiples = scales / units[r] + 0.4995f + kRounder;
          multiples = max(multiples, splat(1 + kRounder));
          group->multiples[first + r] = (((Bits)multiples)[0] & 0xffff) | ((Bits)multiples)[2] << 16;
          factors[r] = 1.f / ((multiples - kRounder) * units[r]);
        } else {
          units[r] = 1.f / factors[r];
        }
      }
      for (int r = 0; r < kRows; r++) {
        Ints rounded[kGroupVectors];
        Vec sums{};
        NT_UNROLL for (int v = 0; v < kGroupVectors; v++) {
          Vec shifted = values[r][v] * factors[r] + kRounder;
          rounded[v] = (Ints)shifted;
          sums += shifted - kRounder;
        }
        Isa::store_low_bytes(group->values[first + r], rounded);
        sums = across_lanes<Kernel::kHas16BitSums ? kSameHalf : kAll>(sums, added);
        group->scales[first + r] = units[r][0] + (sums[0] + sums[2]) * 0;  // NaN if any value is not finite
        Bits starts = ((Bits)(kRounder - sums) - (Bits)splat(kRounder)) * Kernel::kWeightOffset;
        group->starts[first + r] = Kernel::kHas16BitSums ? (starts[0] & 0xffff) | starts[2] << 16 : starts[0];
      }
    }
  }

  // Adds the product of a tile's groups and of the first columns of w to sums (kRows, kTileColumns).
  template <int kRows>
  static NT_NOINLINE void add_tile(const Group* group, i64 groups, Panels w, float* sums) {
    for (; groups > 0; groups--, group++, w.bytes += kGroup * kPanel) {
      Ints sum[kRows][kTileVectors];
      NT_UNROLL for (int r = 0; r < kRows; r++) {
        NT_UNROLL for (int v = 0; v < kTileVectors; v++) sum[r][v] = Ints{} + group->starts[r];
      }
      if constexpr (kRows < kTileRows) {  // it may be all that there is, as in decoding, where memory sets the pace
        for (i64 column = 0; column < kTileColumns; column += kPanel) prefetch(w.at(column, 0), 2048, kGroup * kPanel);
      }
      auto add_step = [&](int k) NT_LAMBDA {
        Kernel::template add_step<Kernel>(sum, group->values[0] + k, [&](int i) NT_LAMBDA { return w.at(i, k); });
      };
      if constexpr (Kernel::kHas16BitSums && (kRows == kTileRows || kRows == 1)) {  // where a loop's own cost shows
        NT_UNROLL for (int k = 0; k < kGroup; k += Kernel::kDepthStep) add_step(k);
      } else {
        _Pragma("GCC unroll 1") for (int k = 0; k < kGroup; k += Kernel::kDepthStep) add_step(k);
      }
      Kernel::finish(sum, group->multiples);
      NT_UNROLL for (int r = 0; r < kRows; r++) {
        NT_UNROLL for (int v = 0; v < kTileVectors; v++) {
          float* out = sums + r * kTileColumns + v * kLanes;
          store(out, load(out) + to_float(sum[r][v]) * group->scales[r]);
        }
      }
      asm volatile("" ::: "memory");  // else the compiler keeps `sums` in registers, and spills the integer sums
    }
  }

  template <class C>
  void run_block(const Group* groups, Output<C> c, Range rows, Range columns) const {
    i64 padded = round_up(columns.count, kTileColumns), first = round_down(columns.first, kPanel);
    Range whole_panels{first, round_up(columns.first + padded, kPanel) - first};
    bool staged = groups_ > block_groups_;  // then every tile's sums wait for the next block
    float *memory, *stage;
    task_scratch.divide({{memory, w_.is_forward ? 0 : block_groups_ * kGroup / 4 * whole_panels.count},
                         {stage, staged ? round_up(rows.count, kTileRows) * padded : kTileFloats}});
    for (i64 g = 0; g < groups_; g += block_groups_) {
      i64 count = std::min(block_groups_, groups_ - g);
      Panels w = w_.panels(whole_panels, {g * kGroup, count * kGroup}, memory);
      float* sums = stage;
      for (i64 row = 0; row < rows.count; row += kTileRows) {
        const Group* tile = groups + (rows.first + row) / kTileRows * groups_ + g;
        i64 height = std::min<i64>(kTileRows, rows.count - row);
        for (i64 column = 0; column < padded; column += kTileColumns, sums += staged ? kTileFloats : 0) {
          bool is_last = g + count == groups_;
          if (g == 0) {
            NT_UNROLL for (i64 i = 0; i < kTileFloats; i += kLanes) store(sums + i, Vec{});
          }
          for (i64 r = 0; is_last && r < height; r++) prefetch(c.data, (row + r) * c.stride + column, kTileColumns);
          Panels own{w.at(columns.first - first + column, 0), w.depth};
          with_count<kTileRows>(height, [&](auto constant) { add_tile<constant>(tile, count, own, sums); });
          if (is_last) write_scaled(sums, columns.first + column, c.at(row, column), height);
        }
      }
    }
  }

  template <class C>
  NT_INLINE void write_scaled(const float* sums, i64 column, Output<C> c, i64 rows) const {
    each_vector(std::min(kTileColumns, columns_ - column), [&](i64 i, i64 n) NT_LAMBDA {
      Vec scale = load(w_.column_scales + column + i, n), bias = c.bias ? load(c.bias + i, n) : Vec{};
      for (i64 r = 0; r < rows; r++) {
        Vec value = load(sums + r * kTileColumns + i) * scale + bias;
        store(c.data + r * c.stride + i, c.accumulate ? value + load(c.data + r * c.stride + i, n) : value, n);
      }
    });
  }

  Int8Operand w_;
  const float* norms_;
  i64 rows_, columns_, depth_, groups_, block_groups_;
};

}  // namespace nt
