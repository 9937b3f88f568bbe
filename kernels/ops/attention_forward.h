// Attention's forward pass: blocks of queries against strips of keys and values, with an online softmax.
#pragma once

#include "attention.h"

namespace nt::attention {

template <class Kernel, class T>
class Forward {
 public:
  // out (queries, heads * head_size); log_sums (heads, queries), in base 2, for backward.
  Forward(Shape shape, const T* q, const T* qkv, T* out, float* log_sums)
      : layout_(shape), forest_(shape.forest()), q_(q), qkv_(qkv), out_(out), log_sums_(log_sums),
        block_floats_((layout_.head_words + layout_.head_rows + 2) * kBlock) {}

  void run() const {
    constexpr i64 kTasksPerThread = 8;
    i64 all_blocks = layout_.heads * layout_.queries / kBlock;
    i64 per_task = all_blocks / (kTasksPerThread * thread_count());
    per_task = std::clamp<i64>(per_task, 1, blocks_in_cache(block_floats_));
    std::vector<Task> tasks;
    for (const Tree& tree : forest_.trees) {
      i64 blocks = ceil_div(tree.queries(), kBlock) * layout_.group;
      for (i64 kv_head = 0; kv_head < layout_.kv_heads; kv_head++) {
        for (i64 last = blocks; last > 0; last -= per_task) {  // the longest first
          tasks.push_back({&tree, kv_head, std::max<i64>(0, last - per_task), last});
        }
      }
    }
    parallel(tasks.size(), [&](i64 task) { run_task(tasks[task]); });
  }

 private:
  struct Task {
    const Tree* tree;
    i64 kv_head;
    i64 first_block, end_block;  // counted by position, then by head of the group
  };

  struct Block {
    i64 head, first, count;  // of the queries
    float* queries;          // (head_words, kBlock)
    float* outputs;          // (head_size, kBlock), not yet divided by sums
    float *maxima, *sums;    // (kBlock): the softmax so far
    int32_t tokens[kBlock];  // the last one repeats after `count`
    int32_t positions[kBlock];
  };

  struct Strip {
    const Tree* tree;
    i64 first, count;
    LeftOperand keys, values;

    // `row` starts a chunk.
    Strip part(i64 row, i64 rows) const {
      return {tree, first + row, rows, keys.at(row, 0), values.at(0, row / Kernel::kPerWord)};
    }
  };

  void run_task(Task task) const {
    const Tree& tree = *task.tree;
    i64 count = task.end_block - task.first_block;
    float *memory, *key_buffer, *value_buffer, *scores;
    task_scratch.divide({{memory, count * block_floats_},
                         {key_buffer, layout_.strip_floats},
                         {value_buffer, layout_.strip_floats},
                         {scores, kStrip * kBlock}});
    [[maybe_unused]] typename Kernel::InUse in_use;
    Block blocks[kMaxBlocks];
    for (i64 i = 0; i < count; i++) start_block(blocks[i], task, task.first_block + i, memory + i * block_floats_);

    i64 first_token = blocks[0].tokens[0], end = blocks[count - 1].tokens[kBlock - 1] + 1;
    for (i64 first = tree.start; first < end; first += kStrip) {
      i64 height = std::min(kStrip, end - first);
      const Reach* reach = forest_.reach(tree, first);
      while (height && reach[(height - 1) / kChunk].any <= first_token) height = round_down(height - 1, kChunk);
      if (!height) continue;  // other branches' keys, or those before the window
      const T* k = qkv_ + layout_.key(first, task.kv_head);
      const T* v = qkv_ + layout_.value(first, task.kv_head);
      Strip strip{&tree, first, height, layout_.pack_strip(k, layout_.qkv_stride, height, key_buffer),
                  layout_.pack_strip_transposed(v, layout_.qkv_stride, height, value_buffer)};
      for (i64 i = 0; i < count; i++) attend_strip(blocks[i], strip, scores);
    }

    for (i64 i = 0; i < count; i++) finish_block(blocks[i]);
  }

  void start_block(Block& block, const Task& task, i64 number, float* memory) const {
    block.head = task.kv_head * layout_.group + number % layout_.group;
    block.first = task.tree->first_query + number / layout_.group * kBlock;
    block.count = std::min(kBlock, task.tree->end_query - block.first);
    block.queries = take_rows(memory, layout_.head_words);
    block.outputs = take_rows(memory, layout_.head_rows);
    block.maxima = take_rows(memory, 1);
    block.sums = take_rows(memory, 1);
    for (i64 i = 0; i < kBlock; i++) {
      i64 query = block.first + std::min(i, block.count - 1);
      block.tokens[i] = forest_.query_tokens[query];
      block.positions[i] = forest_.query_positions[query];
    }
    if (layout_.window) {  // the first keys that it meets may all be hidden
      std::fill_n(block.outputs, layout_.head_rows * kBlock, 0.f);
      std::fill_n(block.maxima, kBlock, -1e30f);
      std::fill_n(block.sums, kBlock, 0.f);
    }
    layout_.pack_block(q_ + layout_.query(block.first, block.head), layout_.q_stride, block.count, block.queries);
  }

