// One LoRA adapter beside a linear layer: y += scale * dropout(x) a' b'.
//
// Its products are too thin to hide the cost of memory, so a task takes a strip of tokens through
// all of them while the strip is in cache.
#pragma once

#include "../gemm/few_rows.h"
#include "dropout.h"

namespace nt {

// a is (rank, inputs) and b (outputs, rank). scale includes dropout's 1 / (1 - rate).
struct Adapter {
  const float *a, *b;
  i64 inputs, outputs, rank;
  float scale;
  DropoutMask mask;
};

// The forward pass of so few tokens that packing the factors would cost more than the products.
template <class T, class Y>
void lora_of_few(Adapter adapter, const T* x, i64 tokens, float* hidden, Y* y, i64 y_stride) {
  auto [a, b, inputs, outputs, rank, scale, mask] = adapter;
  DotMatmul(a, inputs, tokens, rank, inputs).run(x, inputs, Output<float>{hidden, rank});
  for (i64 i = 0; i < tokens * rank; i++) hidden[i] *= scale;
  DotMatmul(b, rank, tokens, outputs, rank).run(hidden, rank, Output<Y>{y, y_stride, true});
}

// T is the type of x and of its gradient; Y that of the layer's output and of its gradient.
template <class Kernel, class T, class Y>
class Lora {
 public:
  Lora(Adapter adapter, const T* x, i64 tokens)
      : adapter_(adapter), x_(x), tokens_(tokens), threads_(thread_count()),
        inputs_(adapter.inputs), outputs_(adapter.outputs), rank_(adapter.rank) {
    input_pitch_ = pitch(inputs_);
    output_pitch_ = pitch(outputs_);
    rank_pitch_ = round_up(rank_, kLanes);
    rank_words_ = padded_words<Kernel>(rank_);
    i64 tokens_per_thread = round_up(ceil_div(tokens, threads_), kTileRows);
    strip_ = std::clamp(tokens_per_thread, kTileRows, kMaxStrip);
  }

  // hidden (tokens, rank) receives scale * dropout(x) a', for backward.
  void forward(float* hidden, Y* y, i64 y_stride) const {
    i64 input_words = words_in<Kernel>(inputs_);
    float *a, *b;
    shared_scratch.divide({{a, input_words * rank_pitch_}, {b, rank_words_ * output_pitch_}});
    each_part([&](i64 i, i64 n) {
      pack_transposed<Kernel>(adapter_.a + i, inputs_, rank_, n, a + i / kPerWord * rank_pitch_, rank_pitch_);
    }, [&](i64 i, i64 n) { pack_transposed<Kernel>(adapter_.b + i * rank_, rank_, n, rank_, b + i, output_pitch_); });
    pad_words<Kernel>(b, output_pitch_, rank_);
    parallel(ceil_div(tokens_, strip_), [&](i64 task) {
      i64 first = task * strip_;
      i64 rows = std::min(strip_, tokens_ - first);
      float* buffer = task_scratch.floats(strip_ * std::max(input_pitch_, rank_pitch_));
      float* h = hidden + first * rank_;
      [[maybe_unused]] typename Kernel::InUse in_use;

      LeftOperand dropped = dropped_rows(first, rows, buffer, fetching(y, y_stride, outputs_, first, rows));
      multiply<Kernel>(dropped, {a, rank_pitch_}, Output<float>{h, rank_}, rows, rank_, input_words);
      for (i64 i = 0; i < rows * rank_; i++) h[i] *= adapter_.scale;

      LeftOperand h_rows = left_operand<Kernel>(h, rank_, rows, rank_, buffer);
      Output<Y> out{y + first * y_stride, y_stride, true};
      multiply<Kernel>(h_rows, {b, output_pitch_}, out, rows, outputs_, rank_words_);
    });
  }

  // Adds to d_x, if there is one, and writes d_a and d_b.
  void backward(const float* hidden, const Y* d_y, i64 y_stride, T* d_x, float* d_a, float* d_b) const {
    // Each task sums its own d_a and d_b', over a fixed run of strips.
    i64 tasks = std::min(ceil_div(tokens_, strip_), threads_);
    float *a, *b, *partials;
    shared_scratch.divide({{a, rank_words_ * input_pitch_},
                           {b, words_in<Kernel>(outputs_) * rank_pitch_},
                           {partials, tasks * partial_size()}});
    each_part([&](i64 i, i64 n) { pack_columns<Kernel>(adapter_.a + i, inputs_, rank_, n, a + i, input_pitch_); },
              [&](i64 i, i64 n) {
      pack_columns<Kernel>(adapter_.b + i * rank_, rank_, n, rank_, b + i / kPerWord * rank_pitch_, rank_pitch_);
    });
    pad_words<Kernel>(a, input_pitch_, rank_);
    parallel(tasks, [&](i64 task) {
      float* partial = partials + task * partial_size();
      std::fill_n(partial, partial_size(), 0.f);
      [[maybe_unused]] typename Kernel::InUse in_use;
      Range tokens = share(tokens_, strip_, task, tasks);
      for (i64 first = tokens.first; first < tokens.end(); first += strip_) {
        i64 rows = std::min(strip_, tokens.end() - first);
        backward_strip(first, rows, a, b, hidden + first * rank_, d_y + first * y_stride, y_stride, d_x, partial);
      }
    });
    reduce_partials(partials, tasks, d_a, d_b);
  }

