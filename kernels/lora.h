// One LoRA adapter beside a linear layer: y += scale * dropout(x) a' b'.
//
// Its products are too thin to hide the cost of memory, so a task takes a strip of tokens through
// all of them while the strip is in cache.
#pragma once

#include "dropout.h"
#include "tile.h"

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
        wide_rank_(round_up(rank_, kLanes)), rank_words_(words_in<kPairs>(rank_)) {}

  // low (tokens, rank) receives scale * dropout(x) a', for backward.
  void forward(float* low, Y* y, i64 y_stride) const {
    float *a, *b;
    shared_scratch.divide({{a, words_in<kPairs>(inputs_) * wide_rank_}, {b, rank_words_ * wide_outputs_}});
    pack_transposed<kPairs>(adapter_.a, inputs_, rank_, inputs_, a, wide_rank_);
    pack_transposed<kPairs>(adapter_.b, rank_, outputs_, rank_, b, wide_outputs_);
    parallel(ceil_div(tokens_, kStrip), [&](i64 task) {
      i64 first = task * kStrip, rows = std::min(kStrip, tokens_ - first);
      float* buffer = task_scratch.floats(kStrip * std::max(wide_inputs_, wide_rank_));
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
    i64 strips = ceil_div(tokens_, kStrip), tasks = std::min(strips, thread_count());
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
        i64 first = strip * kStrip;
        backward_strip(first, std::min(kStrip, tokens_ - first), a, b, low + first * rank_, d_y + first * y_stride,
                       y_stride, d_x, partial, partial + rank_ * wide_inputs_);
      }
    });
    auto total = [&](i64 at) { return sum_parts(partials + at, tasks, partial_size); };
    for (i64 r = 0; r < rank_; r++) {
      for (i64 i = 0; i < inputs_; i += kLanes) store(d_a + r * inputs_ + i, total(r * wide_inputs_ + i), inputs_ - i);
    }
    for (i64 r = 0; r < rank_; r += kLanes) {
      for (i64 i = 0; i < outputs_; i += kLanes) {
        Vec block[kLanes] = {};
        for (i64 j = 0; j < kLanes && r + j < rank_; j++) block[j] = total(rank_ * wide_inputs_ + (r + j) * wide_outputs_ + i);
        transpose(block);
        for (i64 j = 0; j < kLanes && i + j < outputs_; j++) store(d_b + (i + j) * rank_ + r, block[j], rank_ - r);
      }
    }
  }

 private:
  static constexpr bool kPairs = kHasBf16Dot && std::is_same_v<T, bf16>;
  static constexpr i64 kStrip = 48, kStep = kPerWord<kPairs>;

  // An odd number of cache lines, so that the rows of a strip fall in different sets.
  static i64 pitch(i64 width) { return round_up(width, 16) | 16; }

  // dropout(x) for a strip, unscaled, as a left operand.
  Left dropped_rows(i64 first, i64 rows, float* buffer) const {
    if (!adapter_.mask.threshold) return left_rows<kPairs>(x_ + first * inputs_, inputs_, rows, inputs_, buffer);
    for (i64 row = 0; row < rows; row++) {
      uint32_t key = adapter_.mask.row_key(first + row);
      auto kept = [&](i64 i) {
        return i < inputs_ ? adapter_.mask.apply(load(x_ + (first + row) * inputs_ + i, inputs_ - i), key, i) : Vec{};
      };
      for (i64 i = 0; i < inputs_; i += kStep * kLanes) {
        if constexpr (kPairs) store(buffer + row * wide_inputs_ + i / 2, pairs_along(kept(i), kept(i + kLanes)));
        else store(buffer + row * wide_inputs_ + i, kept(i));
      }
    }
    return {buffer, wide_inputs_, 1};
  }

  void backward_strip(i64 first, i64 rows, const float* a, const float* b, const float* h, const Y* d_y, i64 y_stride,
                      T* d_x, float* d_a, float* d_b) const {
    float *wide, *d_h, *thin, *through;
    task_scratch.divide({{wide, kStrip * std::max(wide_inputs_, wide_outputs_)}, {d_h, kStrip * rank_},
                         {thin, kStrip * wide_rank_}, {through, kTileRows * wide_inputs_}});
    i64 row_words = words_in<kPairs>(rows);
    multiply<kPairs>(left_rows<kPairs>(d_y, y_stride, rows, outputs_, wide), {b, wide_rank_}, Output<float>{d_h, rank_},
                     rows, rank_, words_in<kPairs>(outputs_));
    for (i64 i = 0; i < rows * rank_; i++) d_h[i] *= adapter_.scale;
    pack_columns<kPairs>(d_y, y_stride, rows, outputs_, wide, wide_outputs_);
    multiply<kPairs>(left_columns<kPairs>(h, rank_, rows, rank_, thin), {wide, wide_outputs_},
                     Output<float>{d_b, wide_outputs_, true}, rank_, outputs_, row_words);

    // One draw of the mask serves both x, for d_a, and the gradient that goes back through it.
    const Mask mask = adapter_.mask;
    const i64 inputs = inputs_, pitch = wide_inputs_;
    for (i64 top = 0; top < rows; top += kTileRows) {
      i64 count = std::min<i64>(kTileRows, rows - top);
      if (d_x) {
        multiply<kPairs>(left_rows<kPairs>(d_h + top * rank_, rank_, count, rank_, thin), {a, pitch},
                         Output<float>{through, pitch}, count, inputs, rank_words_);
      }
      for (i64 row = 0; row < count; row += kStep) {
        i64 token = first + top + row;
        const T* x = x_ + token * inputs;
        uint32_t keys[2] = {mask.row_key(token), mask.row_key(token + 1)};
        for (i64 i = 0, n = inputs; n > 0; i += kLanes, n -= kLanes) {
          Vec kept[kStep] = {};
          NT_UNROLL for (int j = 0; j < kStep; j++) {
            if (row + j == count) break;
            Ints keep = mask.keeps(keys[j], i);
            kept[j] = select(keep, load(x + j * inputs + i, n), Vec{});
            if (!d_x) continue;
            T* out = d_x + (token + j) * inputs + i;
            store(out, load(out, n) + select(keep, load(through + (row + j) * pitch + i, n), Vec{}), n);
          }
          store(wide + (top + row) / kStep * pitch + i, words_of<kPairs>(kept));
        }
      }
    }
    multiply<kPairs>(left_columns<kPairs>(d_h, rank_, rows, rank_, thin), {wide, pitch}, Output<float>{d_a, pitch, true},
                     rank_, inputs, row_words);
  }

  Adapter adapter_;
  const T* x_;
  i64 tokens_, inputs_, outputs_, rank_, wide_inputs_, wide_outputs_, wide_rank_, rank_words_;
};

}  // namespace nt
