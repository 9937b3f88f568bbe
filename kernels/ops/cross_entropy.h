// Around the head's matmul: its weight made ready before, and softmax, loss and gradient after.
#pragma once

#include "../threads.h"

namespace nt {

constexpr i64 kRun = 64 * kLanes;  // short fp32 sums stay accurate in any vocabulary

// out = weight - mean, so that an offset common to all rows costs no bf16 digits.
template <class T>
void shift_rows(const T* weight, const float* mean, bf16* out, i64 rows, i64 width) {
  parallel_rows(rows, width, [=](i64 row) {
    each_vector(width, [=](i64 i, i64 n) NT_LAMBDA {
      store(out + row * width + i, load(weight + row * width + i, n) - load(mean + i, n), n);
    });
  });
}

// The logits are those of the vocabulary from `first` on, and `own` has each row's target's. Adds to `odds` how much
// likelier than the target these tokens are. Each one's part, times the slope of any cap, takes the start of its row.
template <bool kCapped, class T>
void odds_against_targets(float* logits, const i64* targets, const float* own, double* odds, i64 rows, i64 columns,
                          i64 first, float cap) {
  constexpr float kLeast = -60, kMost = 100;  // powers of two; less would only bring denormal numbers
  parallel_rows(rows, columns, [=](i64 row) {
    float* x = logits + row * columns;
    float target_logit = own[row];
    int32_t target = targets[row] - first;
    Vec sums{};
    each_vector(columns, [=, &sums](i64 i, i64 n) NT_LAMBDA {
      Vec logit = kCapped ? soft_cap(load(x + i, n), cap) : load(x + i, n), power = (logit - target_logit) * kLog2E;
      Ints is_void = (lane_index() == int32_t(target - i)) | (lane_index() >= int32_t(n)) | (power < kLeast);
      Vec weight = select(is_void, Vec{}, exp2(select(power > kMost, splat(kMost), power)));
      sums += weight;
      store(reinterpret_cast<T*>(x) + i, kCapped ? weight * soft_cap_slope(logit, cap) : weight, n);
    });
    odds[row] += sum_lanes(sums);
  });
}

// As a row of cross_entropy, for logits that are to be capped. Returns its loss. The slope of the cap needs the
// logits again, so their exponentials are computed twice rather than stored.
template <class T>
float capped_cross_entropy(float* x, i64 target, float count, i64 vocabulary, float cap, bool want_gradient) {
  Vec maxima = splat(-cap);
  each_vector(vocabulary, [&](i64 i, i64 n) NT_LAMBDA {
    Vec capped = soft_cap(load(x + i, n), cap);
    store(x + i, capped, n);
    maxima = max(maxima, select(lane_index() < int32_t(n), capped, maxima));
  });
  float maximum = largest_lane(maxima), margin = maximum - x[target];
  double sum = 0;
  each_vector<kRun>(vocabulary, [&](i64 first, i64 length) NT_LAMBDA {
    Vec sums{};
    each_vector(length, [&](i64 i, i64 n) NT_LAMBDA {
      sums += select(lane_index() < int32_t(n), exp2((load(x + first + i, n) - maximum) * kLog2E), Vec{});
    });
    sum += sum_lanes(sums);
  });
  float total = sum, factor = count / sum;
  each_vector(want_gradient ? vocabulary : 0, [=](i64 i, i64 n) NT_LAMBDA {
    Vec capped = load(x + i, n), weight = exp2((capped - maximum) * kLog2E);
    weight = select(lane_index() == int32_t(target - i), weight - total, weight);
    store(reinterpret_cast<T*>(x) + i, weight * factor * soft_cap_slope(capped, cap), n);
  });
  return std::log(sum) + margin;
}

// losses (rows) receives each row's loss. The row of fp32 logits is used up: with
// want_gradient, its start then holds count * (softmax - one_hot(target)) as T, ready to be a matmul operand.
template <class T>
void cross_entropy(float* logits, const i64* targets, const float* counts, float* losses, i64 rows, i64 vocabulary,
                   float cap, bool want_gradient) {
  parallel_rows(rows, vocabulary, [=](i64 row) {
    float* x = logits + row * vocabulary;
    i64 target = targets[row];
    if (cap) {
      losses[row] = capped_cross_entropy<T>(x, target, counts[row], vocabulary, cap, want_gradient);
      return;
    }
    i64 whole = round_down(vocabulary, kLanes);
    i64 rest = vocabulary - whole;
    Vec last = splat(-INFINITY);
    if (rest) last = select(lane_index() < int32_t(rest), load(x + whole, rest), last);

    Vec maxima = last;
    for (i64 i = 0; i < whole; i += kLanes) maxima = max(maxima, load(x + i));
    float maximum = largest_lane(maxima), margin = maximum - x[target];

    Vec sums = exp2((last - maximum) * kLog2E);
    if (rest) store(x + whole, sums, rest);
    double sum = sum_lanes(sums);
    for (i64 first = 0; first < whole; first += kRun) {
      sums = Vec{};
      for (i64 i = first; i < std::min(whole, first + kRun); i += kLanes) {
        Vec weight = exp2((load(x + i) - maximum) * kLog2E);
        store(x + i, weight);
        sums += weight;
      }
      sum += sum_lanes(sums);
    }
    losses[row] = std::log(sum) + margin;
    if (!want_gradient) return;

    x[target] -= sum;
    float factor = counts[row] / sum;
    each_vector(vocabulary, [=](i64 i, i64 n) NT_LAMBDA {
      store(reinterpret_cast<T*>(x) + i, load(x + i, n) * factor, n);
    });
  });
}

}  // namespace nt
