// Rotary position embedding of the query and key heads in a row of qkv; values are copied.
#pragma once

#include "../threads.h"

namespace nt {

struct RopeShape {
  i64 tokens, heads, kv_heads, head_size, pairs;  // channels i and i + pairs turn together
};

// As each_vector, but the last vector steps back to be whole: without AVX-512, partial stores are slow.
template <class Body>
NT_INLINE void each_overlapping(i64 width, Body body) {
  if (width < kLanes) return each_vector(width, body);
  for (i64 i = 0; i < width; i += kLanes) body(std::min(i, width - kLanes), kLanes);
}

// cos and sin are (tokens, pairs). direction is 1, or -1 for the gradient. Given roots, each
// key loses its tree's first key, which at position 0 is not turned.
template <class In, class Out>
void rope(const In* qkv, const float* cos, const float* sin, const i64* roots, Out* out, RopeShape shape,
          float direction) {
  i64 size = shape.head_size, pairs = shape.pairs;
  i64 width = (shape.heads + 2 * shape.kv_heads) * size;
  i64 first_key = shape.heads * size;
  i64 first_value = first_key + shape.kv_heads * size;
  parallel_rows(shape.tokens, width, [=](i64 token) {
    const In* x = qkv + token * width;
    const In* first_row = roots ? qkv + std::clamp<i64>(roots[token], 0, token) * width : nullptr;
    Out* y = out + token * width;
    auto put = [=](i64 i, Vec value, i64 n) NT_LAMBDA {
      store(y + i, first_row && i >= first_key ? value - load(first_row + i, n) : value, n);
    };
    each_overlapping(pairs, [=](i64 pair, i64 n) NT_LAMBDA {
      Vec c = load(cos + token * pairs + pair, n);
      Vec s = load(sin + token * pairs + pair, n) * direction;
      for (i64 i = pair; i < first_value; i += size) {
        Vec low = load(x + i, n), high = load(x + pairs + i, n);
        put(i, low * c - high * s, n);
        put(pairs + i, high * c + low * s, n);
      }
    });
    each_overlapping(size - 2 * pairs, [=](i64 channel, i64 n) NT_LAMBDA {
      for (i64 i = 2 * pairs + channel; i < first_value; i += size) put(i, load(x + i, n), n);
    });
    each_overlapping(width - first_value, [=](i64 i, i64 n) NT_LAMBDA {
      store(y + first_value + i, load(x + first_value + i, n), n);
    });
  });
}

}  // namespace nt
