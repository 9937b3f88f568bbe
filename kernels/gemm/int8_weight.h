// A weight (outputs, inputs) in int8, as nanotrain/ops/quantized.py packs it once.
//
// Both sides are padded to multiples of 64, and 128 is added to each value. A panel holds 16 outputs. Each of its
// cache lines has a word of four inputs for each of them, which is how the forward pass multiplies. Four lines are a
// square of 16 x 16 values, which sixteen shuffles turn into the same layout of the transpose, for the backward pass.
#pragma once

#include "../threads.h"

namespace nt {

constexpr i64 kPanel = 16, kInt8Padding = 64;

struct Panels {
  const uint8_t* bytes;
  i64 depth;  // with its padding

  const uint8_t* at(i64 column, i64 k) const {
    return bytes + round_down(column, kPanel) * depth + k * kPanel + column % kPanel * 4;
  }
};

template <class V, size_t... I>
NT_INLINE V transposed_4x4(V v, std::index_sequence<I...>) { return V{v[I % 4 * 4 + I / 4]...}; }

// Some inputs (as columns) and outputs (as the depth) of w. Both begin and end at multiples of kPanel.
inline Panels transposed_panels(Panels w, Range columns, Range depth, void* memory) {
  for (i64 k = 0; k < depth.count; k += kPanel) {
    for (i64 column = 0; column < columns.count; column += kPanel) {
      const uint8_t* from = w.at(depth.first + k, columns.first + column);
      uint8_t* to = static_cast<uint8_t*>(memory) + column * depth.count + k * kPanel;
      prefetch(from, 2 * kPanel * w.depth, kPanel * kPanel);
      NT_UNROLL for (int i = 0; i < 16; i++) {
        Vector<uint8_t, 16> piece;
        std::memcpy(&piece, from + 16 * i, 16);
        piece = transposed_4x4(piece, std::make_index_sequence<16>());
        std::memcpy(to + 16 * (i % 4 * 4 + i / 4), &piece, 16);
      }
    }
  }
  return {static_cast<uint8_t*>(memory), depth.count};
}

// As the right operand of a product: depth_scales[:, None] * values * column_scales.
struct Int8Operand {
  Panels w;
  bool is_forward;  // whether the depth is the weight's inputs
  const float *depth_scales, *column_scales;

  // Where the panels lie as they are needed, `memory` stays unused.
  Panels panels(Range columns, Range depth, void* memory) const {
    if (is_forward) return {w.at(columns.first, depth.first), w.depth};
    return transposed_panels(w, columns, depth, memory);
  }
};

}  // namespace nt
