// Attention's forward pass: blocks of queries against strips of keys and values, with an online softmax.
#pragma once

#include "attention.h"

namespace nt::attention {

template <class Kernel, class T>
class Forward {
 public:
  // out (tokens, heads * head_size); log_sums (heads, tokens), in base 2, for backward.
  Forward(Shape shape, const T* qkv, T* out, float* log_sums)
      : layout_(shape), qkv_(qkv), out_(out), log_sums_(log_sums),
        block_floats_((layout_.head_words + layout_.head_size + 2) * kBlock) {}

  void run() const {
    constexpr i64 kTasksPerThread = 8;
    i64 all_blocks = layout_.heads * layout_.tokens / kBlock;
    i64 per_task = all_blocks / (kTasksPerThread * thread_count());
    per_task = std::clamp<i64>(per_task, 1, blocks_in_cache(block_floats_));
    std::vector<Task> tasks;
    for (i64 d = 0; d < layout_.documents; d++) {
      i64 start = layout_.boundaries[d], end = layout_.boundaries[d + 1];
      i64 blocks = ceil_div(end - start, kBlock) * layout_.group;
      for (i64 kv_head = 0; kv_head < layout_.kv_heads; kv_head++) {
        for (i64 last = blocks; last > 0; last -= per_task) {  // the longest first
          tasks.push_back({start, end, kv_head, std::max<i64>(0, last - per_task), last});
        }
      }
    }
    parallel(tasks.size(), [&](i64 task) { run_task(tasks[task]); });
  }

 private:
  struct Task {
    i64 start, end, kv_head;
    i64 first_block, end_block;  // counted by position, then by head of the group
  };

  struct Block {
    i64 head, first, count;
    float* queries;        // (head_words, kBlock)
    float* outputs;        // (head_size, kBlock), not yet divided by sums
    float *maxima, *sums;  // (kBlock): the softmax so far
  };

  void run_task(Task task) const {
    i64 count = task.end_block - task.first_block;
    float *memory, *key_buffer, *value_buffer, *scores;
    task_scratch.divide({{memory, count * block_floats_},
                         {key_buffer, layout_.strip_floats},
                         {value_buffer, layout_.strip_floats},
                         {scores, kStrip * kBlock}});
    Block blocks[kMaxBlocks];
    for (i64 i = 0; i < count; i++) blocks[i] = start_block(task, task.first_block + i, memory + i * block_floats_);

    i64 end = blocks[count - 1].first + blocks[count - 1].count;
    for (i64 strip = task.start; strip < end; strip += kStrip) {
      i64 height = std::min(kStrip, end - strip);
      const T* k = qkv_ + layout_.key(strip, task.kv_head);
      const T* v = qkv_ + layout_.value(strip, task.kv_head);
      LeftOperand keys = layout_.pack_strip(k, layout_.qkv_stride, height, key_buffer);
      LeftOperand values = layout_.pack_strip_transposed(v, layout_.qkv_stride, height, value_buffer);
      for (const Block* block = blocks; block < blocks + count; block++) {
        i64 before = std::min(height, block->first - strip);  // keys that every query of the block sees
        i64 lanes = round_up(block->count, kLanes);
        auto attend_from = [&](i64 row, i64 rows, i64 lane, i64 width) {
          bool is_first = strip + row == task.start, on_diagonal = row == before;
          LeftOperand some_values = values.at(0, row / Kernel::kPerWord);
          attend(*block, keys.at(row, 0), some_values, rows, lane, width, is_first, on_diagonal, scores);
        };
        if (before > 0) attend_from(0, before, 0, lanes);
        if (before < 0 || before == height) continue;  // its diagonal is in another strip
        for (i64 lane = 0; lane < lanes; lane += kDiagonalStep) {
          i64 visible = std::min(block->count, lane + kDiagonalStep);
          attend_from(before, visible, lane, std::min(kDiagonalStep, lanes - lane));
        }
      }
    }

    for (i64 i = 0; i < count; i++) finish_block(blocks[i]);
  }

  Block start_block(const Task& task, i64 number, float* memory) const {
    Block block;
    block.head = task.kv_head * layout_.group + number % layout_.group;
    block.first = task.start + number / layout_.group * kBlock;
    block.count = std::min(kBlock, task.end - block.first);
    block.queries = take_rows(memory, layout_.head_words);
    block.outputs = take_rows(memory, layout_.head_size);
    block.maxima = take_rows(memory, 1);
    block.sums = take_rows(memory, 1);
    layout_.pack_block(qkv_ + layout_.query(block.first, block.head), block.count, block.queries);
    return block;
  }

