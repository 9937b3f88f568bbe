// Attention's backward pass: blocks of keys and values against strips of queries.
#pragma once

#include "attention_tasks.h"

namespace nt::attention {

template <class Kernel, class T>
class Backward {
 public:
  // d_q is to d_qkv as q is to qkv.
  Backward(Shape shape, const T* q, const T* qkv, const float* log_sums, const T* d_out, T* d_q, T* d_qkv)
      : layout_(shape), forest_(shape.forest()), q_(q), qkv_(qkv), d_out_(d_out), log_sums_(log_sums),
        d_q_(d_q), d_qkv_(d_qkv),
        block_floats_((2 * layout_.head_words + 2 * layout_.head_rows + key_rows_height()) * kBlock) {}

  void run(const T* out) {
    std::vector<Division> divisions = divide(forest_, layout_.kv_heads, layout_.group);
    std::vector<Task> tasks;
    i64 query_partials = 0, key_partials = 0;
    for (const Division& division : divisions) {
      for (i64 kv_head = 0; kv_head < layout_.kv_heads; kv_head++) {
        for (i64 part = 0; part < division.key_parts * division.query_parts; part++) {
          tasks.push_back({&division, kv_head, part % division.key_parts, part / division.key_parts});
        }
      }
      query_partials += division.key_parts * division.tree->queries();
      if (division.query_parts > 1) key_partials += division.query_parts * division.tree->length();
    }
    shared_scratch.divide({{deltas_, layout_.heads * layout_.queries},
                           {d_queries_, query_partials * layout_.heads * layout_.padded_size},
                           {d_keys_, key_partials * key_stride()}});
    auto division_of = [&](i64 token) -> const Division& {
      auto is_before = [=](const Division& division) { return division.tree->end <= token; };
      return *std::partition_point(divisions.begin(), divisions.end(), is_before);
    };

    parallel_rows(layout_.queries, layout_.out_stride, [&](i64 query) { compute_deltas(out, query); });
    parallel(tasks.size(), [&](i64 task) { run_task(tasks[task]); });
    parallel_rows(layout_.queries, layout_.out_stride, [&](i64 query) {
      reduce_d_queries(division_of(forest_.query_tokens[query]), query);
    });
    if (!key_partials) return;
    parallel_rows(layout_.tokens, layout_.out_stride, [&](i64 token) { reduce_d_keys(division_of(token), token); });
  }

 private:
  // A word of one value serves a product along either axis. Wider ones are packed once for each.
  static constexpr bool kPacksBothWays = Kernel::kPerWord > 1;

  struct Task {
    const Division* division;
    i64 kv_head, key_part, query_part;
  };

  struct Block {
    i64 first, count;
    Range queries;
    const Reach* reach;
    float *keys, *values;      // (head_words, kBlock)
    float *d_keys, *d_values;  // (head_size, kBlock)
    float* key_rows;           // (words of kBlock, padded_size)
  };

  struct Strip {
    LeftOperand queries, queries_transposed, d_out, d_out_transposed;
    const float *log_sums, *deltas;
    const int32_t *tokens, *positions;

    Strip from(i64 row) const {
      i64 word = row / Kernel::kPerWord;
      return {queries.at(row, 0), queries_transposed.at(0, word), d_out.at(row, 0), d_out_transposed.at(0, word),
              log_sums + row, deltas + row, tokens + row, positions + row};
    }
  };

  struct Scores {  // each (rows, kBlock)
    float *weights, *d_scores;
    typename Kernel::Operand* d_score_rows;  // if kPacksBothWays, d_scores with words along the keys

    Scores at(i64 row, i64 lane) const {
      i64 cell = row * kBlock + lane;
      return {weights + cell, d_scores + cell, d_score_rows + cell};
    }
  };

  // The size of Block::key_rows, in rows of kBlock floats.
  i64 key_rows_height() const { return layout_.padded_size / Kernel::kPerWord; }

