// Attention of single tokens over keys and values that lie anywhere in a cache, in fp32.
#pragma once

#include "../threads.h"

namespace nt {

// Token t sees the cache's rows slots[boundaries[t]] ... slots[boundaries[t + 1] - 1]. A row holds
// the key heads, then the value heads. A task is one token's queries that share a key head.
class CachedAttention {
 public:
  CachedAttention(const float* cache, const i64* slots, const i64* boundaries, i64 heads, i64 kv_heads, i64 size,
                  float scale, float cap)
      : cache_(cache), slots_(slots), boundaries_(boundaries), kv_heads_(kv_heads), group_(heads / kv_heads),
        size_(size), stride_(2 * kv_heads * size), scale_(scale * kLog2E), cap_(cap * kLog2E) {}

  void run(const float* q, i64 q_stride, float* out, i64 tokens) const {
    parallel(tokens * kv_heads_, [&](i64 task) {
      i64 token = task / kv_heads_, head = task % kv_heads_;
      const i64* slots = slots_ + boundaries_[token];
      i64 count = boundaries_[token + 1] - boundaries_[token], padded = round_up(count, kLanes);
      float* scores = task_scratch.floats(group_ * padded);
      const float* keys = cache_ + head * size_;
      score(q + token * q_stride + head * group_ * size_, keys, slots, count, scores, padded);
      for (i64 g = 0; g < group_; g++) softmax(scores + g * padded, padded);
      mix(scores, padded, keys + stride_ / 2, slots, count, out + task * group_ * size_);
    });
  }

 private:
  static constexpr i64 kAhead = 16;       // keys
  static constexpr i64 kValueBlock = 32;  // values that stay in the L1 cache for all of a group

  // In base 2, and minus infinity past the last key.
  void score(const float* q, const float* keys, const i64* slots, i64 count, float* scores, i64 padded) const {
    for (i64 j = 0; j < std::min(kAhead, count); j++) prefetch(keys, slots[j] * stride_, size_);
    for (i64 first = 0; first < count; first += kLanes) {
      const float* rows[kLanes];
      NT_UNROLL for (int j = 0; j < kLanes; j++) {
        rows[j] = keys + slots[std::min(first + j, count - 1)] * stride_;
        prefetch(rows[j], stride_ / 2, size_);  // its value
        if (first + j + kAhead < count) prefetch(keys, slots[first + j + kAhead] * stride_, size_);
      }
      for (i64 g = 0; g < group_; g++) {
        Vec sums[kLanes] = {};
        each_vector(size_, [&](i64 i, i64 n) NT_LAMBDA {
          Vec query = load(q + g * size_ + i, n);
          NT_UNROLL for (int j = 0; j < kLanes; j++) sums[j] += query * load(rows[j] + i, n);
        });
        transpose(sums);
        NT_UNROLL for (int half = kLanes / 2; half > 0; half /= 2) {
          NT_UNROLL for (int j = 0; j < half; j++) sums[j] += sums[j + half];
        }
        Ints is_key = lane_index() < int32_t(count - first);
        Vec scaled = sums[0] * scale_;
        store(scores + g * padded + first, select(is_key, cap_ ? soft_cap(scaled, cap_) : scaled, splat(-INFINITY)));
      }
    }
  }

  static void softmax(float* scores, i64 padded) {
    Vec maxima = splat(-INFINITY), sums{};
    for (i64 j = 0; j < padded; j += kLanes) maxima = max(maxima, load(scores + j));
    float largest = largest_lane(maxima);
    for (i64 j = 0; j < padded; j += kLanes) {
      Vec weights = exp2(load(scores + j) - largest);
      store(scores + j, weights);
      sums += weights;
    }
    float inverse = 1 / sum_lanes(sums);
    for (i64 j = 0; j < padded; j += kLanes) store(scores + j, load(scores + j) * inverse);
  }

  void mix(const float* weights, i64 padded, const float* values, const i64* slots, i64 count, float* out) const {
    constexpr int kVectors = 64 / kLanes < 8 ? 64 / kLanes : 8;
    std::fill_n(out, group_ * size_, 0.f);
    for (i64 first = 0; first < count; first += kValueBlock) {
      i64 end = std::min(count, first + kValueBlock);
      for (i64 g = 0; g < group_; g++) {
        each_vector<kVectors * kLanes>(size_, [&](i64 i, i64 n) NT_LAMBDA {
          Vec sums[kVectors] = {};
          for (i64 j = first; j < end; j++) {
            const float* value = values + slots[j] * stride_ + i;
            NT_UNROLL for (int v = 0; v < kVectors; v++) {
              if (v * kLanes < n) sums[v] += weights[g * padded + j] * load(value + v * kLanes, n - v * kLanes);
            }
          }
          NT_UNROLL for (int v = 0; v < kVectors; v++) {
            float* to = out + g * size_ + i + v * kLanes;
            if (v * kLanes < n) store(to, load(to, n - v * kLanes) + sums[v], n - v * kLanes);
          }
        });
      }
    }
  }

  const float* cache_;
  const i64 *slots_, *boundaries_;
  i64 kv_heads_, group_, size_, stride_;
  float scale_, cap_;  // in base 2
};

}  // namespace nt
