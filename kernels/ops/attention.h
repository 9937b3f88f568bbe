// Causal flash attention over a forest, with grouped queries: what its two passes share.
//
// A row of qkv holds one token's query heads, then its key heads, then its value heads. The forward
// pass keeps blocks of queries along the vector lanes and the backward pass blocks of keys, so neither
// reduces across lanes, and a head size that is no multiple of the vector width wastes almost nothing.
// Blocks run across the segments of a tree, so short segments fill them too.
//
// A task holds a few blocks in its L2 cache. Tokens of the other kind are packed a strip at a time,
// and the strip is multiplied with every block.
#pragma once

#include <utility>
#include <vector>

#include "../gemm/tile.h"
#include "../threads.h"
#include "forest.h"

namespace nt::attention {

constexpr i64 kBlock = 4 * kChunk;  // tokens in a block
constexpr i64 kStrip = 3 * kBlock;  // tokens in a strip
constexpr int kScoreRows = 4;       // rows of scores in registers
constexpr i64 kMaxBlocks = 8, kMaxBlockFloats = 96 << 10;  // that a task holds at once

inline i64 blocks_in_cache(i64 block_floats) { return std::clamp<i64>(kMaxBlockFloats / block_floats, 1, kMaxBlocks); }

// Takes (rows, kBlock) floats from the start of `memory`.
inline float* take_rows(float*& memory, i64 rows) { return std::exchange(memory, memory + rows * kBlock); }

struct Shape {
  const int32_t* ends;  // see forest.h
  const i64* positions;
  const i64* wanted;  // the tokens whose outputs are wanted, or null for all
  i64 tokens, queries, heads, kv_heads, head_size;
  i64 window;        // 0 for none
  float scale, cap;  // of the scores; a cap of 0 is none

  // Without a window that hides nothing.
  Shape plainest() const {
    Shape shape = *this;
    if (window && std::all_of(positions, positions + tokens, [&](i64 at) { return at < window; })) shape.window = 0;
    return shape;
  }

  Forest forest() const { return {ends, positions, window, tokens, wanted, queries}; }
};

// Where a head lies in q, qkv and out, and how it moves to and from the micro-kernel's operands.
// q is qkv itself or, if only some tokens are wanted, a copy of their query heads.
template <class Kernel>
struct Layout : Shape {
  static constexpr bool kRoundsToBf16 = kIsOperand<Kernel, bf16>;

  explicit Layout(Shape shape) : Shape(shape) {}

  i64 group = heads / kv_heads;  // query heads for each key head
  i64 qkv_stride = (heads + 2 * kv_heads) * head_size;
  i64 out_stride = heads * head_size;
  i64 q_stride = wanted ? out_stride : qkv_stride;
  i64 head_words = padded_words<Kernel>(head_size);
  i64 padded_size = round_up(head_size, kLanes);
  i64 head_rows = Kernel::kIsUnit ? padded_size : head_size;  // of a product that has a row for each channel
  i64 strip_floats = kStrip * pitch(head_size);
  float unscaled_cap = cap / scale;

  i64 query(i64 number, i64 head) const { return number * q_stride + head * head_size; }
  i64 key(i64 token, i64 kv_head) const { return token * qkv_stride + (heads + kv_head) * head_size; }
  i64 value(i64 token, i64 kv_head) const { return key(token, kv_heads + kv_head); }
  i64 output(i64 number, i64 head) const { return number * out_stride + head * head_size; }

  // Of unscaled scores (rows, kBlock), in place.
  void cap_scores(float* scores, i64 rows, i64 lanes) const {
    for (i64 row = 0; cap && row < rows; row++, scores += kBlock) {
      for (i64 i = 0; i < lanes; i += kLanes) store(scores + i, soft_cap(load(scores + i), unscaled_cap));
    }
  }

  // One head of a block as a right operand (head_words, kBlock).
  template <class T>
  void pack_block(const T* source, i64 stride, i64 count, float* buffer) const {
    pack_transposed<Kernel>(source, stride, count, head_size, buffer, kBlock);
    pad_words<Kernel>(buffer, kBlock, head_size);
  }

  // One head of a strip as a left operand (count, head_size).
  template <class T>
  LeftOperand pack_strip(const T* source, i64 stride, i64 count, float* buffer) const {
    i64 row_stride = pitch(head_words);
    pack_rows<Kernel>(source, stride, count, head_size, buffer, row_stride);
    return {buffer, row_stride, 1};
  }

  // The same as (head_size, count).
  template <class T>
  LeftOperand pack_strip_transposed(const T* source, i64 stride, i64 count, float* buffer) const {
    return transposed_left_operand<Kernel>(source, stride, count, head_size, buffer);
  }

  // source (head_size, kBlock) -> count rows of qkv or out, each lane times its factor.
  template <class T, class Factor>
  void store_block(const float* source, i64 count, Factor factor, T* out, i64 stride) const {
    for (i64 lane = 0; lane < count; lane += kLanes) {
      Vec factors = factor(lane);
      each_vector(head_size, [&](i64 channel, i64 n) NT_LAMBDA {
        Vec block[kLanes];
        NT_UNROLL for (int i = 0; i < kLanes; i++) {
          block[i] = i < n ? load(source + (channel + i) * kBlock + lane) * factors : Vec{};
        }
        transpose(block);
        NT_UNROLL for (int i = 0; i < kLanes; i++) {
          if (lane + i < count) store(out + (lane + i) * stride + channel, block[i], n);
        }
      });
    }
  }
};

}  // namespace nt::attention
