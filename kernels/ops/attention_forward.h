// Attention's forward pass: blocks of queries meet strips of keys and values.
#pragma once

#include "attention.h"

namespace nt {

template <class T>
class AttentionForward : Attention {
 public:
  // out (tokens, heads * head_size); log_sums (heads, tokens), in base 2, for backward.
  AttentionForward(AttentionShape shape, const T* qkv, T* out, float* log_sums)
      : Attention(shape), qkv_(qkv), out_(out), log_sums_(log_sums), size_words_(words_in<kPairs>(size_)),
        block_floats_((size_words_ + size_ + 2) * kWide) {}

  void run() const {
    i64 plenty = heads_ * tokens_ / kWide / (8 * thread_count());
    i64 span = std::clamp<i64>(plenty, 1, blocks_in_cache(block_floats_));
    std::vector<Task> tasks;
    for (i64 d = 0; d < documents_; d++) {
      i64 start = boundaries_[d], end = boundaries_[d + 1], blocks = ceil_div(end - start, kWide) * group_;
      for (i64 kv_head = 0; kv_head < kv_heads_; kv_head++) {
        for (i64 last = blocks; last > 0; last -= span) {  // the longest first
          tasks.push_back({start, end, kv_head, std::max<i64>(0, last - span), last});
        }
      }
    }
    parallel(tasks.size(), [&](i64 task) { run_task(tasks[task]); });
  }

 private:
  static constexpr bool kPairs = kMultipliesPairs<T>;
  static constexpr i64 kStep = kPerWord<kPairs>;

  struct Task {
    i64 start, end, kv_head;
    i64 first_block, end_block;  // counted by position, then by head of the group
  };

  struct Block {
    i64 head, first, count;
    float *queries, *mixed, *tops, *sums;  // each (..., kWide)
  };

  void run_task(Task task) const {
    i64 count = task.end_block - task.first_block;
    float *next, *key_buffer, *value_buffer, *scores;
    task_scratch.divide({{next, count * block_floats_}, {key_buffer, strip_floats_}, {value_buffer, strip_floats_},
                         {scores, kStrip * kWide}});
    Block blocks[kMostBlocks];
    for (i64 i = 0; i < count; i++) {
      i64 number = task.first_block + i, first = task.start + number / group_ * kWide;
      Block& block = blocks[i] = {task.kv_head * group_ + number % group_, first, std::min(kWide, task.end - first),
                                  take_rows(next, size_words_), take_rows(next, size_), take_rows(next, 1), take_rows(next, 1)};
      pack_transposed<kPairs>(qkv_ + query(first, block.head), qkv_stride_, block.count, size_, block.queries, kWide);
    }

    i64 end = blocks[count - 1].first + blocks[count - 1].count;
    for (i64 strip = task.start; strip < end; strip += kStrip) {
      i64 height = std::min(kStrip, end - strip);
      Left keys = by_token(qkv_ + key(strip, task.kv_head), qkv_stride_, height, key_buffer);
      Left values = by_channel(qkv_ + value(strip, task.kv_head), qkv_stride_, height, value_buffer);
      for (const Block* block = blocks; block < blocks + count; block++) {
        i64 before = std::min(height, block->first - strip), lanes = round_up(block->count, kLanes);
        auto meet = [&](i64 at, i64 rows, i64 lane, i64 width) {
          attend(*block, keys.at(at, 0), values.at(0, at / kStep), rows, lane, width, strip + at == task.start,
                 at == before, scores);
        };
        if (before > 0) meet(0, before, 0, lanes);
        if (before < 0 || before == height) continue;  // its diagonal is in another strip
        for (i64 lane = 0; lane < lanes; lane += kNarrow) {
          meet(before, std::min(block->count, lane + kNarrow), lane, std::min(kNarrow, lanes - lane));
        }
      }
    }

    for (const Block* block = blocks; block < blocks + count; block++) {
      auto normaliser = [&](i64 lane) { return 1.f / load(block->sums + lane); };
      T* out = out_ + block->first * out_stride_ + block->head * size_;
      store_transposed(block->mixed, block->count, normaliser, out, out_stride_);
      float* log_sums = log_sums_ + block->head * tokens_ + block->first;
      for (i64 i = 0; i < block->count; i++) log_sums[i] = block->tops[i] * (scale_ * kLog2E) + std::log2(block->sums[i]);
    }
  }

  // Some keys and values, for some lanes of a block. On the diagonal, they start at the block's first token.
  void attend(Block block, Left keys, Left values, i64 rows, i64 first_lane, i64 lanes, bool is_first, bool on_diagonal,
              float* scores) const {
    multiply<kPairs>(keys, {block.queries + first_lane, kWide}, Output<float>{scores + first_lane, kWide}, rows, lanes,
                     size_words_);
    i64 padded_rows = round_up(rows, kAtOnce), size = size_;
    std::fill_n(scores + rows * kWide, (padded_rows - rows) * kWide, -INFINITY);
    for (i64 lane = first_lane; lane < first_lane + lanes; lane += kLanes) {
      float* column = scores + lane;
      for (i64 row = lane + 1; on_diagonal && row < rows; row++) {
        store(column + row * kWide, select(lane_index() >= int32_t(row - lane), load(column + row * kWide), splat(-INFINITY)));
      }
      Vec old_top = is_first ? splat(-INFINITY) : load(block.tops + lane);
      Vec top = max(old_top, highest(column, padded_rows));
      Vec sum = exponentiate(column, padded_rows, top);
      if (!is_first) {
        Vec fade = exp2((old_top - top) * (scale_ * kLog2E));
        sum += load(block.sums + lane) * fade;
        for (i64 i = 0; i < size; i++) store(block.mixed + i * kWide + lane, load(block.mixed + i * kWide + lane) * fade);
      }
      store(block.tops + lane, top);
      store(block.sums + lane, sum);
    }
    multiply<kPairs>(values, {scores + first_lane, kWide}, Output<float>{block.mixed + first_lane, kWide, !is_first}, size,
                     lanes, words_in<kPairs>(rows));
  }

  static Vec highest(const float* column, i64 rows) {
    Vec tops[kAtOnce];
    NT_UNROLL for (int i = 0; i < kAtOnce; i++) tops[i] = load(column + i * kWide);
    for (i64 row = kAtOnce; row < rows; row += kAtOnce) {
      NT_UNROLL for (int i = 0; i < kAtOnce; i++) tops[i] = max(tops[i], load(column + (row + i) * kWide));
    }
    NT_UNROLL for (int i = 1; i < kAtOnce; i++) tops[0] = max(tops[0], tops[i]);
    return tops[0];
  }

  // Scores become weights, as the words of a right operand. Returns their sum.
  Vec exponentiate(float* column, i64 rows, Vec top) const {
    Vec sum{}, scale = splat(scale_ * kLog2E);
    for (i64 row = 0; row < rows; row += kAtOnce) {
      Vec weights[kAtOnce];
      NT_UNROLL for (int i = 0; i < kAtOnce; i++) weights[i] = (load(column + (row + i) * kWide) - top) * scale;
      exp2_each<kPairs>(weights);
      sum += (weights[0] + weights[1]) + (weights[2] + weights[3]);
      store_words<kPairs>(column + row / kStep * kWide, kWide, weights);
    }
    return sum;
  }

  const T* qkv_;
  T* out_;
  float* log_sums_;
  i64 size_words_, block_floats_;
};

}  // namespace nt