  // A tree's partial gradients of the queries are (key_parts, heads, queries, padded_size).
  float* d_query(const Division& division, i64 part, i64 head, i64 query) const {
    const Tree& tree = *division.tree;
    i64 row = (part * layout_.heads + head) * tree.queries() + query - tree.first_query;
    return d_queries_ + (division.d_queries * layout_.heads + row) * layout_.padded_size;
  }

  // Those of its keys and values are (query_parts, length, 2 * kv_heads, padded_size).
  i64 key_stride() const { return 2 * layout_.kv_heads * layout_.padded_size; }

  float* d_key(const Division& division, i64 part, i64 kv_head, i64 token) const {
    i64 row = division.d_keys + part * division.tree->length() + token - division.tree->start;
    return d_keys_ + row * key_stride() + kv_head * layout_.padded_size;
  }

  void compute_deltas(const T* out, i64 query) const {
    for (i64 head = 0; head < layout_.heads; head++) {
      i64 at = layout_.output(query, head);
      Vec sum{};
      each_vector(layout_.head_size, [&](i64 i, i64 n) NT_LAMBDA {
        sum += load(out + at + i, n) * load(d_out_ + at + i, n);
      });
      deltas_[head * layout_.queries + query] = sum_lanes(sum);
    }
  }

  void reduce_d_queries(const Division& division, i64 query) const {
    i64 head_stride = division.tree->queries() * layout_.padded_size;
    i64 parts = division.key_parts, part_stride = layout_.heads * head_stride;
    const float* partials = d_query(division, 0, 0, query);
    float scale = layout_.scale;
    for (i64 head = 0; head < layout_.heads; head++, partials += head_stride) {
      T* d_q = d_q_ + layout_.query(query, head);
      each_vector(layout_.head_size, [=](i64 i, i64 n) NT_LAMBDA {
        store(d_q + i, sum_parts(partials + i, parts, part_stride) * scale, n);
      });
    }
  }

  void reduce_d_keys(const Division& division, i64 token) const {
    if (division.query_parts == 1) return;
    for (i64 head = 0; head < 2 * layout_.kv_heads; head++) {  // the values follow the keys
      const float* partials = d_key(division, 0, head, token);
      T* d_k = d_qkv_ + layout_.key(token, head);
      each_vector(layout_.head_size, [&](i64 i, i64 n) NT_LAMBDA {
        store(d_k + i, sum_parts(partials + i, division.query_parts, division.tree->length() * key_stride()), n);
      });
    }
  }

  // Calls body(head, first, end) for the task's strips, as far as they hold queries from `first` to `end`.
  template <class Body>
  void each_strip(Task task, i64 first, i64 end, Body body) const {
    const Tree& tree = *task.division->tree;
    for (i64 member = 0; member < layout_.group; member++) {
      for (i64 strip = (first - tree.first_query) / kStrip; tree.first_query + strip * kStrip < end; strip++) {
        if ((strip * layout_.group + member) % task.division->query_parts != task.query_part) continue;
        i64 start = tree.first_query + strip * kStrip;
        body(task.kv_head * layout_.group + member, std::max(first, start), std::min(end, start + kStrip));
      }
    }
  }

  void run_task(Task task) const {
    const Division& division = *task.division;
    const Tree& tree = *division.tree;
    each_strip(task, tree.first_query, tree.end_query, [&](i64 head, i64 first, i64 end) {
      std::fill_n(d_query(division, task.key_part, head, first), (end - first) * layout_.padded_size, 0.f);
    });
    [[maybe_unused]] typename Kernel::InUse in_use;
    Block blocks[kMaxBlocks];
    i64 count = 0;
    for (i64 round = 0;; round++) {
      // Early keys are seen by the most queries, so blocks are dealt back and forth.
      i64 place = round % 2 ? division.key_parts - 1 - task.key_part : task.key_part;
      i64 first = tree.start + (round * division.key_parts + place) * kBlock;
      if (first >= tree.end) break;
      blocks[count].first = first;
      blocks[count].count = std::min(kBlock, tree.end - first);
      count++;
      if (count == blocks_in_cache(block_floats_)) {
        run_blocks(task, blocks, count);
        count = 0;
      }
    }
    if (count) run_blocks(task, blocks, count);
  }

