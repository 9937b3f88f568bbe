// RMSNorm and LayerNorm of the fp32 residual stream, with the add that comes before them.
#pragma once

#include "../threads.h"

namespace nt {

// sum = (stream + branch) + second_branch, of which the first kBranches exist. With none, the stream
// stands for the sum. out = norm(sum) * weight + bias.
// centered makes it a LayerNorm. stats (rows, 2) receives each row's mean and rstd, 1 / deviation.
template <int kBranches, class T>
void norm_forward(const float* stream, const T* branch, const T* second_branch, const float* weight, const float* bias,
                  float* sum, T* out, float* stats, i64 rows, i64 width, float eps, bool centered) {
  parallel_rows(rows, width, [=](i64 row) {
    i64 at = row * width;
    const float* x = (kBranches > 0 ? sum : stream) + at;
    Vec total{}, squares{};
    each_vector(width, [=, &total, &squares](i64 i, i64 n) NT_LAMBDA {
      Vec value = load(stream + at + i, n);
      if (kBranches > 0) value += load(branch + at + i, n);
      if (kBranches > 1) value += load(second_branch + at + i, n);
      if (kBranches > 0) store(sum + at + i, value, n);
      total += value;
      squares += value * value;
    });
    float mean = 0;
    if (centered) {
      mean = sum_lanes(total) / width;
      squares = Vec{};
      each_vector(width, [=, &squares](i64 i, i64 n) NT_LAMBDA {
        Vec value = select(lane_index() < int32_t(n), load(x + i, n) - mean, Vec{});
        squares += value * value;
      });
    }
    float rstd = 1 / std::sqrt(sum_lanes(squares) / width + eps);
    stats[2 * row] = mean;
    stats[2 * row + 1] = rstd;
    each_vector(width, [=](i64 i, i64 n) NT_LAMBDA {
      Vec value = (load(x + i, n) - mean) * rstd * load(weight + i, n);
      store(out + at + i, bias ? value + load(bias + i, n) : value, n);
    });
  });
}

// d_stream = d_sum + the gradient through the norm; d_branch is the same in the branch's type.
// d_affine (2, width) receives the gradients of weight and bias. d_sum, d_branch and d_affine
// may be null.
template <class T>
void norm_backward(const float* sum, const float* weight, const float* stats, const float* d_sum, const T* d_out,
                   float* d_stream, T* d_branch, float* d_affine, i64 rows, i64 width, bool centered) {
  constexpr i64 kMinTaskRows = 32;  // each task has its own partial d_affine
  i64 step = d_affine ? std::max(kMinTaskRows, rows_per_task(width)) : rows_per_task(width, 2048);
  i64 tasks = ceil_div(rows, step);
  i64 padded = round_up(width, kLanes);
  float* partials = shared_scratch.floats(d_affine ? tasks * 2 * padded : 0);
  parallel(tasks, [=](i64 task) {
    float* partial = d_affine ? partials + task * 2 * padded : nullptr;
    if (partial) std::fill_n(partial, 2 * padded, 0.f);
    for (i64 row = task * step; row < std::min(rows, (task + 1) * step); row++) {
      i64 at = row * width;
      float mean = stats[2 * row], rstd = stats[2 * row + 1];
      Vec total{}, dot{};
      each_vector(width, [=, &total, &dot](i64 i, i64 n) NT_LAMBDA {
        Vec normed = (load(sum + at + i, n) - mean) * rstd;
        Vec d_y = load(d_out + at + i, n);
        Vec d_normed = d_y * load(weight + i, n);
        total += d_normed;
        dot += d_normed * normed;
        if (partial) {
          store(partial + i, load(partial + i) + d_y * normed);
          store(partial + padded + i, load(partial + padded + i) + d_y);
        }
      });
      float shift = centered ? sum_lanes(total) / width : 0;
      float slope = sum_lanes(dot) / width;
      each_vector(width, [=](i64 i, i64 n) NT_LAMBDA {
        Vec normed = (load(sum + at + i, n) - mean) * rstd;
        Vec d_x = (load(d_out + at + i, n) * load(weight + i, n) - shift - normed * slope) * rstd;
        if (d_sum) d_x += load(d_sum + at + i, n);
        store(d_stream + at + i, d_x, n);
        if (d_branch) store(d_branch + at + i, d_x, n);
      });
    }
  });
  for (i64 part = 0; d_affine && part < 2; part++) {
    for (i64 i = 0; i < width; i += kLanes) {
      store(d_affine + part * width + i, sum_parts(partials + part * padded + i, tasks, 2 * padded), width - i);
    }
  }
}

}  // namespace nt
