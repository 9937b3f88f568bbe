// One LoRA adapter beside a linear layer: y += scale * dropout(x) a' b'.
//
// Its products are too thin to hide the cost of memory, so a task takes a strip of tokens through
// all of them while the strip is in cache.
#pragma once

#include "dropout.h"
#include "../gemm/tile.h"

namespace nt {

// a is (rank, inputs) and b (outputs, rank). scale includes dropout's 1 / (1 - rate).
struct Adapter {
  const float *a, *b;
  i64 inputs, outputs, rank;
  float scale;
  Mask mask;
};

// T is the type of x and of its gradient; Y that of the layer's output and of its gradient.
template <class T, class Y>
class Lora {
 public:
  Lora(Adapter adapter, const T* x, i64 tokens)
      : adapter_(adapter), x_(x), tokens_(tokens), inputs_(adapter.inputs), outputs_(adapter.outputs),
        rank_(adapter.rank), wide_inputs_(pitch(inputs_)), wide_outputs_(pitch(outputs_)),
        wide_rank_(round_up(rank_, kLanes)), rank_words_(words_in<kPairs>(rank_)),
        strip_(std::clamp<i64>(round_up(ceil_div(tokens, thread_count()), kTileRows), kTileRows, kLongestStrip)) {}

  // low (tokens, rank) receives scale * dropout(x) a', for backward.
  void forward(float* low, Y* y, i64 y_stride) const {
    float *a, *b;
    shared_scratch.divide({{a, words_in<kPairs>(inputs_) * wide_rank_}, {b, rank_words_ * wide_outputs_}});
    pack_transposed<kPairs>(adapter_.a, inputs_, rank_, inputs_, a, wide_rank_);
    pack_transposed<kPairs>(adapter_.b, rank_, outputs_, rank_, b, wide_outputs_);
    parallel(ceil_div(tokens_, strip_), [&](i64 task) {
      i64 first = task * strip_, rows = std::min(strip_, tokens_ - first);
      float* buffer = task_scratch.floats(strip_ * std::max(wide_inputs_, wide_rank_));
      float* h = low + first * rank_;
      multiply<kPairs>(dropped_rows(first, rows, buffer), {a, wide_rank_}, Output<float>{h, rank_}, rows, rank_,
                       words_in<kPairs>(inputs_));
      for (i64 i = 0; i < rows * rank_; i++) h[i] *= adapter_.scale;
      multiply<kPairs>(left_rows<kPairs>(h, rank_, rows, rank_, buffer), {b, wide_outputs_},
                       Output<Y>{y + first * y_stride, y_stride, true}, rows, outputs_, rank_words_);
    });
  }

  // Adds to d_x, if there is one, and writes d_a and d_b.
  void backward(const float* low, const Y* d_y, i64 y_stride, T* d_x, float* d_a, float* d_b) const {
    // Each task sums its own d_a and d_b', over a fixed run of strips.
    i64 strips = ceil_div(tokens_, strip_), tasks = std::min(strips, thread_count());
    i64 partial_size = rank_ * (wide_inputs_ + wide_outputs_);
    float *a, *b, *partials;
    shared_scratch.divide({{a, rank_words_ * wide_inputs_}, {b, words_in<kPairs>(outputs_) * wide_rank_},
                           {partials, tasks * partial_size}});
    pack_columns<kPairs>(adapter_.a, inputs_, rank_, inputs_, a, wide_inputs_);
    pack_columns<kPairs>(adapter_.b, rank_, outputs_, rank_, b, wide_rank_);
    parallel(tasks, [&](i64 task) {
      float* partial = partials + task * partial_size;
      std::fill_n(partial, partial_size, 0.f);
      for (i64 strip = strips * task / tasks; strip < strips * (task + 1) / tasks; strip++) {
        i64 first = strip * strip_;
        backward_strip(first, std::min(strip_, tokens_ - first), a, b, low + first * rank_, d_y + first * y_stride,
                       y_stride, d_x, partial, partial + rank_ * wide_inputs_);
      }
    });
    auto total = [&](i64 at) { return sum_parts(partials + at, tasks, partial_size); };
    parallel_rows(ceil_div(std::max(inputs_, outputs_), kLanes), 2 * tasks * rank_ * kLanes, [&](i64 vector) {
      i64 i = vector * kLanes;
      for (i64 r = 0; i < inputs_ && r < rank_; r++) store(d_a + r * inputs_ + i, total(r * wide_inputs_ + i), inputs_ - i);
      for (i64 r = 0; i < outputs_ && r < rank_; r += kLanes) {
        Vec block[kLanes] = {};
        for (i64 j = 0; j < kLanes && r + j < rank_; j++) block[j] = total(rank_ * wide_inputs_ + (r + j) * wide_outputs_ + i);
        transpose(block);
        for (i64 j = 0; j < kLanes && i + j < outputs_; j++) store(d_b + (i + j) * rank_ + r, block[j], rank_ - r);
      }
    });
  }