  void run_blocks(Task task, Block* blocks, i64 count) const {
    float *memory, *strip_buffer, *weights, *d_scores, *d_score_rows;
    task_scratch.divide({{memory, count * block_floats_},
                         {strip_buffer, 4 * layout_.strip_floats},
                         {weights, kStrip * kBlock},
                         {d_scores, kStrip * kBlock},
                         {d_score_rows, kStrip * kBlock / Kernel::kPerWord}});
    Scores scores{weights, d_scores, reinterpret_cast<typename Kernel::Operand*>(d_score_rows)};
    i64 end_query = 0;
    for (i64 i = 0; i < count; i++) {
      start_block(blocks[i], task, memory + i * block_floats_);
      end_query = std::max(end_query, blocks[i].queries.end());
    }

    each_strip(task, blocks[0].queries.first, end_query, [&](i64 head, i64 first, i64 end) {
      auto meets = [=](const Block& block) { return block.queries.first < end && block.queries.end() > first; };
      if (end == first || std::none_of(blocks, blocks + count, meets)) return;
      Strip strip = pack_strip(head, first, end - first, strip_buffer);
      Output<float> d_queries{d_query(*task.division, task.key_part, head, first), layout_.padded_size, true};
      for (const Block* block = blocks; block < blocks + count; block++) {
        i64 row = round_down(std::max<i64>(0, block->queries.first - first), Kernel::kPerWord);
        i64 end_row = std::min(end, block->queries.end()) - first;
        while (row < end_row) {
          bool on_diagonal = !Kernel::kIsUnit && !layout_.wanted && first + row == block->first;
          i64 rows = std::min(on_diagonal ? kBlock : kStrip, end_row - row);
          add_gradients(*block, strip.from(row), rows, on_diagonal, scores, d_queries.at(row, 0));
          row += rows;
        }
      }
    });

    for (i64 i = 0; i < count; i++) finish_block(blocks[i], task);
  }

  void start_block(Block& block, Task task, float* memory) const {
    block.queries = queries_of(forest_, *task.division->tree, block.first, block.count);
    block.reach = forest_.reach(*task.division->tree, block.first);
    block.keys = take_rows(memory, layout_.head_words);
    block.values = take_rows(memory, layout_.head_words);
    block.key_rows = take_rows(memory, key_rows_height());
    block.d_keys = take_rows(memory, layout_.head_rows);
    block.d_values = take_rows(memory, layout_.head_rows);
    std::fill_n(block.d_keys, layout_.head_rows * kBlock, 0.f);
    std::fill_n(block.d_values, layout_.head_rows * kBlock, 0.f);
    const T* k = qkv_ + layout_.key(block.first, task.kv_head);
    const T* v = qkv_ + layout_.value(block.first, task.kv_head);
    layout_.pack_block(k, layout_.qkv_stride, block.count, block.keys);
    layout_.pack_block(v, layout_.qkv_stride, block.count, block.values);
    pack_columns<Kernel>(k, layout_.qkv_stride, block.count, layout_.head_size, block.key_rows, layout_.padded_size);
  }

  void finish_block(const Block& block, Task task) const {
    auto store_head = [&](const float* gradient, float factor, i64 head) {
      auto factors = [=](i64) { return splat(factor); };
      if (task.division->query_parts > 1) {
        float* partial = d_key(*task.division, task.query_part, head, block.first);
        layout_.store_block(gradient, block.count, factors, partial, key_stride());
      } else {
        T* whole = d_qkv_ + layout_.key(block.first, head);
        layout_.store_block(gradient, block.count, factors, whole, layout_.qkv_stride);
      }
    };
    store_head(block.d_keys, layout_.scale, task.kv_head);
    store_head(block.d_values, 1, layout_.kv_heads + task.kv_head);
  }

