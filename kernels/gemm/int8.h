// c = (a * depth_scales) x w * column_scales + bias for an int8 w, multiplied as integers.
//
// w has a scale for each row and each column, so one copy serves the forward pass and, transposed,
// the input's gradient. a is quantized to int8 as it comes, with a scale for every kGroup values of
// a row, which keeps an outlying channel from costing the whole row its digits.
#pragma once

#include "blocks.h"

namespace nt {

template <class Kernel>
class Int8Matmul {
 public:
  // w is (columns, depth) if transposed, else (depth, columns).
  Int8Matmul(const int8_t* w, bool transposed, i64 rows, i64 columns, i64 depth)
      : w_(w), transposed_(transposed), rows_(rows), columns_(columns), depth_(depth) {
    groups_ = ceil_div(depth, kGroup);
    i64 depth_blocks = ceil_div(groups_ * kGroupWords, kMaxBlockWords);
    block_groups_ = ceil_div(groups_, depth_blocks);
  }

  template <class A, class C>
  void run(const A* a, const float* depth_scales, const float* column_scales, Output<C> c) const {
    i64 tiles = ceil_div(rows_, kTileRows);
    auto* groups = reinterpret_cast<Group*>(shared_scratch.floats(tiles * groups_ * sizeof(Group) / sizeof(float)));
    parallel_rows(tiles, kTileRows * depth_, [&](i64 tile) {
      for (int r = 0; r < kTileRows; r++) {  // the last tile repeats its last row
        const A* row = a + std::min(tile * kTileRows + r, rows_ - 1) * depth_;
        for (i64 g = 0; g < groups_; g++) {
          i64 k = g * kGroup;
          quantize(row + k, depth_scales + k, depth_ - k, groups[tile * groups_ + g], r);
        }
      }
    });
    if (transposed_ && rows_ <= kMostDotRows) return run_dots(groups, column_scales, c);
    Blocks<Kernel> blocks(rows_, columns_, depth_, block_groups_ * kGroupWords, 1);
    blocks.each([&](Range rows, Range columns, i64) {
      run_block(groups, column_scales + columns.first, c.at(rows.first, columns.first), rows, columns);
    });
  }

 private:
  static constexpr int kPerWord = Kernel::kPerWord;
  static constexpr int kTileRows = Kernel::kTileRows, kTileVectors = Kernel::kTileVectors;
  static constexpr i64 kTileColumns = Kernel::kTileColumns, kTileFloats = kTileRows * kTileColumns;
  static constexpr i64 kGroup = 64, kGroupWords = kGroup / kPerWord;
  static constexpr i64 kMaxBlockWords = 512;
  static constexpr i64 kRowsAhead = 16;
  static constexpr i64 kMostDotRows = 6;
  static_assert(kMostDotRows <= kTileRows && kGroupWords % kLanes == 0);
  static constexpr int32_t kWeightOffset = Kernel::kWeightOffset;
  static constexpr uint32_t kOffsetBits = kWeightOffset * 0x01010101u;  // XOR adds the offset to each byte

  struct Group {  // of one tile of a
    typename Kernel::Operand values[kTileRows][kGroup];
    float scales[kTileRows];
    int32_t corrections[kTileRows];  // take kWeightOffset back out of the sums
  };

