// Around the head's matmul: its weight made ready before, and softmax, loss and gradient after.
#pragma once

#include "../threads.h"

namespace nt {

constexpr i64 kRun = 64 * kLanes;  // short fp32 sums stay accurate in any vocabulary

// out = weight - its mean row, so that an offset common to all rows costs no bf16 digits.
template <class T>
void center_rows(const T* weight, bf16* out, float* mean, i64 rows, i64 width) {
  constexpr i64 kTaskRows = 512;
  i64 tasks = ceil_div(rows, kTaskRows);
  i64 padded = round_up(width, kLineFloats);
  float* partials = shared_scratch.floats(tasks * padded);
  parallel(tasks, [=](i64 task) {
    float* sum = partials + task * padded;
    std::fill_n(sum, padded, 0.f);
    for (i64 row = task * kTaskRows; row < std::min(rows, (task + 1) * kTaskRows); row++) {
      for (i64 i = 0; i < width; i += kLanes) store(sum + i, load(sum + i) + load(weight + row * width + i, width - i));
    }
  });
  for (i64 i = 0; i < width; i += kLanes) {
    store(mean + i, sum_parts(partials + i, tasks, padded) / float(rows), width - i);
  }
  parallel_rows(rows, width, [=](i64 row) {
    each_vector(width, [=](i64 i, i64 n) NT_LAMBDA {
      store(out + row * width + i, load(weight + row * width + i, n) - load(mean + i, n), n);
    });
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
  return (std::log(sum) + margin) * count;
}

// losses (rows) receives each row's loss times its count. The row of fp32 logits is used up: with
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
    losses[row] = (std::log(sum) + margin) * counts[row];
    if (!want_gradient) return;

    x[target] -= sum;
    float factor = counts[row] / sum;
    each_vector(vocabulary, [=](i64 i, i64 n) NT_LAMBDA {
      store(reinterpret_cast<T*>(x) + i, load(x + i, n) * factor, n);
    });
  });
}

}  // namespace nt
