// The MLP's nonlinearities. For the gated ones a row of x holds the gate, then the up projection.
#pragma once

#include "../threads.h"

namespace nt {

enum Activation : i64 { kSwiglu, kGelu, kGeluTanh, kGeglu };

struct ValueAndSlope {
  Vec value, slope;
};

// x * sigmoid(z), given z and its derivative in x. The floor on z keeps exp2 in its range.
NT_INLINE ValueAndSlope gated_by_sigmoid(Vec x, Vec z, Vec z_slope) {
  Vec odds = exp2(max(splat(-60), z) * -kLog2E);
  Vec sigmoid = select(z < -60.f, Vec{}, 1.f / (1.f + odds));
  Vec value = x * sigmoid;
  return {value, sigmoid + value * z_slope * (odds * sigmoid)};
}

template <Activation kKind>
NT_INLINE ValueAndSlope evaluate(Vec x) {
  if constexpr (kKind == kSwiglu) {
    return gated_by_sigmoid(x, x, splat(1));
  } else if constexpr (kKind == kGeluTanh || kKind == kGeglu) {
    constexpr float kLinear = 1.5957691216f, kCubic = kLinear * 0.044715f;  // 2 sqrt(2 / pi)
    return gated_by_sigmoid(x, x * (kLinear + kCubic * x * x), kLinear + 3 * kCubic * x * x);
  } else {
    // The normal tail by Abramowitz and Stegun 26.2.17, within 7.5e-8.
    Vec density = exp2(x * x * (-0.5f * kLog2E)) * 0.3989422804f;
    Vec t = 1.f / (1.f + 0.2316419f * max(x, -x));
    Vec series = 0.319381530f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f)));
    Vec tail = density * t * series;
    Vec cdf = select(x < 0.f, tail, 1.f - tail);
    return {x * cdf, cdf + x * density};
  }
}

// Without d_out: result (rows, width) is the activation. With it: result, shaped as x, is x's gradient.
template <Activation kKind, class T>
void activate(const T* x, const T* d_out, T* result, i64 rows, i64 width) {
  constexpr bool kGated = kKind == kSwiglu || kKind == kGeglu;
  parallel_rows(rows, width, [=](i64 row) {
    i64 in = row * width * (kGated ? 2 : 1);
    i64 out = row * width;
    auto up = [=](i64 i, i64 n) NT_LAMBDA { return kGated ? load(x + in + width + i, n) : splat(1); };
    if (!d_out) {
      return each_vector(width, [=](i64 i, i64 n) NT_LAMBDA {
        store(result + out + i, evaluate<kKind>(load(x + in + i, n)).value * up(i, n), n);
      });
    }
    each_vector(width, [=](i64 i, i64 n) NT_LAMBDA {
      ValueAndSlope y = evaluate<kKind>(load(x + in + i, n));
      Vec d_y = load(d_out + out + i, n);
      store(result + in + i, d_y * up(i, n) * y.slope, n);
      if (kGated) store(result + in + width + i, d_y * y.value, n);
    });
  });
}

}  // namespace nt