  // The first min(n, kGroup) values of a become row r of the group.
  template <class A>
  static void quantize(const A* a, const float* depth_scales, i64 n, Group& group, int r) {
    constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    Vec values[kGroup / kLanes], maxima{}, zeros{}, sums{};
    NT_UNROLL for (int v = 0; v < kGroup / kLanes; v++) {
      i64 i = v * kLanes;
      values[v] = i < n ? load(a + i, n - i) * load(depth_scales + i, n - i) : Vec{};
      maxima = max(maxima, max(values[v], -values[v]));
      zeros += values[v] * 0.f;  // carries what is not finite into the scale
    }
    float absmax = 1e-30f;
    NT_UNROLL for (int i = 0; i < kLanes; i++) absmax = std::max(absmax, maxima[i]);
    float inverse = 127 / absmax;
    NT_UNROLL for (int v = 0; v < kGroup / kLanes; v++) {
      Vec shifted = values[v] * inverse + kRounder;
      store_truncated(group.values[r] + v * kLanes, (Ints)shifted);
      sums += shifted - kRounder;
    }
    group.scales[r] = absmax / 127 + sum_lanes(zeros);
    bool corrected = kWeightOffset && std::isfinite(group.scales[r]);
    group.corrections[r] = corrected ? -kWeightOffset * int32_t(sum_lanes(sums)) : 0;
  }

  // Row r of a by one row of a transposed w, which is read as it lies.
  NT_INLINE float dot(const Group* groups, int r, const int8_t* w) const {
    Vec total{};
    each_vector<kGroup>(depth_, [&](i64 k, i64 n) NT_LAMBDA {
      const Group& group = groups[k / kGroup];
      prefetch(w, k + 4 * depth_, kGroup);
      Ints sum{kWeightOffset ? group.corrections[r] : 0};
      NT_UNROLL for (i64 i = 0; i < kGroup; i += kLanes * kPerWord) {
        Ints weights = i < n ? Kernel::load_words(w + k + i, n - i) : Ints{};
        Ints values = (Ints)read<Vec>(group.values[r] + i, kLanes);
        sum = Kernel::multiply_add(sum, values, (Ints)((Bits)weights ^ kOffsetBits));
      }
      total += to_float(sum) * group.scales[r];
    });
    return sum_lanes(total);
  }

  // For so few rows that packing w would cost more than the product.
  template <class C>
  void run_dots(const Group* groups, const float* column_scales, Output<C> c) const {
    parallel_rows(ceil_div(columns_, kTileColumns), kTileColumns * depth_, [&](i64 panel) {
      i64 first = panel * kTileColumns, count = std::min(kTileColumns, columns_ - first);
      float sums[kTileFloats] = {};
      for (i64 j = 0; j < count; j++) {
        for (int r = 0; r < rows_; r++) sums[r * kTileColumns + j] = dot(groups, r, w_ + (first + j) * depth_);
      }
      write_scaled(sums, column_scales + first, c.at(0, first), rows_, count);
    });
  }

  // A block of w is packed as panels of (words, kTileColumns), one after another.
  static float* packed_at(float* panels, i64 words, i64 word, i64 column) {
    return panels + round_down(column, kTileColumns) * words + word * kTileColumns + column % kTileColumns;
  }

  void pack_transposed_w(Range words, Range columns, float* panels) const {
    i64 padded = round_up(columns.count, kTileColumns);
    for (i64 i = 0; i < padded; i += kLanes) {
      for (i64 word = 0; word < words.count; word += kLanes) {
        i64 k = (words.first + word) * kPerWord, column = columns.first + i;
        Vec block[kLanes];
        NT_UNROLL for (int j = 0; j < kLanes; j++) {
          bool inside = column + j < columns.end() && k < depth_;
          block[j] = (Vec)(inside ? Kernel::load_words(w_ + (column + j) * depth_ + k, depth_ - k) : Ints{});
        }
        transpose(block);
        NT_UNROLL for (int j = 0; j < kLanes; j++) {
          store(packed_at(panels, words.count, word + j, i), (Vec)((Bits)block[j] ^ kOffsetBits));
        }
      }
    }
  }

