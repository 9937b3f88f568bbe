// The delta rule's backward pass. The forward pass keeps nothing, so a task first finds the state before each chunk
// again, and then goes through the chunks from the last.
#pragma once

#include "delta_rule.h"

namespace nt::delta {

template <class T>
struct Gradients {
  T* qkv;
  float *log_decays, *rates;
};

// A task: the value heads of one tree that share a key head.
template <class T>
class Backward {
 public:
  Backward(const Shape& shape, const Tree& tree, Inputs<T> inputs, const T* d_out, Gradients<T> gradients)
      : shape_(shape), tree_(tree), inputs_(inputs), d_out_(d_out), gradients_(gradients), chunk_(shape, allocate()) {}

  void run(i64 key_head) {
    for (i64 head = key_head * shape_.group; head < (key_head + 1) * shape_.group; head++) {
      replay(head);
      std::fill_n(levels_, tree_.levels * shape_.state_floats, 0.f);  // from here on, the states' gradients
      for (i64 number = tree_.spans.size() - 1; number >= 0; number--) {
        Span span = tree_.spans[number];
        chunk_.load_inputs(inputs_, span, head, true);
        solve_for_errors(number, head);
        find_unit_gradients(number, head);
        store_unit_gradients(span, head);
        step_back(span);
      }
    }
  }

 private:
  // Returns the chunk's part.
  float* allocate() {
    i64 spans = tree_.spans.size(), tokens = tree_.spans.back().first + tree_.spans.back().count - tree_.spans[0].first;
    float* chunk_memory;
    d_reads_.stride = errors_.stride = shape_.value_pitch;
    d_units_.stride = d_writers_.stride = state_transposed_.stride = shape_.key_pitch;
    d_weights_.stride = corrections_transposed_.stride = kChunk;
    task_scratch.divide({{chunk_memory, Chunk::floats(shape_)},
                         {levels_, tree_.levels * shape_.state_floats},
                         {starts_, spans * shape_.state_floats},
                         {errors_.data, tokens * errors_.stride},
                         {d_reads_.data, 2 * kChunk * d_reads_.stride},
                         {d_units_.data, 2 * kChunk * d_units_.stride},
                         {d_writers_.data, kChunk * d_writers_.stride},
                         {d_weights_.data, 2 * kChunk * kChunk},
                         {state_transposed_.data, shape_.value_size * state_transposed_.stride},
                         {corrections_transposed_.data, shape_.value_size * kChunk}});
    return chunk_memory;
  }

  Rows level(i64 number) const { return {levels_ + number * shape_.state_floats, shape_.value_pitch}; }
  Rows start(i64 number) const { return {starts_ + number * shape_.state_floats, shape_.value_pitch}; }
  Rows errors_of(Span span) const { return {errors_[span.first - tree_.spans[0].first], errors_.stride}; }

  // Keeps each chunk's errors, and the state before it.
  void replay(i64 head) {
    i64 spans = tree_.spans.size();
    std::fill_n(starts_, shape_.state_floats, 0.f);
    for (i64 number = 0; number < spans; number++) {
      Span span = tree_.spans[number];
      if (number && span.starts_segment) std::copy_n(level(span.level - 1)[0], shape_.state_floats, start(number)[0]);
      chunk_.load_inputs(inputs_, span, head, false);
      product(chunk_.readers.left(), start(number), errors_of(span), span.count, shape_.value_width, shape_.key_size);
      chunk_.correct(inputs_.qkv + shape_.value(span.first, head), errors_of(span));
      if (number + 1 == spans) return;
      chunk_.advance(start(number), tree_.spans[number + 1].starts_segment ? level(span.level) : start(number + 1));
    }
  }

  // Fills d_reads_ with the gradients of what the keys and the queries read: minus that of the errors, and d_out.
  // It also gives those of the values and the rates.
  void solve_for_errors(i64 number, i64 head) {
    Span span = tree_.spans[number];
    i64 count = span.count, size = shape_.value_size, width = shape_.value_width;
    Rows errors = errors_of(span), d_outputs{d_reads_[count], d_reads_.stride};
    const T* d_out = d_out_ + shape_.output(span.first, head);
    pack_rows<Fp32Kernel>(d_out, shape_.value_heads * size, count, size, d_outputs.data, d_outputs.stride);
    product(chunk_.writers.left(), level(span.level), d_reads_, count, width, shape_.key_size);
    product(chunk_.weights.transposed().at(0, count), d_outputs, d_reads_, count, width, count, true);
    for (i64 t = count - 1; t >= 0; t--) {
      Rows later{d_reads_[t + 1], d_reads_.stride};
      subtract_rows(d_reads_[t], chunk_.weights[t + 1] + t, kChunk, later, count - 1 - t, width);
      gradients_.rates[(span.first + t) * shape_.value_heads + head] = dot(d_reads_[t], errors[t], width);
      scale_row(d_reads_[t], chunk_.rates[t], d_reads_[t], width);
      scale_row(errors[t], chunk_.rates[t], chunk_.corrections[t], width);
    }
    for (i64 t = 0; t < count; t++) {
      T* d_value = gradients_.qkv + shape_.value(span.first + t, head);
      each_vector(size, [&](i64 i, i64 n) NT_LAMBDA { store(d_value + i, load(d_reads_[t] + i), n); });
      scale_row(d_reads_[t], -1, d_reads_[t], width);
    }
  }

