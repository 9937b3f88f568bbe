// RMSNorm of each group of columns apart: the heads of queries and keys, or a branch's whole output.
#pragma once

#include "activation.h"

namespace nt {

// The first `normed` columns of x are normalised in groups of `size`, and multiplied by weight (normed) and,
// where there is a gate, by silu(gate). The other columns are copied.
template <class X, class Y>
struct GroupNorm {
  const X* x;
  const float* weight;
  const X* gate;  // shaped as x, or null
  i64 rows, width, normed, size;
  float eps;

  void forward(Y* y) const {
    parallel_rows(rows, width, [&](i64 row) {
      for (i64 column = 0, at = row * width; column < normed; column += size, at += size) {
        float rstd = inverse_rms(x + at);
        each_vector(size, [&](i64 i, i64 n) NT_LAMBDA {
          Vec value = load(x + at + i, n) * rstd * load(weight + column + i, n);
          store(y + at + i, gate ? value * evaluate<kSwiglu>(load(gate + at + i, n)).value : value, n);
        });
      }
      copy_rest(x, y, row);
    });
  }

  // d_weight may be null.
  void backward(const Y* d_y, X* d_x, float* d_weight, X* d_gate) const {
    constexpr i64 kMinTaskRows = 32;  // each task has its own partial d_weight
    i64 step = std::max(kMinTaskRows, rows_per_task(width)), tasks = ceil_div(rows, step);
    i64 padded = round_up(normed, kLineFloats);
    float* partials = shared_scratch.floats(d_weight ? tasks * padded : 0);
    parallel(tasks, [&](i64 task) {
      float* partial = d_weight ? partials + task * padded : nullptr;
      if (partial) std::fill_n(partial, padded, 0.f);
      float* d_normed = task_scratch.floats(round_up(size, kLanes));
      for (i64 row = task * step; row < std::min(rows, (task + 1) * step); row++) {
        for (i64 column = 0, at = row * width; column < normed; column += size, at += size) {
          float rstd = inverse_rms(x + at);
          Vec dot{};
          each_vector(size, [&](i64 i, i64 n) NT_LAMBDA {
            Vec unit = load(x + at + i, n) * rstd, factor = load(weight + column + i, n), d = load(d_y + at + i, n);
            if (gate) {
              ValueAndSlope opening = evaluate<kSwiglu>(load(gate + at + i, n));
              store(d_gate + at + i, d * unit * factor * opening.slope, n);
              d *= opening.value;
            }
            if (partial) store(partial + column + i, load(partial + column + i, n) + d * unit, n);
            store(d_normed + i, d * factor);
            dot += d * factor * unit;
          });
          float slope = sum_lanes(dot) / size;
          each_vector(size, [&](i64 i, i64 n) NT_LAMBDA {
            store(d_x + at + i, (load(d_normed + i) - load(x + at + i, n) * rstd * slope) * rstd, n);
          });
        }
        copy_rest(d_y, d_x, row);
      }
    });
    for (i64 i = 0; d_weight && i < normed; i += kLanes) {
      store(d_weight + i, sum_parts(partials + i, tasks, padded), normed - i);
    }
  }

  NT_INLINE float inverse_rms(const X* group) const {
    Vec squares{};
    each_vector(size, [&](i64 i, i64 n) NT_LAMBDA { squares += load(group + i, n) * load(group + i, n); });
    return 1 / std::sqrt(sum_lanes(squares) / size + eps);
  }

  template <class From, class To>
  NT_INLINE void copy_rest(const From* from, To* to, i64 row) const {
    i64 at = row * width + normed;
    each_vector(width - normed, [&](i64 i, i64 n) NT_LAMBDA { store(to + at + i, load(from + at + i, n), n); });
  }
};

}  // namespace nt
