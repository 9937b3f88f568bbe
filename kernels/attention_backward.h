// Attention's backward pass: blocks of keys and values meet strips of queries.
#pragma once

#include "attention.h"

namespace nt {

template <class T>
class AttentionBackward : Attention {
 public:
  AttentionBackward(AttentionShape shape, const T* qkv, const float* log_sums, const T* d_out, T* d_qkv)
      : Attention(shape), qkv_(qkv), d_out_(d_out), log_sums_(log_sums), d_qkv_(d_qkv),
        size_words_(words_in<kPairs>(size_)), block_floats_((2 * size_words_ + 2 * size_ + padded_size_ / kStep) * kWide) {}

  void run(const T* out) {
    i64 shares = shares_of_a_document(), copy_size = heads_ * tokens_ * padded_size_;
    float* d_queries;
    shared_scratch.divide({{deltas_, heads_ * tokens_}, {d_queries, shares * copy_size}});
    parallel_rows(tokens_, out_stride_, [&](i64 token) {
      for (i64 head = 0; head < heads_; head++) {
        i64 at = token * out_stride_ + head * size_;
        Vec sum{};
        each_vector(size_, [&](i64 i, i64 n) NT_LAMBDA { sum += load(out + at + i, n) * load(d_out_ + at + i, n); });
        deltas_[head * tokens_ + token] = sum_lanes(sum);
      }
    });
    parallel(documents_ * kv_heads_ * shares, [&](i64 task) {
      i64 share = task % shares, kv_head = task / shares % kv_heads_, d = task / shares / kv_heads_;
      run_task(boundaries_[d], boundaries_[d + 1], kv_head, share, shares, d_queries + share * copy_size);
    });
    parallel_rows(tokens_, shares * out_stride_, [&](i64 token) {
      for (i64 head = 0; head < heads_; head++) {
        const float* part = d_queries + (head * tokens_ + token) * padded_size_;
        T* to = d_qkv_ + query(token, head);
        each_vector(size_, [&](i64 i, i64 n) NT_LAMBDA { store(to + i, sum_parts(part + i, shares, copy_size) * scale_, n); });
      }
    });
  }

 private:
  static constexpr bool kPairs = kMultipliesPairs<T>;
  static constexpr i64 kStep = kPerWord<kPairs>;

  struct Block {
    i64 first, count;
    float *keys, *values, *d_keys, *d_values;  // each (..., kWide)
    float* key_rows;                           // (words of kWide, padded_size)
  };

  struct Queries {
    Left by_token, by_channel, d_out_by_token, d_out_by_channel;
    const float *log_sums, *deltas;

    Queries from(i64 row) const {
      return {by_token.at(row, 0),       by_channel.at(0, row / kStep), d_out_by_token.at(row, 0),
              d_out_by_channel.at(0, row / kStep), log_sums + row,      deltas + row};
    }
  };

  struct Scores {  // each (rows, kWide)
    float *weights, *d_scores;
    bf16* d_score_rows;  // with pairs, a left operand needs them paired along the keys

    Scores at(i64 row, i64 lane) const {
      i64 cell = row * kWide + lane;
      return {weights + cell, d_scores + cell, d_score_rows + cell};
    }
  };

  // Where documents and heads give too few tasks, several share a document's keys. Each of them
  // sums its own copy of the queries' gradient, so they are no more than it takes to fill the threads.
  i64 shares_of_a_document() const {
    double longest = 1, work = 0, threads = thread_count();
    for (i64 d = 0; d < documents_; d++) {
      double length = boundaries_[d + 1] - boundaries_[d];
      longest = std::max(longest, length);
      work += length * length;
    }
    double tasks = kv_heads_ * work / (longest * longest);  // in units of the longest
    for (double places = threads;; places += threads) {
      i64 shares = places / tasks;
      if (shares * tasks >= 0.85 * places) return std::min(shares, ceil_div(longest, kWide));
    }
  }

