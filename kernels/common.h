// What every op needs: element types, index arithmetic, the exponential.
#pragma once

#include <algorithm>
#include <cmath>
#include <type_traits>

#include "simd.h"

namespace nt {

enum Dtype : i64 { kFp32, kBf16, kFp16 };

constexpr float kLog2E = 1.44269504088896f;

constexpr i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
constexpr i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }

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
  for (uintptr_t at = first; at < first + count * sizeof(T); at += 64) __builtin_prefetch((const void*)at, 0, 2);
}

// 2^x for x < 127, within 2e-7 relative. Zero from -127 down; NaN stays NaN.
NT_INLINE Vec exp2(Vec x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // leaves round(x) + 127 in the low mantissa bits
  x = max(splat(-127.f), x);
  Vec shifted = x + kRounder, f = x - (shifted - kRounder);
  Vec p = f * 1.326472721e-3f + 9.671512813e-3f;  // minimax on [-0.5, 0.5]
  p = p * f + 5.550733745e-2f;
  p = p * f + 2.402224208e-1f;
  p = p * f + 6.931469776e-1f;
  return (p * f + 1.f) * (Vec)((Bits)shifted << 23);
}

}  // namespace nt
