// The gated delta rule over a forest, a chunk of tokens at a time, in fp32.
//
// A value head keeps a state S (key_size, value_size). A token with the unit vectors q and k decays it, finds the
// error e = v - S'k, adds k u' with the correction u = rate * e, and reads S'q / sqrt(key_size).
//
// Within a chunk that starts from S, let kept[t] be the decay up to token t, and decay[t][s] that from s to t. Then
//
//   e[t]   = v[t] - kept[t] S'k[t] - sum over s < t  of decay[t][s] (k[t].k[s]) u[s]
//   out[t] =        kept[t] S'q[t] + sum over s <= t of decay[t][s] (q[t].k[s]) u[s]
//
// so the state is read and written once a chunk, by matrix products. A chunk lies within a segment.
#pragma once

#include <numeric>
#include <utility>
#include <vector>

#include "../gemm/tile.h"
#include "../threads.h"

namespace nt::delta {

constexpr i64 kChunk = 32;

// A row of qkv holds the query heads, as many key heads, and then the value heads.
struct Shape {
  const int32_t* boundaries;  // (segments + 1)
  const i64* parents;         // in depth-first order, and -1 for a root; null if all are roots
  i64 segments, key_heads, value_heads, key_size, value_size;

  i64 group = value_heads / key_heads;
  i64 stride = 2 * key_heads * key_size + value_heads * value_size;
  i64 key_width = round_up(key_size, kLanes), value_width = round_up(value_size, kLanes);
  i64 key_pitch = pitch(key_size), value_pitch = pitch(value_size);
  i64 state_floats = key_size * value_pitch;

  i64 query(i64 token, i64 head) const { return token * stride + head / group * key_size; }
  i64 key(i64 token, i64 head) const { return query(token, head) + key_heads * key_size; }
  i64 value(i64 token, i64 head) const { return token * stride + 2 * key_heads * key_size + head * value_size; }
  i64 output(i64 token, i64 head) const { return (token * value_heads + head) * value_size; }
};

template <class T>
struct Inputs {
  const T* qkv;
  const float *log_decays, *rates;  // (tokens, value_heads)
};

// Some tokens of a segment. Each level of a tree has a state, which a segment takes over from the level above.
struct Span {
  i64 first, count, level;
  bool starts_segment;
};

struct Tree {
  i64 root, levels;
  std::vector<Span> spans;
};

inline std::vector<Tree> trees_of(const Shape& shape) {
  std::vector<Tree> trees;
  std::vector<i64> levels(shape.segments);
  for (i64 segment = 0; segment < shape.segments; segment++) {
    i64 parent = shape.parents ? shape.parents[segment] : -1;
    i64 level = levels[segment] = parent < 0 ? 0 : levels[parent] + 1;
    if (!level) trees.push_back({segment, 1, {}});
    trees.back().levels = std::max(trees.back().levels, level + 1);
    i64 start = shape.boundaries[segment], end = shape.boundaries[segment + 1];
    for (i64 first = start; first < end; first += kChunk) {
      trees.back().spans.push_back({first, std::min(kChunk, end - first), level, first == start});
    }
  }
  return trees;
}

// Rows of floats in a task's scratch memory.
struct Rows {
  float* data;
  i64 stride;