 private:
  static constexpr bool kPairs = kMultipliesPairs<T>;
  static constexpr i64 kLongestStrip = 48, kStep = kPerWord<kPairs>;

  // dropout(x) for a strip, unscaled, as a left operand.
  Left dropped_rows(i64 first, i64 rows, float* buffer) const {
    if (!adapter_.mask.threshold) return left_rows<kPairs>(x_ + first * inputs_, inputs_, rows, inputs_, buffer);
    const Mask mask = adapter_.mask;
    for (i64 row = 0; row < rows; row++) {
      uint32_t key = mask.row_key(first + row);
      const T* x = x_ + (first + row) * inputs_;
      float* out = buffer + row * wide_inputs_;
      auto kept = [=](i64 i, i64 n) NT_LAMBDA { return n > 0 ? mask.apply(load(x + i, n), key, i) : Vec{}; };
      each_vector<kStep * kLanes>(inputs_, [=](i64 i, i64 n) NT_LAMBDA {
        if constexpr (kPairs) store(out + i / 2, pairs_along(kept(i, n), kept(i + kLanes, n - kLanes)));
        else store(out + i, kept(i, n));
      });
    }
    return {buffer, wide_inputs_, 1};
  }

  void backward_strip(i64 first, i64 rows, const float* a, const float* b, const float* h, const Y* d_y, i64 y_stride,
                      T* d_x, float* d_a, float* d_b) const {
    float *wide, *d_h, *thin, *through;
    task_scratch.divide({{wide, strip_ * std::max(wide_inputs_, wide_outputs_)}, {d_h, strip_ * rank_},
                         {thin, strip_ * wide_rank_}, {through, kTileRows * wide_inputs_}});
    i64 row_words = words_in<kPairs>(rows);
    multiply<kPairs>(left_rows<kPairs>(d_y, y_stride, rows, outputs_, wide), {b, wide_rank_}, Output<float>{d_h, rank_},
                     rows, rank_, words_in<kPairs>(outputs_));
    for (i64 i = 0; i < rows * rank_; i++) d_h[i] *= adapter_.scale;
    pack_columns<kPairs>(d_y, y_stride, rows, outputs_, wide, wide_outputs_);
    multiply<kPairs>(left_columns<kPairs>(h, rank_, rows, rank_, thin), {wide, wide_outputs_},
                     Output<float>{d_b, wide_outputs_, true}, rank_, outputs_, row_words);

    // One draw of the mask serves both x, for d_a, and the gradient that goes back through it.
    const Mask mask = adapter_.mask;
    const i64 inputs = inputs_, stride = wide_inputs_;
    for (i64 top = 0; top < rows; top += kTileRows) {
      i64 count = std::min<i64>(kTileRows, rows - top);
      if (d_x) {
        multiply<kPairs>(left_rows<kPairs>(d_h + top * rank_, rank_, count, rank_, thin), {a, stride},
                         Output<float>{through, stride}, count, inputs, rank_words_);
      }
      each_vector<kStep>(count, [&](i64 row, i64 height) NT_LAMBDA {
        i64 token = first + top + row;
        const T* x = x_ + token * inputs;
        uint32_t keys[2] = {mask.row_key(token), mask.row_key(token + 1)};
        each_vector(inputs, [&](i64 i, i64 n) NT_LAMBDA {
          Vec kept[kStep] = {};
          NT_UNROLL for (int j = 0; j < kStep; j++) {
            if (j == height) break;
            Ints keep = mask.keeps(keys[j], i);
            kept[j] = select(keep, load(x + j * inputs + i, n), Vec{});
            if (!d_x) continue;
            T* out = d_x + (token + j) * inputs + i;
            store(out, load(out, n) + select(keep, load(through + (row + j) * stride + i, n), Vec{}), n);
          }
          store_words<kPairs>(wide + (top + row) / kStep * stride + i, stride, kept);
        });
      });
    }
    multiply<kPairs>(left_columns<kPairs>(d_h, rank_, rows, rank_, thin), {wide, stride}, Output<float>{d_a, stride, true},
                     rank_, inputs, row_words);
  }

  Adapter adapter_;
  const T* x_;
  i64 tokens_, inputs_, outputs_, rank_, wide_inputs_, wide_outputs_, wide_rank_, rank_words_, strip_;
};

}  // namespace nt