 private:
  static constexpr i64 kPerWord = Kernel::kPerWord, kTileRows = Kernel::kTileRows;
  static constexpr i64 kMaxStrip = (Kernel::kIsUnit ? 2 : 8) * kTileRows;
  static_assert(kTileRows % kPerWord == 0, "a tile of tokens is packed as whole words");

  // Calls each function with (first, count), for parts of the inputs and of the outputs.
  template <class OfInputs, class OfOutputs>
  void each_part(OfInputs of_inputs, OfOutputs of_outputs) const {
    constexpr i64 kPart = 128;
    i64 first_parts = ceil_div(inputs_, kPart);
    parallel_rows(first_parts + ceil_div(outputs_, kPart), kPart * rank_, [&](i64 part) {
      i64 first = (part < first_parts ? part : part - first_parts) * kPart;
      if (part < first_parts) of_inputs(first, std::min(kPart, inputs_ - first));
      else of_outputs(first, std::min(kPart, outputs_ - first));
    });
  }

  // A task's d_a (rank, input_pitch), then its d_b' (rank, output_pitch).
  i64 partial_size() const { return rank_ * (input_pitch_ + output_pitch_); }

  // Of the strip from `first` on, a part for each vector of words in `turn_rows` rows of x. Drawing masks is the one
  // part that does not wait for memory, so what comes next is fetched meanwhile.
  template <class V>
  Prefetcher fetching(const V* matrix, i64 stride, i64 width, i64 first, i64 turn_rows) const {
    i64 rows = std::clamp<i64>(tokens_ - first, 0, strip_), size = sizeof(V);
    i64 turns = ceil_div(turn_rows * inputs_, kPerWord * kLanes);
    return {rows ? matrix + first * stride : matrix, width * size, stride * size, rows, turns};
  }

  // dropout(x) for a strip, unscaled.
  LeftOperand dropped_rows(i64 first, i64 rows, float* buffer, Prefetcher ahead) const {
    if (!adapter_.mask.threshold) return left_operand<Kernel>(x_ + first * inputs_, inputs_, rows, inputs_, buffer);
    const DropoutMask mask = adapter_.mask;
    for (i64 row = 0; row < rows; row++) {
      uint32_t key = mask.row_key(first + row);
      const T* x = x_ + (first + row) * inputs_;
      float* out = buffer + row * input_pitch_;
      each_vector<kPerWord * kLanes>(inputs_, [=, &ahead](i64 i, i64 n) NT_LAMBDA {
        ahead.take_turn();
        prefetch(x, 2 * inputs_ + i, 1);
        Vec kept[kPerWord];
        NT_UNROLL for (int part = 0; part < kPerWord; part++) {
          i64 column = i + part * kLanes, count = n - part * kLanes;
          kept[part] = count > 0 ? mask.apply(load(x + column, count), key, column) : Vec{};
        }
        store(out + i / kPerWord, Kernel::pack_along(kept));
      });
    }
    return {buffer, input_pitch_, 1};
  }

