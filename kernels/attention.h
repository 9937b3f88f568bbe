// Causal flash attention over packed documents, with grouped queries.
//
// A row of qkv holds one token's query heads, then its key heads, then its value heads. Tokens
// boundaries[d] to boundaries[d + 1] are document d. The forward pass keeps queries along the
// vector lanes and the backward pass keys, so neither reduces across lanes, and a head size that
// is no multiple of the vector width wastes almost nothing.
#pragma once

#include <vector>

#include "threads.h"
#include "tile.h"

namespace nt {

struct AttentionShape {
  const int32_t* boundaries;
  i64 documents, heads, kv_heads, head_size;
};

template <bool kPairs, class T>
class Attention {
 public:
  Attention(const T* qkv, AttentionShape shape)
      : qkv_(qkv), boundaries_(shape.boundaries), documents_(shape.documents), heads_(shape.heads),
        kv_heads_(shape.kv_heads), size_(shape.head_size), tokens_(boundaries_[documents_]),
        group_(heads_ / kv_heads_), qkv_stride_((heads_ + 2 * kv_heads_) * size_), out_stride_(heads_ * size_),
        padded_size_(round_up(size_, kLanes)), size_words_(words_in<kPairs>(size_)),
        scale_(1 / std::sqrt(float(size_))) {}

  // out (tokens, heads * head_size); log_sums (heads, tokens), in base 2, for backward.
  void forward(T* out, float* log_sums) const {
    struct Block {
      i64 start, first, count;
    };
    std::vector<Block> blocks;
    for (i64 d = 0; d < documents_; d++) {
      i64 start = boundaries_[d], end = boundaries_[d + 1];
      for (i64 i = ceil_div(end - start, kWide) - 1; i >= 0; i--) {  // the longest first
        blocks.push_back({start, start + i * kWide, std::min(kWide, end - start - i * kWide)});
      }
    }
    parallel(blocks.size() * heads_, [&](i64 task) {
      Block block = blocks[task % blocks.size()];
      forward_block(task / blocks.size(), block.start, block.first, block.count, out, log_sums);
    });
  }

  void backward(const T* out, const float* log_sums, const T* d_out, T* d_qkv) const {
    // A task owns blocks of keys. Where documents and heads give too few tasks, several share a
    // document's keys; each then sums its own copy of the queries' gradient.
    i64 longest = 1;
    for (i64 d = 0; d < documents_; d++) longest = std::max<i64>(longest, boundaries_[d + 1] - boundaries_[d]);
    i64 shares = std::min(ceil_div(thread_count() * longest, tokens_ * kv_heads_), ceil_div(longest, kWide));
    i64 copy_size = heads_ * tokens_ * padded_size_;
    float *deltas, *d_queries;
    shared_scratch.divide({{deltas, heads_ * tokens_}, {d_queries, shares * copy_size}});

    parallel_rows(tokens_, out_stride_, [&](i64 token) {
      for (i64 head = 0; head < heads_; head++) {
        i64 at = token * out_stride_ + head * size_;
        Vec sum{};
        for (i64 i = 0; i < size_; i += kLanes) sum += load(out + at + i, size_ - i) * load(d_out + at + i, size_ - i);
        deltas[head * tokens_ + token] = sum_lanes(sum);
      }
    });
    parallel(documents_ * kv_heads_ * shares, [&](i64 task) {
      i64 share = task % shares, kv_head = task / shares % kv_heads_, d = task / shares / kv_heads_;
      i64 start = boundaries_[d], end = boundaries_[d + 1];
      float* copy = d_queries + share * copy_size;
      for (i64 head = kv_head * group_; head < (kv_head + 1) * group_; head++) {
        std::fill_n(copy + (head * tokens_ + start) * padded_size_, (end - start) * padded_size_, 0.f);
      }
      for (i64 first = start + share * kWide; first < end; first += shares * kWide) {
        backward_block(kv_head, first, end, log_sums, deltas, d_out, copy, d_qkv);
      }
    });
    parallel_rows(tokens_, out_stride_, [&](i64 token) {
      for (i64 head = 0; head < heads_; head++) {
        const float* part = d_queries + (head * tokens_ + token) * padded_size_;
        for (i64 i = 0; i < size_; i += kLanes) {
          store(d_qkv + query(token, head) + i, sum_parts(part + i, shares, copy_size) * scale_, size_ - i);
        }
      }
    });
  }

 private:
  static constexpr i64 kWide = 64;  // tokens along the lanes
  static constexpr i64 kTall = 48;  // tokens of the other kind that meet them at once
  static constexpr i64 kStep = kPerWord<kPairs>;

  i64 query(i64 token, i64 head) const { return token * qkv_stride_ + head * size_; }
  i64 key(i64 token, i64 kv_head) const { return query(token, heads_ + kv_head); }
  i64 value(i64 token, i64 kv_head) const { return query(token, heads_ + kv_heads_ + kv_head); }

