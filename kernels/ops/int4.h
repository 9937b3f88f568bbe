// An int4 weight in a matmul in floating point: expanded a tile at a time, or read as it lies.
#pragma once

#include "../gemm/unit_tile.h"
#include "../threads.h"

namespace nt {

// A group is 32 values in 16 bytes: the first half in the low bits, the second in the high ones. Its
// range is a step and a minimum. out is (rows, groups * 32), and the weight has `stride` groups a row.
template <class T>
void expand_int4(const int8_t* values, const fp16* ranges, T* out, i64 rows, i64 groups, i64 stride) {
  constexpr i64 kGroup = 32, kGroupBytes = kGroup / 2;
  parallel_rows(rows, groups * kGroup, [=](i64 row) {
    for (i64 first = 0; first < groups; first += kLanes / 2) {
      i64 count = std::min<i64>(kLanes / 2, groups - first);
      Vec range = load(ranges + 2 * (row * stride + first), 2 * count);
      for (i64 g = 0; g < count; g++) {
        float step = range[2 * g], minimum = range[2 * g + 1];
        for (i64 i = 0; i < kGroupBytes; i += kLanes) {
          Ints bytes = load(values + kGroupBytes * (row * stride + first + g) + i);
          T* to = out + kGroup * (row * groups + first + g) + i;
          store(to, to_float(bytes & 15) * step + minimum);
          store(to + kGroup / 2, to_float(bytes >> 4 & 15) * step + minimum);
        }
      }
    }
  });
}

// c = a x w' for few rows. The levels less 8 are multiplied as they are. A group's step scales their sum, and its
// value at level 8 the sum of a's values.
class Int4Dots {
 public:
  Int4Dots(const int8_t* values, const fp16* ranges, i64 depth)
      : values_(values), ranges_(ranges), depth_(depth), groups_(ceil_div(depth, kGroup)),
        pitch_(pitch(groups_ * (kGroup + 2) + kLanes)) {}

  template <class A, class C>
  void run(const A* a, Output<C> c, i64 rows, i64 columns) const {
    float* prepared = shared_scratch.floats(rows * pitch_);
    std::fill_n(prepared, rows * pitch_, 0.f);
    for (i64 row = 0; row < rows; row++) prepare(a + row * depth_, prepared + row * pitch_);
    parallel_rows(ceil_div(columns, kStrip), kStrip * depth_, [&](i64 strip) {
      i64 first = strip * kStrip, count = std::min(kStrip, columns - first);
      float sums[kRows * kStrip] = {};
      for (i64 row = 0; row < rows; row += kRows) {
        with_count<kRows>(rows - row, [&](auto height) {
          for (i64 j = 0; j < count; j++) dots<height>(prepared + row * pitch_, first + j, sums + j);
          for (i64 r = 0; r < height; r++) write_sums(sums + r * kStrip, c.at(row + r, first), count);
        });
      }
    });
  }

 private:
  static constexpr int kGroup = 32, kBytes = kGroup / 2, kRows = 4;
  static constexpr i64 kStrip = 48;  // columns

  // The values, divided by what `dots` multiplies their levels by; then 0 and the sum of each group, as ranges lie.
  template <class A>
  void prepare(const A* a, float* out) const {
    each_vector<kGroup>(depth_, [&](i64 k, i64 n) {
      Vec sum{};
      for (i64 i = 0; i < n; i += kLanes) {
        Vec x = load(a + k + i, n - i);
        store(out + k + i, i < kBytes ? x * 0x1p-28f : x / 16);
        sum += x;
      }
      out[groups_ * kGroup + k / kGroup * 2 + 1] = sum_lanes(sum);
    });
  }

  template <int kCount>
  NT_INLINE void dots(const float* a, i64 column, float* sums) const {
    const int8_t* bytes = values_ + column * groups_ * kBytes;
    const fp16* ranges = ranges_ + column * groups_ * 2;
    Vec total[kCount] = {};
    each_vector(2 * groups_, [&](i64 first, i64 n) NT_LAMBDA {
      float steps[kLanes];
      Vec range = load(ranges + first, n);
      store(steps, range);
      prefetch(ranges, first + 256, 1);
      prefetch(bytes, first / 2 * kBytes + 2048, kLanes / 2 * kBytes);
      asm("" : "+m"(steps));  // a step is then broadcast from memory, which takes no shuffle
      Vec middles = range + 8 * swapped<1>(range);
      NT_UNROLL for (int r = 0; r < kCount; r++) total[r] += middles * load(a + r * pitch_ + groups_ * kGroup + first);
      for (i64 g = first / 2, place = 0; place < n; g++, place += 2) {
        Vec sum[kCount];
        NT_UNROLL for (int i = 0; i < kBytes; i += kLanes) {
          Ints both = load(bytes + g * kBytes + i) ^ (~0x7f | 8);  // both levels are now signed
          Vec low = to_float((Ints)((Bits)both << 28)), high = to_float(both & ~15);
          NT_UNROLL for (int r = 0; r < kCount; r++) {
            const float* x = a + r * pitch_ + g * kGroup + i;
            sum[r] = (i ? sum[r] + low * load(x) : low * load(x)) + high * load(x + kBytes);
          }
        }
        NT_UNROLL for (int r = 0; r < kCount; r++) total[r] += sum[r] * steps[place];
      }
    });
    NT_UNROLL for (int r = 0; r < kCount; r++) sums[r * kStrip] = sum_lanes(total[r]);
  }

  const int8_t* values_;
  const fp16* ranges_;
  i64 depth_, groups_, pitch_;
};

}  // namespace nt