  float* operator[](i64 row) const { return data + row * stride; }
  LeftOperand left() const { return {data, stride, 1}; }
  LeftOperand transposed() const { return {data, 1, stride}; }
};

// c (rows, columns) = a (rows, depth) x b (depth, columns), or that much more.
inline void product(LeftOperand a, Rows b, Rows c, i64 rows, i64 columns, i64 depth, bool accumulate = false) {
  multiply<Fp32Kernel>(a, {b.data, b.stride}, Output<float>{c.data, c.stride, accumulate}, rows, columns, depth);
}

inline void transpose(Rows from, i64 rows, i64 columns, Rows to) {
  pack_transposed<Fp32Kernel>(from.data, from.stride, rows, columns, to.data, to.stride);
}

// Widths are whole vectors, here and below.
NT_INLINE void scale_row(const float* from, float factor, float* to, i64 width) {
  for (i64 i = 0; i < width; i += kLanes) store(to + i, load(from + i) * factor);
}

NT_INLINE float dot(const float* a, const float* b, i64 width) {
  Vec sum{};
  for (i64 i = 0; i < width; i += kLanes) sum += load(a + i) * load(b + i);
  return sum_lanes(sum);
}

// row -= the sum of weights[i * weight_stride] * others[i]. It is a step of a triangular solve.
inline void subtract_rows(float* row, const float* weights, i64 weight_stride, Rows others, i64 count, i64 width) {
  constexpr int kVectors = 8;
  each_vector<kVectors * kLanes>(width, [&](i64 first, i64 n) NT_LAMBDA {
    Vec sums[kVectors];
    NT_UNROLL for (int v = 0; v < kVectors; v++) sums[v] = v * kLanes < n ? load(row + first + v * kLanes) : Vec{};
    for (i64 i = 0; i < count; i++) {
      NT_UNROLL for (int v = 0; v < kVectors; v++) {
        if (v * kLanes < n) sums[v] -= weights[i * weight_stride] * load(others[i] + first + v * kLanes);
      }
    }
    NT_UNROLL for (int v = 0; v < kVectors; v++) {
      if (v * kLanes < n) store(row + first + v * kLanes, sums[v]);
    }
  });
}

// One head of a span: what both passes derive from its inputs. Matrices with two halves have the keys' rows first,
// and the queries' directly after them.
class Chunk {
 public:
  static i64 floats(const Shape& shape) {
    return kChunk * (5 * shape.key_pitch + shape.value_pitch + shape.key_size + 3 * kChunk);
  }

  Chunk(const Shape& shape, float* memory) : shape_(shape) {
    auto take = [&](i64 rows, i64 stride) { return Rows{std::exchange(memory, memory + rows * stride), stride}; };
    units = take(2 * kChunk, shape.key_pitch);
    readers = take(2 * kChunk, shape.key_pitch);
    writers = take(kChunk, shape.key_pitch);
    corrections = take(kChunk, shape.value_pitch);
    decays = take(kChunk, kChunk);
    weights = take(2 * kChunk, kChunk);
    keys_transposed_ = take(shape.key_size, kChunk);
  }

  // Without `with_queries`, only the keys' halves are filled.
  template <class T>
  void load_inputs(const Inputs<T>& inputs, Span span, i64 head, bool with_queries) {
    count = span.count;
    lanes = round_up(count, kLanes);
    i64 rows = with_queries ? 2 * count : count;
    for (i64 t = 0; t < count; t++) {
      i64 token = span.first + t;
      rates[t] = inputs.rates[token * shape_.value_heads + head];
      normalize(inputs.qkv + shape_.key(token, head), 1, t);
      if (with_queries) normalize(inputs.qkv + shape_.query(token, head), query_scale(), count + t);
    }
    find_decays(inputs.log_decays + span.first * shape_.value_heads + head);
    transpose(units, count, shape_.key_size, keys_transposed_);
    product(units.left(), keys_transposed_, weights, rows, lanes, shape_.key_size);
    for (i64 row = 0; row < rows; row++) {
      apply_decays(weights, row);
      scale_row(units[row], kept[row % count], readers[row], shape_.key_width);
    }
    for (i64 t = 0; t < count; t++) scale_row(units[t], decays[count - 1][t], writers[t], shape_.key_width);
  }

  // Of a row of `weights`, or of their gradient. A key is not corrected by itself.
  NT_INLINE void apply_decays(Rows matrix, i64 row) const {
    const float* factors = decays[row % count];
    for (i64 s = 0; s < lanes; s += kLanes) store(matrix[row] + s, load(matrix[row] + s) * load(factors + s));
    if (row < count) matrix[row][row] = 0;
  }

  // Turns the state's predictions for the keys into the errors, and fills `corrections`.
  template <class T>
  void correct(const T* values, Rows errors) const {
    for (i64 t = 0; t < count; t++) {
      each_vector(shape_.value_size, [&](i64 i, i64 n) NT_LAMBDA {
        store(errors[t] + i, load(values + t * shape_.stride + i, n) - load(errors[t] + i));
      });
      subtract_rows(errors[t], weights[t], 1, corrections, t, shape_.value_width);
      scale_row(errors[t], rates[t], corrections[t], shape_.value_width);
    }
  }

  // From the state before the chunk to that after it. They may be the same memory.
  void advance(Rows before, Rows after) const {
    for (i64 i = 0; i < shape_.key_size; i++) scale_row(before[i], kept[count - 1], after[i], shape_.value_width);
    product(writers.transposed(), corrections, after, shape_.key_size, shape_.value_width, count, true);
  }

