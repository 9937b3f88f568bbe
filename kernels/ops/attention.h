// Causal flash attention over packed documents, with grouped queries: what its two passes share.
//
// A row of qkv holds one token's query heads, then its key heads, then its value heads. Tokens
// boundaries[d] to boundaries[d + 1] are document d. The forward pass keeps queries along the
// vector lanes and the backward pass keys, so neither reduces across lanes, and a head size that
// is no multiple of the vector width wastes almost nothing.
//
// A task holds a few such blocks in its L2 cache. Tokens of the other kind are packed a strip at a
// time, and the strip meets every block.
#pragma once

#include <utility>
#include <vector>

#include "../threads.h"
#include "../gemm/tile.h"

namespace nt {

struct AttentionShape {
  const int32_t* boundaries;
  i64 documents, heads, kv_heads, head_size;
};

class Attention {
 protected:
  static constexpr i64 kWide = 64;          // tokens in a block
  static constexpr i64 kNarrow = 16;        // of them at once on the diagonal, where the others would be masked
  static constexpr i64 kStrip = 3 * kWide;  // tokens in a strip
  static constexpr int kAtOnce = 4;         // rows of scores in registers
  static constexpr i64 kMostBlocks = 8, kMostBlockFloats = 96 << 10;  // that a task holds at once

  explicit Attention(AttentionShape shape)
      : boundaries_(shape.boundaries), documents_(shape.documents), heads_(shape.heads), kv_heads_(shape.kv_heads),
        size_(shape.head_size), tokens_(boundaries_[documents_]), group_(heads_ / kv_heads_),
        qkv_stride_((heads_ + 2 * kv_heads_) * size_), out_stride_(heads_ * size_), padded_size_(round_up(size_, kLanes)),
        strip_floats_(kStrip * pitch(size_)), scale_(1 / std::sqrt(float(size_))) {}

  i64 length(i64 document) const { return boundaries_[document + 1] - boundaries_[document]; }
  i64 query(i64 token, i64 head) const { return token * qkv_stride_ + head * size_; }
  i64 key(i64 token, i64 kv_head) const { return query(token, heads_ + kv_head); }
  i64 value(i64 token, i64 kv_head) const { return query(token, heads_ + kv_heads_ + kv_head); }

  static i64 blocks_in_cache(i64 block_floats) { return std::clamp<i64>(kMostBlockFloats / block_floats, 1, kMostBlocks); }
  static float* take_rows(float*& next, i64 rows) { return std::exchange(next, next + rows * kWide); }

  // One head of a strip as a left operand, (tokens, head_size) or transposed.
  template <class T>
  Left by_token(const T* source, i64 stride, i64 count, float* buffer) const {
    i64 row_stride = pitch(words_in<kMultipliesPairs<T>>(size_));
    pack_rows<kMultipliesPairs<T>>(source, stride, count, size_, buffer, row_stride);
    return {buffer, row_stride, 1};
  }
  template <class T>
  Left by_channel(const T* source, i64 stride, i64 count, float* buffer) const {
    pack_columns<kMultipliesPairs<T>>(source, stride, count, size_, buffer, pitch(size_));
    return {buffer, 1, pitch(size_)};
  }

  // source (head_size, kWide) -> count rows of qkv or out, each lane times its factor.
  template <class T, class Factor>
  void store_transposed(const float* source, i64 count, Factor factor, T* out, i64 stride) const {
    for (i64 lane = 0; lane < count; lane += kLanes) {
      Vec scale = factor(lane);
      each_vector(size_, [&](i64 channel, i64 n) NT_LAMBDA {
        Vec block[kLanes];
        NT_UNROLL for (int i = 0; i < kLanes; i++) {
          block[i] = i < n ? load(source + (channel + i) * kWide + lane) * scale : Vec{};
        }
        transpose(block);
        NT_UNROLL for (int i = 0; i < kLanes; i++) {
          if (lane + i < count) store(out + (lane + i) * stride + channel, block[i], n);
        }
      });
    }
  }

  const int32_t* boundaries_;
  i64 documents_, heads_, kv_heads_, size_, tokens_, group_, qkv_stride_, out_stride_, padded_size_, strip_floats_;
  float scale_;
};

}  // namespace nt