  // Fills d_units_ for keys and queries as readers, and d_writers_ for the keys as they are read. Between the two lie
  // the decays: a token's lies on the way of all that it or a later token reads of what came before it.
  void find_unit_gradients(i64 number, i64 head) {
    Span span = tree_.spans[number];
    i64 count = span.count, size = shape_.value_size, width = shape_.key_width;
    Rows before = start(number), d_after = level(span.level);
    transpose(before, shape_.key_size, size, state_transposed_);
    product(d_reads_.left(), state_transposed_, d_units_, 2 * count, width, size);
    transpose(d_after, shape_.key_size, size, state_transposed_);
    product(chunk_.corrections.left(), state_transposed_, d_writers_, count, width, size);
    transpose(chunk_.corrections, count, size, corrections_transposed_);
    product(d_reads_.left(), corrections_transposed_, d_weights_, 2 * count, chunk_.lanes, size);

    float from_start = 0, to_end[kChunk];  // what is read of the first state, and what each token leaves in the last
    for (i64 i = 0; i < shape_.key_size; i++) from_start += dot(before[i], d_after[i], shape_.value_width);
    from_start *= chunk_.kept[count - 1];
    for (i64 s = 0; s < count; s++) to_end[s] = dot(d_writers_[s], chunk_.writers[s], width);
    for (i64 t = count - 1; t >= 0; t--) {
      for (i64 row : {t, count + t}) {
        from_start += dot(d_units_[row], chunk_.readers[row], width);
        for (i64 s = 0; s < t; s++) to_end[s] += d_weights_[row][s] * chunk_.weights[row][s];
      }
      float d_log_decay = std::accumulate(to_end, to_end + t, from_start);
      gradients_.log_decays[(span.first + t) * shape_.value_heads + head] = d_log_decay;
    }

    for (i64 row = 0; row < 2 * count; row++) {
      scale_row(d_units_[row], chunk_.kept[row % count], d_units_[row], width);
      chunk_.apply_decays(d_weights_, row);
    }
    for (i64 t = 0; t < count; t++) scale_row(d_writers_[t], chunk_.decays[count - 1][t], d_writers_[t], width);
    product(d_weights_.left(), chunk_.units, d_units_, 2 * count, width, count, true);
    product(d_weights_.transposed(), chunk_.units, d_writers_, count, width, 2 * count, true);
  }

  // Through the normalisation. A group's later heads add to what its first has stored.
  void store_unit_gradients(Span span, i64 head) const {
    for (i64 row = 0; row < 2 * span.count; row++) {
      bool is_key = row < span.count, adds = head % shape_.group;
      i64 token = span.first + row % span.count;
      float *d_unit = d_units_[row], *unit = chunk_.units[row], scale = is_key ? 1 : chunk_.query_scale();
      for (i64 i = 0; is_key && i < shape_.key_width; i += kLanes) {
        store(d_unit + i, load(d_unit + i) + load(d_writers_[row] + i));
      }
      float along = dot(d_unit, unit, shape_.key_width) / (scale * scale), factor = scale * chunk_.inverse_norms[row];
      T* to = gradients_.qkv + (is_key ? shape_.key(token, head) : shape_.query(token, head));
      each_vector(shape_.key_size, [&](i64 i, i64 n) NT_LAMBDA {
        Vec d_x = (load(d_unit + i) - load(unit + i) * along) * factor;
        store(to + i, adds ? d_x + load(to + i, n) : d_x, n);
      });
    }
  }

  // To the gradient of the state before the chunk, which at a segment's start joins its parent's.
  void step_back(Span span) const {
    if (span.starts_segment && !span.level) return;
    Rows d_state = level(span.level);
    i64 width = shape_.value_width;
    for (i64 i = 0; i < shape_.key_size; i++) scale_row(d_state[i], chunk_.kept[span.count - 1], d_state[i], width);
    product(chunk_.readers.transposed(), d_reads_, d_state, shape_.key_size, width, 2 * span.count, true);
    if (!span.starts_segment) return;
    float *d_own = d_state[0], *d_parent = level(span.level - 1)[0];
    for (i64 i = 0; i < shape_.state_floats; i += kLanes) store(d_parent + i, load(d_parent + i) + load(d_own + i));
    std::fill_n(d_own, shape_.state_floats, 0.f);
  }

  const Shape& shape_;
  const Tree& tree_;
  Inputs<T> inputs_;
  const T* d_out_;
  Gradients<T> gradients_;
  float *levels_, *starts_;
  Rows errors_, d_reads_, d_units_, d_writers_, d_weights_, state_transposed_, corrections_transposed_;
  Chunk chunk_;
};

template <class T>
void backward(const Shape& shape, Inputs<T> inputs, const T* d_out, Gradients<T> gradients) {
  std::vector<Tree> trees = trees_of(shape);
  parallel(trees.size() * shape.key_heads, [&](i64 task) {
    const Tree& tree = trees[task / shape.key_heads];
    if (!tree.spans.empty()) Backward<T>(shape, tree, inputs, d_out, gradients).run(task % shape.key_heads);
  });
}

}  // namespace nt::delta
