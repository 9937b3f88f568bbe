// A causal convolution of each channel by itself, along the paths of a forest.
#pragma once

#include "activation.h"

namespace nt {

constexpr i64 kMaxTaps = 16;

// If kGated, a row of x holds B, C and u, each `width` wide, and y = C * conv(B * u). Else y = silu(conv(x)).
template <bool kGated, class T>
struct Convolution {
  const T* x;
  const float* taps;    // (tap_count, width); tap i weighs the token that lies i steps back
  const float* bias;    // or null
  const i64* previous;  // each token's predecessor, or -1
  i64 tokens, width, tap_count;
  i64 stride = kGated ? 3 * width : width;

  // A token and those before it, as far as the taps reach.
  struct History {
    i64 tokens[kMaxTaps], count = 0;
  };

  History history_of(i64 token) const {
    History history;
    for (; token >= 0 && history.count < tap_count; token = previous[token]) history.tokens[history.count++] = token;
    return history;
  }

  NT_INLINE Vec input(i64 token, i64 channel, i64 n) const {
    const T* at = x + token * stride + channel;
    return kGated ? load(at, n) * load(at + 2 * width, n) : load(at, n);
  }

  NT_INLINE Vec weighted_sum(const History& history, i64 channel, i64 n) const {
    Vec sum = bias ? load(bias + channel, n) : Vec{};
    for (i64 tap = 0; tap < history.count; tap++) {
      sum += input(history.tokens[tap], channel, n) * load(taps + tap * width + channel, n);
    }
    return sum;
  }

  void forward(T* y) const {
    parallel_rows(tokens, width, [&](i64 token) {
      History history = history_of(token);
      each_vector(width, [&](i64 channel, i64 n) NT_LAMBDA {
        Vec sum = weighted_sum(history, channel, n);
        Vec value = kGated ? sum * load(x + token * stride + width + channel, n) : evaluate<kSwiglu>(sum).value;
        store(y + token * width + channel, value, n);
      });
    });
  }

  // A task takes some channels of all tokens, the last first: by a token's turn, all that follow it have added
  // their part of its gradient. d_taps and d_bias may be null.
  void backward(const T* d_y, T* d_x, float* d_taps, float* d_bias) const {
    constexpr i64 kLeastChannels = 64, kMostChannels = 256, kAhead = 4, kRun = 16;
    i64 span = std::clamp(round_down(width / (2 * thread_count()), kLeastChannels), kLeastChannels, kMostChannels);
    parallel(ceil_div(width, span), [&](i64 task) {
      i64 first = task * span, channels = std::min(span, width - first);
      // d_inputs is (tokens, span). The others have the taps' rows, then the bias's: for a run of tokens, and for all.
      i64 weights = (tap_count + 1) * span;
      float *d_inputs, *d_weights, *totals;
      task_scratch.divide({{d_inputs, tokens * span}, {d_weights, weights}, {totals, weights}});
      std::fill_n(d_inputs, tokens * span + 2 * weights, 0.f);
      auto add = [](float* to, Vec value) NT_LAMBDA { store(to, load(to) + value); };
      for (i64 token = tokens - 1; token >= 0; token--) {
        History history = history_of(token);
        prefetch(d_y, (token - kAhead) * width + first, channels);
        for (i64 part = 0; part < stride; part += width) {
          prefetch(x, (token - tap_count - kAhead) * stride + part + first, channels);
        }
        each_vector(channels, [&](i64 i, i64 n) NT_LAMBDA {
          i64 channel = first + i, at = token * stride + channel;
          Vec sum = weighted_sum(history, channel, n), d_out = load(d_y + token * width + channel, n);
          Vec d_sum = d_out * (kGated ? load(x + at + width, n) : evaluate<kSwiglu>(sum).slope);
          for (i64 tap = 0; tap < history.count; tap++) {
            add(d_inputs + history.tokens[tap] * span + i, d_sum * load(taps + tap * width + channel, n));
            if (d_taps) add(d_weights + tap * span + i, d_sum * input(history.tokens[tap], channel, n));
          }
          if (d_bias) add(d_weights + tap_count * span + i, d_sum);
          Vec d_input = load(d_inputs + token * span + i);
          if (!kGated) return store(d_x + at, d_input, n);
          store(d_x + at, d_input * load(x + at + 2 * width, n), n);
          store(d_x + at + width, d_out * sum, n);
          store(d_x + at + 2 * width, d_input * load(x + at, n), n);
        });
        if (token % kRun || !(d_taps || d_bias)) continue;
        for (i64 i = 0; i < weights; i += kLanes) add(totals + i, load(d_weights + i));
        std::fill_n(d_weights, weights, 0.f);
      }
      for (i64 tap = 0; d_taps && tap < tap_count; tap++) {
        std::copy_n(totals + tap * span, channels, d_taps + tap * width + first);
      }
      if (d_bias) std::copy_n(totals + tap_count * span, channels, d_bias + first);
    });
  }
};

}  // namespace nt