  float query_scale() const { return 1 / std::sqrt(float(shape_.key_size)); }

  i64 count = 0, lanes = 0;
  Rows units;        // two halves: k, and the scaled q
  Rows readers;      // the same, times `kept`
  Rows writers;      // k, times its decay to the chunk's end
  Rows corrections;  // u
  Rows decays;       // zero above the diagonal
  Rows weights;      // two halves: decay[t][s] (k[t].k[s]), and decay[t][s] (q[t].k[s])
  float kept[kChunk], rates[kChunk];
  float inverse_norms[2 * kChunk];  // two halves

 private:
  template <class T>
  void normalize(const T* source, float scale, i64 row) {
    constexpr float kEps = 1e-6f;
    each_vector(shape_.key_size, [&](i64 i, i64 n) NT_LAMBDA { store(units[row] + i, load(source + i, n)); });
    inverse_norms[row] = 1 / std::sqrt(dot(units[row], units[row], shape_.key_width) + kEps);
    scale_row(units[row], inverse_norms[row] * scale, units[row], shape_.key_width);
  }

  // As running products, which lose no digits beside a token that forgets everything. What has decayed to nothing
  // becomes zero, because denormal numbers are slow.
  void find_decays(const float* log_decays) {
    constexpr float kNothing = 1e-12f;
    for (i64 t = 0; t < count; t++) {
      float factor = std::exp(std::max(log_decays[t * shape_.value_heads], -40.f));
      kept[t] = t ? kept[t - 1] * factor : factor;
      if (kept[t] < kNothing) kept[t] = 0;
      for (i64 s = 0; s < lanes; s += kLanes) {
        Vec decay = t ? load(decays[t - 1] + s) * factor : Vec{};
        store(decays[t] + s, select(decay < kNothing, Vec{}, decay));
      }
      decays[t][t] = 1;
    }
  }

  const Shape& shape_;
  Rows keys_transposed_;
};

// What generation keeps: rows of (value_heads, key_size, value_size).
struct States {
  float* table;  // or null
  const i64 *reads, *writes;
};

template <class T>
void forward(const Shape& shape, Inputs<T> inputs, T* out, States stored) {
  std::vector<Tree> trees = trees_of(shape);
  parallel(trees.size() * shape.value_heads, [&](i64 task) {
    const Tree& tree = trees[task / shape.value_heads];
    i64 head = task % shape.value_heads, size = shape.value_size, width = shape.value_width;
    float *chunk_memory, *read_memory, *states;
    task_scratch.divide({{chunk_memory, Chunk::floats(shape)},
                         {read_memory, 2 * kChunk * shape.value_pitch},
                         {states, tree.levels * shape.state_floats}});
    Chunk chunk(shape, chunk_memory);
    auto state = [&](i64 level) { return Rows{states + level * shape.state_floats, shape.value_pitch}; };
    auto kept = [&](i64 row) { return stored.table + (row * shape.value_heads + head) * shape.key_size * size; };
    if (stored.table) {
      pack_rows<Fp32Kernel>(kept(stored.reads[tree.root]), size, shape.key_size, size, states, shape.value_pitch);
    } else {
      std::fill_n(states, shape.state_floats, 0.f);
    }

    for (Span span : tree.spans) {
      Rows before = state(span.level && span.starts_segment ? span.level - 1 : span.level);
      Rows errors{read_memory, shape.value_pitch}, outputs{errors[span.count], shape.value_pitch};
      chunk.load_inputs(inputs, span, head, true);
      product(chunk.readers.left(), before, errors, 2 * span.count, width, shape.key_size);
      chunk.correct(inputs.qkv + shape.value(span.first, head), errors);
      product(chunk.weights.left().at(span.count, 0), chunk.corrections, outputs, span.count, width, span.count, true);
      for (i64 t = 0; t < span.count; t++) {
        T* row = out + shape.output(span.first + t, head);
        each_vector(size, [&](i64 i, i64 n) NT_LAMBDA { store(row + i, load(outputs[t] + i), n); });
      }
      chunk.advance(before, state(span.level));
    }

    for (i64 i = 0; stored.table && i < shape.key_size; i++) {
      std::copy_n(state(0)[i], size, kept(stored.writes[tree.root]) + i * size);
    }
  });
}

}  // namespace nt::delta
