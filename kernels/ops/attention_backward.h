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
    std::vector<Document> documents = divided_documents();
    std::vector<Task> tasks;
    for (const Document& document : documents) {
      for (i64 i = 0; i < kv_heads_ * document.shares; i++) tasks.push_back({&document, i / document.shares, i % document.shares});
    }
    const Document& last = documents.back();
    shared_scratch.divide({{deltas_, heads_ * tokens_}, {d_queries_, last.offset + last.shares * last.copy_size}});

    parallel_rows(tokens_, out_stride_, [&](i64 token) {
      for (i64 head = 0; head < heads_; head++) {
        i64 at = token * out_stride_ + head * size_;
        Vec sum{};
        each_vector(size_, [&](i64 i, i64 n) NT_LAMBDA { sum += load(out + at + i, n) * load(d_out_ + at + i, n); });
        deltas_[head * tokens_ + token] = sum_lanes(sum);
      }
    });
    parallel(tasks.size(), [&](i64 task) { run_task(tasks[task]); });
    parallel_rows(tokens_, out_stride_, [&](i64 token) {
      const Document& document = documents[std::upper_bound(boundaries_, boundaries_ + documents_, token) - boundaries_ - 1];
      for (i64 head = 0; head < heads_; head++) {
        const float* part = d_query(document, 0, head, token);
        T* to = d_qkv_ + query(token, head);
        each_vector(size_, [=, parts = document.shares, stride = document.copy_size, scale = scale_](i64 i, i64 n) NT_LAMBDA {
          store(to + i, sum_parts(part + i, parts, stride) * scale, n);
        });
      }
    });
  }

 private:
  static constexpr bool kPairs = kMultipliesPairs<T>;
  static constexpr i64 kStep = kPerWord<kPairs>;

  // Where documents and heads give too few tasks, several share a document's keys. Each then sums
  // its own copy of the queries' gradient, (heads, length, padded_size), from d_queries_[offset] on.
  struct Document {
    i64 start, end, shares, offset, copy_size;
  };

  struct Task {
    const Document* document;
    i64 kv_head, share;
  };

  struct Block {
    i64 first, count;
    float *keys, *values, *d_keys, *d_values;  // each (..., kWide)
    float* key_rows;                           // (words of kWide, padded_size)
  };

  struct Queries {
    Left by_token, by_channel, d_out_by_token, d_out_by_channel;
    const float *log_sums, *deltas;

    Queries from(i64 row) const {
      i64 word = row / kStep;
      return {by_token.at(row, 0), by_channel.at(0, word), d_out_by_token.at(row, 0), d_out_by_channel.at(0, word),
              log_sums + row, deltas + row};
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

  // The fewest shares of the longest document that keep the threads busy, counting the last round of tasks.
  i64 shares_of_longest(i64 longest) const {
    constexpr double kBusyEnough = 0.85;
    double tasks = 0;  // without sharing, each weighed against the longest
    for (i64 d = 0; d < documents_; d++) tasks += kv_heads_ * std::pow(double(length(d)) / longest, 2);
    i64 threads = thread_count(), places = threads;
    if (threads == 1) return 1;
    while (std::floor(places / tasks) * tasks < kBusyEnough * places) places += threads;
    return i64(places / tasks);
  }

  std::vector<Document> divided_documents() const {
    i64 longest = 1, offset = 0;
    for (i64 d = 0; d < documents_; d++) longest = std::max(longest, length(d));
    i64 most = shares_of_longest(longest);
    std::vector<Document> documents;
    for (i64 d = 0; d < documents_; d++) {
      i64 shares = std::min(ceil_div(most * length(d) * length(d), longest * longest), ceil_div(length(d), kWide));
      documents.push_back({boundaries_[d], boundaries_[d + 1], shares, offset, heads_ * length(d) * padded_size_});
      offset += shares * documents.back().copy_size;
    }
    return documents;
  }

  float* d_query(const Document& document, i64 share, i64 head, i64 token) const {
    i64 row = head * (document.end - document.start) + token - document.start;
    return d_queries_ + document.offset + share * document.copy_size + row * padded_size_;
  }

  void run_task(Task task) const {
    auto [start, end, shares, offset, copy_size] = *task.document;
    std::fill_n(d_query(*task.document, task.share, task.kv_head * group_, start), copy_size / kv_heads_, 0.f);
    Block blocks[kMostBlocks];
    i64 count = 0;
    for (i64 turn = 0;; turn++) {  // early keys meet the most queries, so blocks are dealt back and forth
      i64 first = start + (turn * shares + (turn % 2 ? shares - 1 - task.share : task.share)) * kWide;
      if (first >= end) break;
      blocks[count].first = first;
      blocks[count].count = std::min(kWide, end - first);
      if (++count == blocks_in_cache(block_floats_)) run_blocks(task, blocks, std::exchange(count, 0));
    }
    if (count) run_blocks(task, blocks, count);
  }

  void run_blocks(Task task, Block* blocks, i64 count) const {
    i64 end = task.document->end, kv_head = task.kv_head;
    float *next, *strips, *weights, *d_scores, *d_score_rows;
    task_scratch.divide({{next, count * block_floats_}, {strips, 4 * strip_floats_}, {weights, kStrip * kWide},
                         {d_scores, kStrip * kWide}, {d_score_rows, kStrip * kWide / 2}});
    Scores scores{weights, d_scores, reinterpret_cast<bf16*>(d_score_rows)};
    for (Block* block = blocks; block < blocks + count; block++) {
      block->keys = take_rows(next, size_words_);
      block->values = take_rows(next, size_words_);
      block->key_rows = take_rows(next, padded_size_ / kStep);
      std::fill_n(block->d_keys = take_rows(next, size_), size_ * kWide, 0.f);
      std::fill_n(block->d_values = take_rows(next, size_), size_ * kWide, 0.f);
      const T *k = qkv_ + key(block->first, kv_head), *v = qkv_ + value(block->first, kv_head);
      pack_transposed<kPairs>(k, qkv_stride_, block->count, size_, block->keys, kWide);
      pack_transposed<kPairs>(v, qkv_stride_, block->count, size_, block->values, kWide);
      pack_columns<kPairs>(k, qkv_stride_, block->count, size_, block->key_rows, padded_size_);
    }

    for (i64 head = kv_head * group_; head < (kv_head + 1) * group_; head++) {
      for (i64 strip = blocks[0].first; strip < end; strip += kStrip) {
        i64 height = std::min(kStrip, end - strip);
        Queries queries = packed(head, strip, height, strips);
        Output<float> d_strip{d_query(*task.document, task.share, head, strip), padded_size_, true};
        for (const Block* block = blocks; block < blocks + count; block++) {
          for (i64 at = std::max<i64>(0, block->first - strip), rows; at < height; at += rows) {
            bool on_diagonal = strip + at == block->first;
            rows = std::min(on_diagonal ? kWide : kStrip, height - at);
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
    i64 masked_rows = on_diagonal ? std::min(rows, lanes) : 0;
    for (i64 row = 0; row < masked_rows; row++) {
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
  float* d_queries_ = nullptr;
  i64 size_words_, block_floats_;
};

}  // namespace nt