  void finish_block(const Block& block) const {
    auto normaliser = [&](i64 lane) { return 1.f / load(block.sums + lane); };
    T* out = out_ + layout_.output(block.first, block.head);
    layout_.store_block(block.outputs, block.count, normaliser, out, layout_.out_stride);
    float* log_sums = log_sums_ + block.head * layout_.tokens + block.first;
    for (i64 i = 0; i < block.count; i++) {
      log_sums[i] = block.maxima[i] * (layout_.scale * kLog2E) + std::log2(block.sums[i]);
    }
  }

  // Some keys and values, for some lanes of a block. On the diagonal, they start at the block's first token.
  void attend(Block block, LeftOperand keys, LeftOperand values, i64 rows, i64 first_lane, i64 lanes, bool is_first,
              bool on_diagonal, float* scores) const {
    RightOperand queries{block.queries + first_lane, kBlock};
    multiply<Kernel>(keys, queries, Output<float>{scores + first_lane, kBlock}, rows, lanes, layout_.head_words);
    i64 padded_rows = round_up(rows, kScoreRows), head_size = layout_.head_size;
    std::fill_n(scores + rows * kBlock, (padded_rows - rows) * kBlock, -INFINITY);

    for (i64 lane = first_lane; lane < first_lane + lanes; lane += kLanes) {
      float* column = scores + lane;
      for (i64 row = lane + 1; on_diagonal && row < rows; row++) {
        float* cell = column + row * kBlock;
        store(cell, select(lane_index() >= int32_t(row - lane), load(cell), splat(-INFINITY)));
      }
      Vec old_max = is_first ? splat(-INFINITY) : load(block.maxima + lane);
      Vec new_max = max(old_max, column_max(column, padded_rows));
      Vec sum = exponentiate(column, padded_rows, new_max);
      if (!is_first) {
        Vec rescale = exp2((old_max - new_max) * (layout_.scale * kLog2E));
        sum += load(block.sums + lane) * rescale;
        for (i64 i = 0; i < head_size; i++) {
          float* cell = block.outputs + i * kBlock + lane;
          store(cell, load(cell) * rescale);
        }
      }
      store(block.maxima + lane, new_max);
      store(block.sums + lane, sum);
    }

    Output<float> outputs{block.outputs + first_lane, kBlock, !is_first};
    multiply<Kernel>(values, {scores + first_lane, kBlock}, outputs, head_size, lanes, words_in<Kernel>(rows));
  }

  static NT_INLINE Vec column_max(const float* column, i64 rows) {
    Vec maxima[kScoreRows];
    NT_UNROLL for (int i = 0; i < kScoreRows; i++) maxima[i] = load(column + i * kBlock);
    for (i64 row = kScoreRows; row < rows; row += kScoreRows) {
      NT_UNROLL for (int i = 0; i < kScoreRows; i++) maxima[i] = max(maxima[i], load(column + (row + i) * kBlock));
    }
    NT_UNROLL for (int i = 1; i < kScoreRows; i++) maxima[0] = max(maxima[0], maxima[i]);
    return maxima[0];
  }

  // Scores become weights, as the words of a right operand. Returns their sum.
  NT_INLINE Vec exponentiate(float* column, i64 rows, Vec maximum) const {
    Vec sum{}, scale = splat(layout_.scale * kLog2E);
    for (i64 row = 0; row < rows; row += kScoreRows) {
      Vec weights[kScoreRows];
      NT_UNROLL for (int i = 0; i < kScoreRows; i++) weights[i] = (load(column + (row + i) * kBlock) - maximum) * scale;
      exp2_each<Layout<Kernel>::kRoundsToBf16>(weights);
      sum += (weights[0] + weights[1]) + (weights[2] + weights[3]);
      store_words<Kernel>(column + row / Kernel::kPerWord * kBlock, kBlock, weights);
    }
    return sum;
  }

  Layout<Kernel> layout_;
  const T* qkv_;
  T* out_;
  float* log_sums_;
  i64 block_floats_;
};

}  // namespace nt::attention