  // source (head_size, kWide) -> count rows of qkv or out, each lane times its factor.
  template <class Factor>
  void store_transposed(const float* source, i64 count, Factor factor, T* out, i64 stride) const {
    for (i64 lane = 0; lane < count; lane += kLanes) {
      Vec scale = factor(lane);
      for (i64 channel = 0; channel < size_; channel += kLanes) {
        Vec block[kLanes];
        NT_UNROLL for (int i = 0; i < kLanes; i++) {
          block[i] = channel + i < size_ ? load(source + (channel + i) * kWide + lane) * scale : Vec{};
        }
        transpose(block);
        NT_UNROLL for (int i = 0; i < kLanes; i++) {
          if (lane + i < count) store(out + (lane + i) * stride + channel, block[i], size_ - channel);
        }
      }
    }
  }

  // Queries first ... first + count of one head, against their document's keys from start on.
  void forward_block(i64 head, i64 start, i64 first, i64 count, T* out, float* log_sums) const {
    float *queries, *scores, *weights, *mixed, *buffer, *tops, *sums;
    task_scratch.divide({{queries, size_words_ * kWide}, {scores, (kTall + 1) * kWide}, {weights, kTall * kWide},
                         {mixed, size_ * kWide}, {buffer, kTall * padded_size_}, {tops, kWide}, {sums, kWide}});
    i64 kv_head = head / group_, lanes = round_up(count, kLanes), end = first + count;
    float scale = scale_ * kLog2E;
    pack_transposed<kPairs>(qkv_ + query(first, head), qkv_stride_, count, size_, queries, kWide);
    std::fill_n(mixed, size_ * kWide, 0.f);
    std::fill_n(tops, kWide, -INFINITY);
    std::fill_n(sums, kWide, 0.f);

    for (i64 at = start, rows; at < end; at += rows) {
      // Near the diagonal, a few keys at a time: the queries before them are skipped.
      rows = at < first ? std::min(kTall, first - at) : std::min<i64>(16, end - at);
      i64 skip = std::max<i64>(0, at - first), padded_rows = round_up(rows, kStep);
      Left keys = left_rows<kPairs>(qkv_ + key(at, kv_head), qkv_stride_, rows, size_, buffer);
      multiply<kPairs>(keys, {queries + skip, kWide}, Output<float>{scores + skip, kWide}, rows, lanes - skip, size_words_);
      std::fill_n(scores + rows * kWide, (padded_rows - rows) * kWide, -INFINITY);

      for (i64 lane = skip; lane < lanes; lane += kLanes) {
        for (i64 row = lane / kLanes; row < rows; row += kWide / kLanes) {  // a few with each vector
          prefetch(qkv_, value(at + row, kv_head), size_);
          prefetch(qkv_, key(at + rows + row, kv_head), size_);
        }
        float* column = scores + lane;
        for (i64 row = 0; at + rows > first + lane && row < rows; row++) {
          Ints visible = lane_index() >= int32_t(at + row - first - lane);
          store(column + row * kWide, select(visible, load(column + row * kWide), splat(-INFINITY)));
        }
        Vec old_top = load(tops + lane), top = old_top, sum{};
        for (i64 row = 0; row < rows; row++) top = max(top, load(column + row * kWide));
        for (i64 row = 0; row < padded_rows; row += kStep) {
          Vec weight[kStep];
          NT_UNROLL for (int i = 0; i < kStep; i++) {
            weight[i] = exp2((load(column + (row + i) * kWide) - top) * scale);
            sum += weight[i];
          }
          store(weights + row / kStep * kWide + lane, words_of<kPairs>(weight));
        }
        Vec fade = exp2((old_top - top) * scale);
        store(tops + lane, top);
        store(sums + lane, load(sums + lane) * fade + sum);
        for (i64 i = 0; i < size_; i++) store(mixed + i * kWide + lane, load(mixed + i * kWide + lane) * fade);
      }
      Left values = left_columns<kPairs>(qkv_ + value(at, kv_head), qkv_stride_, rows, size_, buffer);
      multiply<kPairs>(values, {weights + skip, kWide}, Output<float>{mixed + skip, kWide, true}, size_, lanes - skip,
                       padded_rows / kStep);
    }
    auto normaliser = [&](i64 lane) { return 1.f / load(sums + lane); };
    store_transposed(mixed, count, normaliser, out + first * out_stride_ + head * size_, out_stride_);
    for (i64 i = 0; i < count; i++) log_sums[head * tokens_ + first + i] = tops[i] * scale + std::log2(sums[i]);
  }