  void run_task(i64 start, i64 end, i64 kv_head, i64 share, i64 shares, float* d_queries) const {
    for (i64 head = kv_head * group_; head < (kv_head + 1) * group_; head++) {
      std::fill_n(d_queries + (head * tokens_ + start) * padded_size_, (end - start) * padded_size_, 0.f);
    }
    // Early keys meet the most queries, so blocks are dealt to the shares back and forth.
    auto first_of = [&](i64 turn) { return start + (turn * shares + (turn % 2 ? shares - 1 - share : share)) * kWide; };
    for (i64 turn = 0, most = blocks_in_cache(block_floats_); first_of(turn) < end;) {
      Block blocks[kMostBlocks];
      i64 count = 0;
      for (; count < most && first_of(turn) < end; turn++) blocks[count++].first = first_of(turn);
      run_blocks(blocks, count, end, kv_head, d_queries);
    }
  }

  void run_blocks(Block* blocks, i64 count, i64 end, i64 kv_head, float* d_queries) const {
    float *next, *strips, *weights, *d_scores, *d_score_rows;
    task_scratch.divide({{next, count * block_floats_}, {strips, 4 * strip_floats_}, {weights, kStrip * kWide},
                         {d_scores, kStrip * kWide}, {d_score_rows, kStrip * kWide / 2}});
    Scores scores{weights, d_scores, reinterpret_cast<bf16*>(d_score_rows)};
    for (Block* block = blocks; block < blocks + count; block++, next += block_floats_) {
      float* keys = next + 2 * size_ * kWide;
      *block = {block->first, std::min(kWide, end - block->first), keys, keys + size_words_ * kWide, next,
                next + size_ * kWide, keys + 2 * size_words_ * kWide};
      std::fill_n(next, 2 * size_ * kWide, 0.f);
      const T *k = qkv_ + key(block->first, kv_head), *v = qkv_ + value(block->first, kv_head);
      pack_transposed<kPairs>(k, qkv_stride_, block->count, size_, block->keys, kWide);
      pack_transposed<kPairs>(v, qkv_stride_, block->count, size_, block->values, kWide);
      pack_columns<kPairs>(k, qkv_stride_, block->count, size_, block->key_rows, padded_size_);
    }

    for (i64 head = kv_head * group_; head < (kv_head + 1) * group_; head++) {
      for (i64 strip = blocks[0].first; strip < end; strip += kStrip) {
        i64 length = std::min(kStrip, end - strip);
        Queries queries = packed(head, strip, length, strips);
        Output<float> d_strip{d_queries + (head * tokens_ + strip) * padded_size_, padded_size_, true};
        for (const Block* block = blocks; block < blocks + count; block++) {
          for (i64 at = std::max<i64>(0, block->first - strip), rows; at < length; at += rows) {
            bool on_diagonal = strip + at == block->first;
            rows = std::min(on_diagonal ? kWide : kStrip, length - at);
            meet(*block, queries.from(at), rows, on_diagonal, scores, d_strip.at(at, 0));
          }
        }
      }
    }

    for (const Block* block = blocks; block < blocks + count; block++) {
      T *d_k = d_qkv_ + key(block->first, kv_head), *d_v = d_qkv_ + value(block->first, kv_head);
      store_transposed(block->d_keys, block->count, [&](i64) { return splat(scale_); }, d_k, qkv_stride_);
      store_transposed(block->d_values, block->count, [](i64) { return splat(1); }, d_v, qkv_stride_);
    }
  }

  Queries packed(i64 head, i64 first, i64 count, float* buffer) const {
    const T *q = qkv_ + query(first, head), *d_o = d_out_ + first * out_stride_ + head * size_;
    auto turned = [&](Left rows, const T* source, i64 stride, float* to) {
      return kPairs ? by_channel(source, stride, count, to) : Left{rows.words, 1, rows.row_stride};
    };
    Left q_rows = by_token(q, qkv_stride_, count, buffer), d_rows = by_token(d_o, out_stride_, count, buffer + strip_floats_);
    return {q_rows, turned(q_rows, q, qkv_stride_, buffer + 2 * strip_floats_),
            d_rows, turned(d_rows, d_o, out_stride_, buffer + 3 * strip_floats_),
            log_sums_ + head * tokens_ + first, deltas_ + head * tokens_ + first};
  }

