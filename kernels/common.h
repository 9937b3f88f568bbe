// What every op needs: element types, index arithmetic, the exponential.
#pragma once

#include <algorithm>
#include <cmath>
#include <iterator>
#include <type_traits>
#include <utility>

#include "arch/simd.h"

namespace nt {

enum Dtype : i64 { kFp32, kBf16, kFp16 };

constexpr float kLog2E = 1.44269504088896f;
constexpr i64 kLineBytes = 64, kLineFloats = kLineBytes / sizeof(float);  // of a cache line

constexpr i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
constexpr i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }
constexpr i64 round_down(i64 a, i64 b) { return a / b * b; }

// Calls body with a zero of the activation type that dtype names.
template <class Body>
NT_INLINE void with_type(Dtype dtype, Body body) {
  if (dtype == kBf16) body(bf16{});
  else body(float{});
}

// The same for weights, which may also be fp16.
template <class Body>
NT_INLINE void with_weight_type(Dtype dtype, Body body) {
  if (dtype == kFp16) body(fp16{});
  else with_type(dtype, body);
}

// Asks for count elements from base + offset on, which may lie outside the tensor.
template <class T>
NT_INLINE void prefetch(const T* base, i64 offset, i64 count) {
  uintptr_t first = uintptr_t(base) + offset * sizeof(T);
  uintptr_t end = first + count * sizeof(T);
  for (uintptr_t at = first; at < end; at += kLineBytes) __builtin_prefetch((const void*)at, 0, 2);
}

// Asks for the cache lines of a strided piece of memory, a few at a time.
class Prefetcher {
 public:
  Prefetcher() = default;
  Prefetcher(const void* first, i64 row_bytes, i64 stride_bytes, i64 rows, i64 turns)
      : row_(uintptr_t(first)), row_bytes_(row_bytes), stride_(stride_bytes), rows_(rows),
        lines_(ceil_div(rows * ceil_div(row_bytes, kLineBytes), turns)) {}

  NT_INLINE void take_turn() {
    for (i64 i = 0; i < lines_ && rows_ > 0; i++) {
      __builtin_prefetch((const void*)(row_ + offset_), 0, 2);
      offset_ += kLineBytes;
      if (offset_ >= row_bytes_) offset_ = 0, row_ += stride_, rows_--;
    }
  }

 private:
  uintptr_t row_ = 0;
  i64 row_bytes_ = 0, stride_ = 0, rows_ = 0, lines_ = 0, offset_ = 0;
};

// Calls body(i, n) for each vector of a row. In all but the last, n is a constant and costs no branch.
template <i64 kCount = kLanes, class Body>
NT_INLINE void each_vector(i64 width, Body body) {
  i64 i = 0;
  for (; i + kCount <= width; i += kCount) body(i, kCount);
  if (i < width) body(i, width - i);
}

// Calls body with min(count, kMost) as a constant; count > 0.
template <int kMost, class Body>
NT_INLINE void with_count(i64 count, Body body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_count<kMost - 1>(count, body);
  }
  body(std::integral_constant<int, kMost>());
}

template <int kBit, size_t... I>
NT_INLINE Vec swapped(Vec v, std::index_sequence<I...>) { return Vec{v[I ^ kBit]...}; }

// Each lane trades places with the one whose index differs in that bit.
template <int kBit>
NT_INLINE Vec swapped(Vec v) { return swapped<kBit>(v, std::make_index_sequence<kLanes>()); }

// Combines each lane with all whose index differs only in those bits.
template <int kBits, class Op>
NT_INLINE Vec across_lanes(Vec v, Op op) {
  if constexpr (kBits == 0) return v;
  else return across_lanes<kBits & (kBits - 1)>(op(v, swapped<kBits & -kBits>(v)), op);
}

NT_INLINE float largest_lane(Vec v) {
  float largest = v[0];
  NT_UNROLL for (int i = 1; i < kLanes; i++) largest = std::max(largest, v[i]);
  return largest;
}

// Each x becomes 2^x, for x < 127: zero from -127 down, and NaN stays NaN. The relative error is
// 2e-7, or 1e-4 if kForBf16, which rounds by 4e-3. Taking several by turns hides their latency.
template <bool kForBf16 = false, int kCount>
NT_INLINE void exp2_each(Vec (&x)[kCount]) {
  constexpr float kRounder = 0x1.8p23f + 127;  // leaves round(x) + 127 in the low mantissa bits
  // Minimax on [-0.5, 0.5], highest power first.
  constexpr float kFine[] = {1.326472721e-3f, 9.671512813e-3f, 5.550733745e-2f, 2.402224208e-1f, 6.931469776e-1f, 1};
  constexpr float kCoarse[] = {5.5008909e-2f, 2.4221118e-1f, 6.9328295e-1f, 1};
  constexpr int kTerms = kForBf16 ? std::size(kCoarse) : std::size(kFine);
  const float* terms = kForBf16 ? kCoarse : kFine;
  Vec shifted[kCount], p[kCount];
  NT_UNROLL for (int i = 0; i < kCount; i++) x[i] = max(splat(-127.f), x[i]);
  NT_UNROLL for (int i = 0; i < kCount; i++) shifted[i] = x[i] + kRounder;
  NT_UNROLL for (int i = 0; i < kCount; i++) x[i] -= shifted[i] - kRounder;
  NT_UNROLL for (int i = 0; i < kCount; i++) p[i] = splat(terms[0]);
  NT_UNROLL for (int term = 1; term < kTerms; term++) {
    NT_UNROLL for (int i = 0; i < kCount; i++) p[i] = p[i] * x[i] + terms[term];
  }
  NT_UNROLL for (int i = 0; i < kCount; i++) x[i] = p[i] * (Vec)((Bits)shifted[i] << 23);
}

NT_INLINE Vec exp2(Vec x) {
  Vec one[] = {x};
  exp2_each(one);
  return one[0];
}

// Near zero, where 1 - 2^x would cancel, it takes the series.
NT_INLINE Vec tanh(Vec x) {
  Vec size = max(x, -x), square = x * x, odds = exp2(size * (-2 * kLog2E));
  Vec far = (1.f - odds) / (1.f + odds);
  Vec series = -1.f / 3 + square * (2.f / 15 + square * (-17.f / 315 + square * (62.f / 2835)));
  return select(size < 0.25f, x + x * square * series, select(x < 0.f, -far, far));
}

// Squeezes x to within +-cap.
NT_INLINE Vec soft_cap(Vec x, float cap) { return tanh(x * (1 / cap)) * cap; }

// Its slope, from its result. That of a masked result, which is minus infinity, is zero.
NT_INLINE Vec soft_cap_slope(Vec capped, float cap) {
  Vec share = capped * (1 / cap);
  return max(Vec{}, 1.f - share * share);
}

}  // namespace nt
