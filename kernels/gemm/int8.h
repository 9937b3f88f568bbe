// c = (a * before) x w * after + bias for an int8 w, multiplied as integers.
//
// w has a scale for each row and each column, so one copy serves the forward pass and, transposed,
// the input's gradient. `before` holds the scales along the depth, and `after` the others. a is
// rounded to int8 as it comes, with a scale for every kGroup values of a row, which keeps an
// outlying channel from costing the whole row its digits.
#pragma once

#include "blocks.h"

namespace nt {

class Int8Matmul {
 public:
  // w is (columns, depth) if transposed, else (depth, columns).
  Int8Matmul(const int8_t* w, bool transposed, i64 rows, i64 columns, i64 depth)
      : w_(w), transposed_(transposed), rows_(rows), columns_(columns), depth_(depth), groups_(ceil_div(depth, kGroup)),
        block_groups_(ceil_div(groups_, ceil_div(groups_ * kGroupWords, 512))) {}

  template <class A, class C>
  void run(const A* a, const float* before, const float* after, Output<C> c) const {
    auto* groups = reinterpret_cast<Group*>(shared_scratch.floats(ceil_div(rows_, kTileRows) * groups_ * sizeof(Group) / 4));
    parallel_rows(ceil_div(rows_, kTileRows), kTileRows * depth_, [&](i64 tile) {
      for (int r = 0; r < kTileRows; r++) {  // the last tile repeats its last row
        const A* row = a + std::min(tile * kTileRows + r, rows_ - 1) * depth_;
        for (i64 g = 0; g < groups_; g++) {
          round_group(row + g * kGroup, before + g * kGroup, depth_ - g * kGroup, groups[tile * groups_ + g], r);
        }
      }
    });
    Blocks(rows_, columns_, depth_, block_groups_ * kGroupWords, 1).each([&](Range rows, Range columns, i64) {
      run_block(groups, after + columns.first, c.at(rows.first, columns.first), rows, columns);
    });
  }

 private:
  static constexpr i64 kGroup = 64, kGroupWords = kGroup / kIntsPerWord, kTileFloats = kTileRows * kTileColumns;

  struct Group {  // of one tile of a
    WordPart values[kTileRows][kGroup];
    float scales[kTileRows];
    int32_t offsets[kTileRows];  // take back kWeightOffset
  };

  template <class A>
  static void round_group(const A* a, const float* before, i64 n, Group& group, int r) {
    Vec values[kGroup / kLanes], tops{}, zeros{}, sums{};
    NT_UNROLL for (int v = 0; v < kGroup / kLanes; v++) {
      i64 i = v * kLanes;
      values[v] = i < n ? load(a + i, n - i) * load(before + i, n - i) : Vec{};
      tops = max(tops, max(values[v], -values[v]));
      zeros += values[v] * 0.f;  // carries what is not finite into the scale
    }
    float top = 1e-30f;
    NT_UNROLL for (int i = 0; i < kLanes; i++) top = std::max(top, tops[i]);
    float inverse = 127 / top;
    NT_UNROLL for (int v = 0; v < kGroup / kLanes; v++) {
      Vec shifted = values[v] * inverse + 0x1.8p23f;  // its low bits are the nearest integer
      store_parts(group.values[r] + v * kLanes, (Ints)shifted);
      sums += shifted - 0x1.8p23f;
    }
    group.scales[r] = top / 127 + sum_lanes(zeros);
    group.offsets[r] = kWeightOffset && std::isfinite(group.scales[r]) ? -kWeightOffset * int32_t(sum_lanes(sums)) : 0;
  }