  void meet(const Block& block, const Queries& queries, i64 rows, bool on_diagonal, Scores scores, Output<float> d_queries) const {
    i64 lanes = round_up(block.count, kLanes), step = on_diagonal ? kNarrow : kWide;
    for (i64 lane = 0; lane < lanes; lane += step) {  // the queries before these keys are skipped
      add_to_keys(block, queries.from(lane), rows - lane, lane, std::min(step, lanes - lane), on_diagonal, scores.at(lane, lane));
    }
    Left d_scores{kPairs ? reinterpret_cast<float*>(scores.d_score_rows) : scores.d_scores, kWide / kStep, 1};
    step = on_diagonal ? kNarrow : rows;
    for (i64 row = 0; row < rows; row += step) {  // and so are the keys after these queries
      i64 seen = std::min(block.count, on_diagonal ? row + step : kWide);
      multiply<kPairs>(d_scores.at(row, 0), {block.key_rows, padded_size_}, d_queries.at(row, 0), std::min(step, rows - row),
                       padded_size_, words_in<kPairs>(seen));
    }
  }

  // On the diagonal, the queries start at the token of first_lane.
  void add_to_keys(const Block& block, const Queries& queries, i64 rows, i64 first_lane, i64 lanes, bool on_diagonal,
                   Scores scores) const {
    auto product = [&](Left a, const float* b, float* c, bool accumulate, i64 height, i64 words) {
      multiply<kPairs>(a, {b, kWide}, Output<float>{c, kWide, accumulate}, height, lanes, words);
    };
    product(queries.by_token, block.keys + first_lane, scores.weights, false, rows, size_words_);
    product(queries.d_out_by_token, block.values + first_lane, scores.d_scores, false, rows, size_words_);
    for (i64 row = 0; on_diagonal && row < std::min(rows, lanes); row++) {
      for (i64 lane = 0; lane < lanes; lane += kLanes) {
        float* cell = scores.weights + row * kWide + lane;
        store(cell, select(lane_index() <= int32_t(row - lane), load(cell), splat(-INFINITY)));
      }
    }
    i64 row = 0;
    for (; row + kAtOnce <= rows; row += kAtOnce) differentiate(queries, row, kAtOnce, lanes, scores);
    if (row < rows) differentiate(queries, row, rows - row, lanes, scores);
    product(queries.d_out_by_channel, scores.weights, block.d_values + first_lane, true, size_, words_in<kPairs>(rows));
    product(queries.by_channel, scores.d_scores, block.d_keys + first_lane, true, size_, words_in<kPairs>(rows));
  }

  // Scores become weights, and the weights' gradients those of the scores, as the words of right operands.
  NT_INLINE void differentiate(const Queries& queries, i64 row, i64 rows, i64 lanes, Scores scores) const {
    const float *log_sums = queries.log_sums + row, *deltas = queries.deltas + row, scale = scale_ * kLog2E;
    for (i64 lane = 0, cell = row * kWide; lane < lanes; lane += kLanes, cell += kLanes) {
      Vec weights[kAtOnce], d_scores[kAtOnce];
      NT_UNROLL for (int i = 0; i < kAtOnce; i++) {
        weights[i] = i < rows ? load(scores.weights + cell + i * kWide) * scale - log_sums[i] : splat(-INFINITY);
      }
      exp2_each<kPairs>(weights);
      NT_UNROLL for (int i = 0; i < kAtOnce; i++) {
        d_scores[i] = i < rows ? weights[i] * (load(scores.d_scores + cell + i * kWide) - deltas[i]) : Vec{};
        if (kPairs) store(scores.d_score_rows + cell + i * kWide, d_scores[i]);
      }
      store_words<kPairs>(scores.weights + row / kStep * kWide + lane, kWide, weights);
      store_words<kPairs>(scores.d_scores + row / kStep * kWide + lane, kWide, d_scores);
    }
  }

  const T *qkv_, *d_out_;
  const float* log_sums_;
  T* d_qkv_;
  float* deltas_ = nullptr;  // (heads, tokens): out . d_out
  i64 size_words_, block_floats_;
};

}  // namespace nt