  // Up to kWide keys and values from first on, against every query of their group up to end.
  void backward_block(i64 kv_head, i64 first, i64 end, const float* log_sums, const float* deltas, const T* d_out,
                      float* d_queries, T* d_qkv) const {
    float *keys, *values, *key_rows, *d_keys, *d_values, *scores, *d_weights, *weights, *d_scores, *buffer;
    task_scratch.divide({{keys, size_words_ * kWide}, {values, size_words_ * kWide}, {key_rows, kWide * padded_size_},
                         {d_keys, size_ * kWide}, {d_values, size_ * kWide}, {scores, kTall * kWide},
                         {d_weights, kTall * kWide}, {weights, kTall * kWide}, {d_scores, kTall * kWide},
                         {buffer, kTall * std::max(padded_size_, kWide)}});
    i64 count = std::min(kWide, end - first);
    float scale = scale_ * kLog2E;
    pack_transposed<kPairs>(qkv_ + key(first, kv_head), qkv_stride_, count, size_, keys, kWide);
    pack_transposed<kPairs>(qkv_ + value(first, kv_head), qkv_stride_, count, size_, values, kWide);
    pack_columns<kPairs>(qkv_ + key(first, kv_head), qkv_stride_, count, size_, key_rows, padded_size_);
    std::fill_n(d_keys, size_ * kWide, 0.f);
    std::fill_n(d_values, size_ * kWide, 0.f);

    for (i64 head = kv_head * group_; head < (kv_head + 1) * group_; head++) {
      for (i64 at = first, rows; at < end; at += rows) {
        // Near the diagonal, a few queries at a time: the keys after them are skipped.
        bool diagonal = at < first + count;
        rows = std::min(diagonal ? 16 : kTall, end - at);
        i64 seen = std::min(count, at + rows - first), lanes = round_up(seen, kLanes), row_words = words_in<kPairs>(rows);
        const T *q = qkv_ + query(at, head), *d_o = d_out + at * out_stride_ + head * size_;
        multiply<kPairs>(left_rows<kPairs>(q, qkv_stride_, rows, size_, buffer), {keys, kWide},
                         Output<float>{scores, kWide}, rows, lanes, size_words_);
        multiply<kPairs>(left_rows<kPairs>(d_o, out_stride_, rows, size_, buffer), {values, kWide},
                         Output<float>{d_weights, kWide}, rows, lanes, size_words_);

        const float *log_sum = log_sums + head * tokens_ + at, *delta = deltas + head * tokens_ + at;
        for (i64 row = 0; row < rows; row += kStep) {
          for (i64 next = rows + row; next < rows + row + kStep; next++) {
            prefetch(q, next * qkv_stride_, size_);
            prefetch(d_o, next * out_stride_, size_);
          }
          for (i64 lane = 0; lane < lanes; lane += kLanes) {
            Vec weight[kStep] = {}, d_score[kStep] = {};
            NT_UNROLL for (int i = 0; i < kStep; i++) {
              if (row + i == rows) break;
              i64 cell = (row + i) * kWide + lane;
              weight[i] = exp2(load(scores + cell) * scale - log_sum[row + i]);
              if (diagonal) weight[i] = select(lane_index() <= int32_t(at + row + i - first - lane), weight[i], Vec{});
              d_score[i] = weight[i] * (load(d_weights + cell) - delta[row + i]);
              store(scores + cell, d_score[i]);
            }
            store(weights + row / kStep * kWide + lane, words_of<kPairs>(weight));
            store(d_scores + row / kStep * kWide + lane, words_of<kPairs>(d_score));
          }
        }
        multiply<kPairs>(left_columns<kPairs>(d_o, out_stride_, rows, size_, buffer), {weights, kWide},
                         Output<float>{d_values, kWide, true}, size_, lanes, row_words);
        multiply<kPairs>(left_columns<kPairs>(q, qkv_stride_, rows, size_, buffer), {d_scores, kWide},
                         Output<float>{d_keys, kWide, true}, size_, lanes, row_words);
        multiply<kPairs>(left_rows<kPairs>(scores, kWide, rows, seen, buffer), {key_rows, padded_size_},
                         Output<float>{d_queries + (head * tokens_ + at) * padded_size_, padded_size_, true}, rows,
                         padded_size_, words_in<kPairs>(seen));
      }
    }
    store_transposed(d_keys, count, [&](i64) { return splat(scale_); }, d_qkv + key(first, kv_head), qkv_stride_);
    store_transposed(d_values, count, [](i64) { return splat(1); }, d_qkv + value(first, kv_head), qkv_stride_);
  }

  const T* qkv_;
  const int32_t* boundaries_;
  i64 documents_, heads_, kv_heads_, size_, tokens_, group_, qkv_stride_, out_stride_, padded_size_, size_words_;
  float scale_;
};

template <class T>
using AttentionOn = Attention<kHasBf16Dot && std::is_same_v<T, bf16>, T>;

}  // namespace nt