  // Words first ... first + count of some columns of w, as panels of (count, kTileColumns).
  void pack(Range words, Range columns, float* panels) const {
    i64 padded = round_up(columns.count, kTileColumns), end = columns.first + columns.count;
    auto at = [&](i64 word, i64 i) { return panels + i / kTileColumns * kTileColumns * words.count + word * kTileColumns + i % kTileColumns; };
    for (i64 i = 0; transposed_ && i < padded; i += kLanes) {
      for (i64 word = 0; word < words.count; word += kLanes) {
        i64 k = (words.first + word) * kIntsPerWord, column = columns.first + i;
        Vec block[kLanes];
        NT_UNROLL for (int j = 0; j < kLanes; j++) {
          block[j] = (Vec)(column + j < end && k < depth_ ? ints_along(w_ + (column + j) * depth_ + k, depth_ - k) : Ints{});
        }
        transpose(block);
        NT_UNROLL for (int j = 0; j < kLanes; j++) store(at(word + j, i), (Vec)((Bits)block[j] ^ kWeightFlip));
      }
    }
    for (i64 word = 0; !transposed_ && word < words.count; word++) {
      i64 k = (words.first + word) * kIntsPerWord;
      for (int j = 0; j < kIntsPerWord; j++) prefetch(w_, (k + 16 + j) * columns_ + columns.first, columns.count);
      for (i64 i = 0; i < padded; i += kLanes) {
        constexpr int kBits = 32 / kIntsPerWord;
        Bits joined{};
        NT_UNROLL for (int j = 0; j < kIntsPerWord; j++) {
          if (k + j >= depth_ || i >= columns.count) break;
          Bits lanes = (Bits)load_bytes(w_ + (k + j) * columns_ + columns.first + i, columns.count - i);
          joined |= (lanes & ((1u << kBits) - 1)) << kBits * j;
        }
        store(at(word, i), (Vec)(joined ^ kWeightFlip));
      }
    }
  }

  // Adds the product of a tile's groups and a panel to sums (kTileRows, kTileColumns).
  __attribute__((noinline)) static void add_tile(const Group* group, i64 groups, const float* panel, float* sums) {
    for (; groups > 0; groups--, group++) {
      Ints sum[kTileRows][kTileVectors];
      NT_UNROLL for (int r = 0; r < kTileRows; r++) {
        NT_UNROLL for (int v = 0; v < kTileVectors; v++) sum[r][v] = Ints{} + (kWeightOffset ? group->offsets[r] : 0);
      }
      for (i64 k = 0; k < kGroup; k += kIntsPerWord, panel += kTileColumns) {
        Ints column[kTileVectors];
        NT_UNROLL for (int v = 0; v < kTileVectors; v++) column[v] = (Ints)load(panel + v * kLanes);
        NT_UNROLL for (int r = 0; r < kTileRows; r++) {
          int32_t word;
          std::memcpy(&word, group->values[r] + k, sizeof word);
          NT_UNROLL for (int v = 0; v < kTileVectors; v++) sum[r][v] = dot_ints(sum[r][v], column[v], Ints{} + word);
        }
      }
      NT_UNROLL for (int r = 0; r < kTileRows; r++) {
        NT_UNROLL for (int v = 0; v < kTileVectors; v++) {
          float* out = sums + r * kTileColumns + v * kLanes;
          store(out, load(out) + __builtin_convertvector(sum[r][v], Vec) * group->scales[r]);
        }
      }
    }
  }

  template <class C>
  void run_block(const Group* groups, const float* after, Output<C> c, Range rows, Range columns) const {
    i64 padded = round_up(columns.count, kTileColumns);
    bool staged = groups_ > block_groups_;  // then every tile's sums wait for the next block
    float *panels, *stage;
    task_scratch.divide({{panels, block_groups_ * kGroupWords * padded},
                         {stage, staged ? round_up(rows.count, kTileRows) * padded : kTileFloats}});
    for (i64 g = 0; g < groups_; g += block_groups_) {
      i64 count = std::min(block_groups_, groups_ - g), words = count * kGroupWords;
      pack({g * kGroupWords, words}, columns, panels);
      float* sums = stage;
      for (i64 row = 0; row < rows.count; row += kTileRows) {
        const Group* tile = groups + (rows.first + row) / kTileRows * groups_ + g;
        for (i64 column = 0; column < padded; column += kTileColumns, sums += staged * kTileFloats) {
          if (!g) std::fill_n(sums, kTileFloats, 0.f);
          add_tile(tile, count, panels + column * words, sums);
          if (g + count == groups_) write(sums, after + column, c.at(row, column), rows.count - row, columns.count - column);
        }
      }
    }
  }

  template <class C>
  static void write(const float* sums, const float* after, Output<C> c, i64 rows, i64 columns) {
    for (i64 i = 0, n = columns; i < kTileColumns && n > 0; i += kLanes, n -= kLanes) {
      Vec scale = load(after + i, n), bias = c.bias ? load(c.bias + i, n) : Vec{};
      for (i64 r = 0; r < std::min<i64>(kTileRows, rows); r++) {
        store(c.out + r * c.stride + i, load(sums + r * kTileColumns + i) * scale + bias, n);
      }
    }
  }

  const int8_t* w_;
  bool transposed_;
  i64 rows_, columns_, depth_, groups_, block_groups_;
};

}  // namespace nt