  Strip pack_strip(i64 head, i64 first, i64 count, float* buffer) const {
    const T* q = q_ + layout_.query(first, head);
    const T* d_out = d_out_ + layout_.output(first, head);
    i64 size = layout_.strip_floats;
    Strip strip;
    strip.queries = layout_.pack_strip(q, layout_.q_stride, count, buffer);
    strip.d_out = layout_.pack_strip(d_out, layout_.out_stride, count, buffer + size);
    if constexpr (kPacksBothWays) {
      strip.queries_transposed = layout_.pack_strip_transposed(q, layout_.q_stride, count, buffer + 2 * size);
      strip.d_out_transposed = layout_.pack_strip_transposed(d_out, layout_.out_stride, count, buffer + 3 * size);
    } else {
      strip.queries_transposed = {strip.queries.words, 1, strip.queries.row_stride};
      strip.d_out_transposed = {strip.d_out.words, 1, strip.d_out.row_stride};
    }
    strip.log_sums = log_sums_ + head * layout_.queries + first;
    strip.deltas = deltas_ + head * layout_.queries + first;
    strip.tokens = &forest_.query_tokens[first];
    strip.positions = &forest_.query_positions[first];
    return strip;
  }

  // What a block and the first rows of a strip add to the gradients of keys, values and queries.
  // On the diagonal, those rows are the block's own tokens. A matrix unit gains nothing by the small steps there.
  void add_gradients(const Block& block, const Strip& strip, i64 rows, bool on_diagonal, Scores scores,
                     Output<float> d_queries) const {
    i64 keys = block.count;  // without the last chunks, if their branches have ended
    while (keys && block.reach[(keys - 1) / kChunk].any <= strip.tokens[0]) keys = round_down(keys - 1, kChunk);
    if (!keys) return;
    i64 lanes = round_up(keys, kLanes);
    auto rows_reached = [&](i64 lane) {
      return std::lower_bound(strip.tokens, strip.tokens + rows, block.reach[lane / kChunk].any) - strip.tokens;
    };
    // Each chunk skips the queries before it and those after its branches. Chunks that skip the same go together.
    for (i64 lane = 0, end_lane; lane < lanes; lane = end_lane) {
      i64 first = on_diagonal ? lane : 0, end = rows_reached(lane);
      end_lane = lane + kChunk;
      while (!on_diagonal && end_lane < lanes && rows_reached(end_lane) == end) end_lane += kChunk;
      i64 width = std::min(end_lane, lanes) - lane;
      if (end > first) {
        add_key_value_gradients(block, strip.from(first), end - first, lane, width, scores.at(first, lane));
      }
      for (i64 row = std::max(first, end); row < rows; row++) {
        if (kPacksBothWays) std::fill_n(scores.at(row, lane).d_score_rows, width, typename Kernel::Operand{});
        else std::fill_n(scores.at(row, lane).d_scores, width, 0.f);
      }
    }

    float* d_score_words = kPacksBothWays ? reinterpret_cast<float*>(scores.d_score_rows) : scores.d_scores;
    LeftOperand d_scores{d_score_words, kBlock / Kernel::kPerWord, 1};
    i64 row_step = on_diagonal ? kChunk : rows;
    for (i64 row = 0; row < rows; row += row_step) {  // and so are the keys after these queries
      i64 height = std::min(row_step, rows - row);
      i64 visible = std::min(keys, on_diagonal ? row + row_step : kBlock);
      multiply<Kernel>(d_scores.at(row, 0), {block.key_rows, layout_.padded_size}, d_queries.at(row, 0), height,
                       layout_.padded_size, words_in<Kernel>(visible));
    }
  }