  void finish_block(const Block& block) const {
    auto normaliser = [&](i64 lane) { return 1.f / load(block.sums + lane); };
    T* out = out_ + layout_.output(block.first, block.head);
    layout_.store_block(block.outputs, block.count, normaliser, out, layout_.out_stride);
    float* log_sums = log_sums_ + block.head * layout_.queries + block.first;
    for (i64 i = 0; i < block.count; i++) {
      log_sums[i] = block.maxima[i] * (layout_.scale * kLog2E) + std::log2(block.sums[i]);
    }
  }

  void attend_strip(const Block& block, const Strip& strip, float* scores) const {
    i64 lanes = round_up(block.count, kLanes), first_token = block.tokens[0];
    i64 before = std::min(strip.count, round_down(std::max<i64>(0, first_token - strip.first), kChunk));

    // Keys before the block: each run of chunks that holds ancestors, for all lanes at once.
    const Reach* reach = forest_.reach(*strip.tree, strip.first);
    for (i64 row = 0; row < before; row += kChunk) {
      i64 first_row = row;
      while (row < before && reach[row / kChunk].any > first_token) row += kChunk;
      if (row > first_row) attend(block, strip.part(first_row, std::min(row, before) - first_row), 0, lanes, scores);
    }

    // The diagonal: a few lanes at a time, each from the first chunk that they see up to their own last token.
    constexpr i64 kStep = Kernel::kIsUnit ? 2 * kChunk : kChunk;
    for (i64 lane = 0; lane < lanes; lane += kStep) {
      i64 row = before, end = std::min(strip.count, block.tokens[lane + kStep - 1] + 1 - strip.first);
      while (row < end && reach[row / kChunk].any <= block.tokens[lane]) row += kChunk;
      if (end > row) attend(block, strip.part(row, end - row), lane, std::min(kStep, lanes - lane), scores);
    }
  }

  // Hides later keys, those of other branches and those before the window from one vector of queries.
  NT_INLINE void mask(float* column, const Strip& strip, const int32_t* tokens, Ints position) const {
    const Reach* reach = forest_.reach(*strip.tree, strip.first);
    Ints token = load(tokens);
    for (i64 chunk = 0; chunk < strip.count; chunk += kChunk, reach++) {
      i64 end = std::min(strip.count, chunk + kChunk);
      if (strip.first + end - 1 <= tokens[0] && reach->all > tokens[kLanes - 1]) continue;
      for (i64 row = chunk; row < end; row++) {
        int32_t key = strip.first + row;
        float* cell = column + row * kBlock;
        Ints sees = (token >= key) & (token < forest_.ends[key]) & (position < forest_.horizons[key]);
        store(cell, select(sees, load(cell), splat(-INFINITY)));
      }
    }
  }

  // Some keys and values, for some lanes of a block. Without a window, every query sees the tree's first key.
  void attend(const Block& block, const Strip& strip, i64 first_lane, i64 lanes, float* scores) const {
    i64 rows = strip.count;
    bool is_first = !layout_.window && strip.first == strip.tree->start;
    RightOperand queries{block.queries + first_lane, kBlock};
    multiply<Kernel>(strip.keys, queries, Output<float>{scores + first_lane, kBlock}, rows, lanes, layout_.head_words);
    layout_.cap_scores(scores + first_lane, rows, lanes);
    i64 padded_rows = round_up(rows, kScoreRows), head_size = layout_.head_size;
    std::fill_n(scores + rows * kBlock, (padded_rows - rows) * kBlock, -INFINITY);

    for (i64 lane = first_lane; lane < first_lane + lanes; lane += kLanes) {
      float* column = scores + lane;
      mask(column, strip, block.tokens + lane, load(block.positions + lane));
      Vec old_max = is_first ? splat(-INFINITY) : load(block.maxima + lane);
      Vec new_max = max(old_max, column_max(column, padded_rows));
      Vec sum = exponentiate(column, padded_rows, new_max);
      if (!is_first) {
        Vec rescale = exp2((old_max - new_max) * (layout_.scale * kLog2E));
        sum += load(block.sums + lane) * rescale;
        float* cell = block.outputs + lane;
        for (i64 i = 0; i < head_size; i++, cell += kBlock) store(cell, load(cell) * rescale);
      }
      store(block.maxima + lane, new_max);
      store(block.sums + lane, sum);
    }

    Output<float> outputs{block.outputs + first_lane, kBlock, !is_first};
    multiply<Kernel>(strip.values, {scores + first_lane, kBlock}, outputs, layout_.head_rows, lanes,
                     words_in<Kernel>(rows));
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
  Forest forest_;
  const T *q_, *qkv_;
  T* out_;
  float* log_sums_;
  i64 block_floats_;
};

}  // namespace nt::attention