  void pack_w(Range words, Range columns, float* panels) const {
    constexpr int kBits = 32 / kPerWord;
    i64 padded = round_up(columns.count, kTileColumns);
    for (i64 word = 0; word < words.count; word++) {
      i64 k = (words.first + word) * kPerWord;
      for (int j = 0; j < kPerWord; j++) prefetch(w_, (k + kRowsAhead + j) * columns_ + columns.first, columns.count);
      for (i64 i = 0; i < padded; i += kLanes) {
        Bits joined{};
        NT_UNROLL for (int j = 0; j < kPerWord; j++) {
          if (k + j >= depth_ || i >= columns.count) break;
          Bits row = (Bits)load(w_ + (k + j) * columns_ + columns.first + i, columns.count - i);
          joined |= (row & ((1u << kBits) - 1)) << kBits * j;
        }
        store(packed_at(panels, words.count, word, i), (Vec)(joined ^ kOffsetBits));
      }
    }
  }

  // Adds the product of a tile's groups and a panel to sums (kTileRows, kTileColumns).
  static NT_NOINLINE void add_tile(const Group* group, i64 groups, const float* panel, float* sums) {
    for (; groups > 0; groups--, group++, panel += kGroupWords * kTileColumns) {
      Ints sum[kTileRows][kTileVectors];
      NT_UNROLL for (int r = 0; r < kTileRows; r++) {
        int32_t start = kWeightOffset ? group->corrections[r] : 0;
        NT_UNROLL for (int v = 0; v < kTileVectors; v++) sum[r][v] = Ints{} + start;
      }
      LeftOperand a{reinterpret_cast<const float*>(group->values), kGroupWords, 1};
      RightOperand b{panel, kTileColumns};
      for (i64 word = 0; word < kGroupWords; word++) add_word<Kernel>(sum, a, b);
      NT_UNROLL for (int r = 0; r < kTileRows; r++) {
        NT_UNROLL for (int v = 0; v < kTileVectors; v++) {
          float* out = sums + r * kTileColumns + v * kLanes;
          store(out, load(out) + to_float(sum[r][v]) * group->scales[r]);
        }
      }
    }
  }

  template <class C>
  void run_block(const Group* groups, const float* column_scales, Output<C> c, Range rows, Range columns) const {
    i64 padded = round_up(columns.count, kTileColumns);
    bool staged = groups_ > block_groups_;  // then every tile's sums wait for the next block
    float *panels, *stage;
    task_scratch.divide({{panels, block_groups_ * kGroupWords * padded},
                         {stage, staged ? round_up(rows.count, kTileRows) * padded : kTileFloats}});
    for (i64 g = 0; g < groups_; g += block_groups_) {
      i64 count = std::min(block_groups_, groups_ - g);
      Range words{g * kGroupWords, count * kGroupWords};
      if (transposed_) pack_transposed_w(words, columns, panels);
      else pack_w(words, columns, panels);
      float* sums = stage;
      for (i64 row = 0; row < rows.count; row += kTileRows) {
        const Group* tile = groups + (rows.first + row) / kTileRows * groups_ + g;
        for (i64 column = 0; column < padded; column += kTileColumns) {
          if (g == 0) std::fill_n(sums, kTileFloats, 0.f);
          add_tile(tile, count, panels + column * words.count, sums);
          if (g + count == groups_) {
            write_scaled(sums, column_scales + column, c.at(row, column), rows.count - row, columns.count - column);
          }
          if (staged) sums += kTileFloats;
        }
      }
    }
  }

  template <class C>
  static void write_scaled(const float* sums, const float* column_scales, Output<C> c, i64 rows, i64 columns) {
    for (i64 i = 0, n = columns; i < kTileColumns && n > 0; i += kLanes, n -= kLanes) {
      Vec scale = load(column_scales + i, n);
      Vec bias = c.bias ? load(c.bias + i, n) : Vec{};
      for (i64 r = 0; r < std::min<i64>(kTileRows, rows); r++) {
        store(c.data + r * c.stride + i, load(sums + r * kTileColumns + i) * scale + bias, n);
      }
    }
  }

  const int8_t* w_;
  bool transposed_;
  i64 rows_, columns_, depth_, groups_, block_groups_;
};

}  // namespace nt
