// The gradient's norm, and AdamW with clipping folded in: one pass over each tensor.
#pragma once

#include "../threads.h"

namespace nt {

constexpr i64 kOptimizerChunk = 16384;

inline double sum_of_squares(const float* x, i64 count) {
  i64 tasks = ceil_div(count, kOptimizerChunk);
  float* partials = shared_scratch.floats(tasks);
  parallel(tasks, [=](i64 task) {
    Vec sum{};
    for (i64 i = task * kOptimizerChunk; i < std::min(count, (task + 1) * kOptimizerChunk); i += kLanes) {
      Vec value = load(x + i, count - i);
      sum += value * value;
    }
    partials[task] = sum_lanes(sum);
  });
  double total = 0;
  for (i64 task = 0; task < tasks; task++) total += partials[task];
  return total;
}

struct AdamWStep {
  double lr, beta1, beta2, eps, weight_decay, grad_scale;
  i64 number;  // from 1
};

inline void adamw(float* weight, const float* grad, float* mean, float* square, i64 count, AdamWStep step) {
  float decay = 1 - step.lr * step.weight_decay;
  float grad_scale = step.grad_scale, eps = step.eps;
  float new_mean = 1 - step.beta1, old_square = step.beta2, new_square = 1 - step.beta2;
  float step_size = step.lr / (1 - std::pow(step.beta1, step.number));
  float bias_correction = 1 / std::sqrt(1 - std::pow(step.beta2, step.number));
  parallel(ceil_div(count, kOptimizerChunk), [=](i64 task) {
    for (i64 i = task * kOptimizerChunk; i < std::min(count, (task + 1) * kOptimizerChunk); i += kLanes) {
      i64 n = count - i;
      Vec g = load(grad + i, n) * grad_scale;
      Vec m = load(mean + i, n);
      m += (g - m) * new_mean;
      Vec v = load(square + i, n) * old_square + g * g * new_square;
      store(mean + i, m, n);
      store(square + i, v, n);
      store(weight + i, load(weight + i, n) * decay - step_size * m / (sqrt(v) * bias_correction + eps), n);
    }
  });
}

}  // namespace nt