  void backward_strip(i64 first, i64 rows, const float* a, const float* b, const float* h, const Y* d_y, i64 y_stride,
                      T* d_x, float* partial) const {
    float *wide, *d_h, *thin, *d_dropped;  // wide and thin hold each packed operand in turn
    task_scratch.divide({{wide, strip_ * std::max(input_pitch_, output_pitch_)},
                         {d_h, strip_ * rank_},
                         {thin, pitch(strip_) * pitch(rank_)},
                         {d_dropped, kTileRows * input_pitch_}});
    Output<float> d_a{partial, input_pitch_, true};
    Output<float> d_b{partial + rank_ * input_pitch_, output_pitch_, true};
    i64 row_words = words_in<Kernel>(rows);

    // d_b' += h' d_y
    pack_columns<Kernel>(d_y, y_stride, rows, outputs_, wide, output_pitch_);
    LeftOperand h_columns = transposed_left_operand<Kernel>(h, rank_, rows, rank_, thin);
    multiply<Kernel>(h_columns, {wide, output_pitch_}, d_b, rank_, outputs_, row_words);

    // d_h = scale * d_y b
    LeftOperand d_y_rows = left_operand<Kernel>(d_y, y_stride, rows, outputs_, wide);
    multiply<Kernel>(d_y_rows, {b, rank_pitch_}, Output<float>{d_h, rank_}, rows, rank_, words_in<Kernel>(outputs_));
    for (i64 i = 0; i < rows * rank_; i++) d_h[i] *= adapter_.scale;

    // d_x += dropout(d_h a), and wide = dropout(x)
    Prefetcher ahead = fetching(d_y - first * y_stride, y_stride, outputs_, first + rows, rows);
    for (i64 row = 0; row < rows; row += kTileRows) {
      i64 count = std::min(kTileRows, rows - row);
      bool is_direct = !adapter_.mask.threshold && std::is_same_v<T, float>;
      if (d_x) {
        LeftOperand d_h_rows = left_operand<Kernel>(d_h + row * rank_, rank_, count, rank_, thin);
        Output<float> out{d_dropped, input_pitch_};
        if (is_direct) out = {reinterpret_cast<float*>(d_x + (first + row) * inputs_), inputs_, true};
        multiply<Kernel>(d_h_rows, {a, input_pitch_}, out, count, inputs_, rank_words_);
      }
      apply_mask(first + row, count, d_dropped, is_direct ? nullptr : d_x, wide + row / kPerWord * input_pitch_, ahead);
    }

    // d_a += d_h' dropout(x)
    LeftOperand d_h_columns = transposed_left_operand<Kernel>(d_h, rank_, rows, rank_, thin);
    multiply<Kernel>(d_h_columns, {wide, input_pitch_}, d_a, rank_, inputs_, row_words);
  }

  // One draw of the mask serves both x, which becomes the right operand `dropped`, and the gradient
  // that goes back through it into d_x.
  NT_INLINE void apply_mask(i64 first, i64 rows, const float* d_dropped, T* d_x, float* dropped,
                            Prefetcher& ahead) const {
    const DropoutMask mask = adapter_.mask;
    const i64 inputs = inputs_, stride = input_pitch_;
    each_vector<kPerWord>(rows, [&](i64 row, i64 height) NT_LAMBDA {
      i64 token = first + row;
      const T* x = x_ + token * inputs;
      uint32_t keys[kPerWord];
      NT_UNROLL for (int j = 0; j < kPerWord; j++) keys[j] = j < height ? mask.row_key(token + j) : 0;
      each_vector(inputs, [&](i64 i, i64 n) NT_LAMBDA {
        ahead.take_turn();
        i64 later = (token + 2 * kPerWord) * inputs + kPerWord * i;  // the rows after the next, in the order of memory
        prefetch(x_, later, 1);
        if (d_x) prefetch(d_x, later, 1);
        Vec kept[kPerWord] = {};
        NT_UNROLL for (int j = 0; j < kPerWord; j++) {
          if (j == height) break;
          Ints keep = mask.threshold ? mask.keeps(keys[j], i) : ~Ints{};
          kept[j] = select(keep, load(x + j * inputs + i, n), Vec{});
          if (!d_x) continue;
          T* out = d_x + (token + j) * inputs + i;
          store(out, load(out, n) + select(keep, load(d_dropped + (row + j) * stride + i, n), Vec{}), n);
        }
        store(dropped + row / kPerWord * stride + i, Kernel::pack_across(kept));
      });
    });
  }

  void reduce_partials(const float* partials, i64 tasks, float* d_a, float* d_b) const {
    const float* d_b_partials = partials + rank_ * input_pitch_;
    i64 size = partial_size();
    i64 vectors = ceil_div(std::max(inputs_, outputs_), kLanes);
    parallel_rows(vectors, 2 * tasks * rank_ * kLanes, [&](i64 vector) {
      i64 i = vector * kLanes;
      for (i64 r = 0; i < inputs_ && r < rank_; r++) {
        store(d_a + r * inputs_ + i, sum_parts(partials + r * input_pitch_ + i, tasks, size), inputs_ - i);
      }
      for (i64 r = 0; i < outputs_ && r < rank_; r += kLanes) {
        Vec block[kLanes] = {};
        for (i64 j = 0; j < kLanes && r + j < rank_; j++) {
          block[j] = sum_parts(d_b_partials + (r + j) * output_pitch_ + i, tasks, size);
        }
        transpose(block);
        for (i64 j = 0; j < kLanes && i + j < outputs_; j++) store(d_b + (i + j) * rank_ + r, block[j], rank_ - r);
      }
    });
  }

  Adapter adapter_;
  const T* x_;
  i64 tokens_, threads_, inputs_, outputs_, rank_;
  i64 input_pitch_, output_pitch_, rank_pitch_;  // row strides of packed operands
  i64 rank_words_;
  i64 strip_;  // tokens in a strip
};

}  // namespace nt