  // Hides one vector of keys from the first rows, which come before them, and the last, which are of other branches
  // or past the window.
  NT_INLINE void mask(float* column, const Block& block, i64 lane, const Strip& strip, i64 rows) const {
    const int32_t* tokens = strip.tokens;
    int32_t first_key = block.first + lane, all = block.reach[lane / kChunk].all;
    Ints keys = lane_index() + first_key, ends = load(forest_.ends + first_key, block.count - lane);
    Ints horizons = load(forest_.horizons.data() + first_key, block.count - lane);
    auto mask_row = [&](i64 row) NT_LAMBDA {
      float* cell = column + row * kBlock;
      Ints sees = (keys <= tokens[row]) & (ends > tokens[row]) & (horizons > strip.positions[row]);
      store(cell, select(sees, load(cell), splat(-INFINITY)));
    };
    i64 row = 0;
    for (; row < rows && tokens[row] < first_key + kLanes - 1; row++) mask_row(row);
    for (i64 last = rows - 1; last >= row && tokens[last] >= all; last--) mask_row(last);
  }

  void add_key_value_gradients(const Block& block, const Strip& strip, i64 rows, i64 first_lane, i64 lanes,
                               Scores scores) const {
    auto product = [&](LeftOperand a, const float* b, float* c, bool accumulate, i64 height, i64 words) {
      multiply<Kernel>(a, {b, kBlock}, Output<float>{c, kBlock, accumulate}, height, lanes, words);
    };
    product(strip.queries, block.keys + first_lane, scores.weights, false, rows, layout_.head_words);
    product(strip.d_out, block.values + first_lane, scores.d_scores, false, rows, layout_.head_words);

    layout_.cap_scores(scores.weights, rows, lanes);
    for (i64 lane = 0; lane < lanes; lane += kLanes) mask(scores.weights + lane, block, first_lane + lane, strip, rows);
    i64 row = 0;
    for (; row + kScoreRows <= rows; row += kScoreRows) softmax_backward(strip, row, kScoreRows, lanes, scores);
    if (row < rows) softmax_backward(strip, row, rows - row, lanes, scores);

    i64 row_words = words_in<Kernel>(rows);
    product(strip.d_out_transposed, scores.weights, block.d_values + first_lane, true, layout_.head_rows, row_words);
    product(strip.queries_transposed, scores.d_scores, block.d_keys + first_lane, true, layout_.head_rows, row_words);
  }

  // Scores become weights, and the weights' gradients those of the scores, as the words of right operands.
  NT_INLINE void softmax_backward(const Strip& strip, i64 row, i64 rows, i64 lanes, Scores scores) const {
    const float *log_sums = strip.log_sums + row, *deltas = strip.deltas + row;
    float scale = layout_.scale * kLog2E, cap = layout_.unscaled_cap;
    for (i64 lane = 0, cell = row * kBlock; lane < lanes; lane += kLanes, cell += kLanes) {
      Vec weights[kScoreRows], d_scores[kScoreRows];
      NT_UNROLL for (int i = 0; i < kScoreRows; i++) {
        weights[i] = i < rows ? load(scores.weights + cell + i * kBlock) * scale - log_sums[i] : splat(-INFINITY);
      }
      exp2_each<Layout<Kernel>::kRoundsToBf16>(weights);
      NT_UNROLL for (int i = 0; i < kScoreRows; i++) {
        d_scores[i] = i < rows ? weights[i] * (load(scores.d_scores + cell + i * kBlock) - deltas[i]) : Vec{};
        if (cap && i < rows) d_scores[i] *= soft_cap_slope(load(scores.weights + cell + i * kBlock), cap);
        if (kPacksBothWays) store(scores.d_score_rows + cell + i * kBlock, d_scores[i]);
      }
      i64 packed_cell = row / Kernel::kPerWord * kBlock + lane;
      store_words<Kernel>(scores.weights + packed_cell, kBlock, weights);
      store_words<Kernel>(scores.d_scores + packed_cell, kBlock, d_scores);
    }
  }

  Layout<Kernel> layout_;
  Forest forest_;
  const T *q_, *qkv_, *d_out_;
  const float* log_sums_;
  T *d_q_, *d_qkv_;
  i64 block_floats_;
  float* deltas_ = nullptr;  // (heads, queries): out . d_out
  float *d_queries_ = nullptr, *d_keys_ = nullptr;
};

}  // namespace nt::attention
