// Rotary position embedding of the query and key heads in a row of qkv; values are copied.
#pragma once

#include "threads.h"

namespace nt {

struct RopeShape {
  i64 tokens, heads, kv_heads, head_size, pairs;  // channels i and i + pairs turn together
};

// cos and sin are (tokens, pairs). direction is 1, or -1 for the gradient. Given positions, each
// key loses its document's first key, which at position 0 is not turned.
template <class In, class Out>
void rope(const In* qkv, const float* cos, const float* sin, const i64* positions, Out* out, RopeShape shape,
          float direction) {
  i64 size = shape.head_size, pairs = shape.pairs, all_heads = shape.heads + 2 * shape.kv_heads;
  parallel_rows(shape.tokens, all_heads * size, [=](i64 token) {
    for (i64 head = 0; head < all_heads; head++) {
      bool turned = head < shape.heads + shape.kv_heads;
      const In *x = qkv + (token * all_heads + head) * size, *origin = nullptr;
      if (positions && turned && head >= shape.heads) {
        origin = x - std::clamp<i64>(positions[token], 0, token) * all_heads * size;
      }
      Out* y = out + (token * all_heads + head) * size;
      auto put = [&](i64 i, Vec value, i64 n) { store(y + i, origin ? value - load(origin + i, n) : value, n); };
      for (i64 i = 0, n = turned ? pairs : 0; n > 0; i += kLanes, n -= kLanes) {
        Vec c = load(cos + token * pairs + i, n), s = load(sin + token * pairs + i, n) * direction;
        Vec low = load(x + i, n), high = load(x + pairs + i, n);
        put(i, low * c - high * s, n);
        put(pairs + i, high * c + low * s, n);
      }
      for (i64 i = turned ? 2 * pairs : 0; i < size; i += kLanes) put(i, load(x + i, size - i), size - i);
    }
  });
}

}  // namespace nt
