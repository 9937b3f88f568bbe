// Attention's backward pass: blocks of keys and values against strips of queries.
#pragma once

#include "attention.h"

namespace nt::attention {

template <class Kernel, class T>
class Backward {
 public:
  Backward(Shape shape, const T* qkv, const float* log_sums, const T* d_out, T* d_qkv)
      : layout_(shape), qkv_(qkv), d_out_(d_out), log_sums_(log_sums), d_qkv_(d_qkv),
        block_floats_((2 * layout_.head_words + 2 * layout_.head_size + key_rows_height()) * kBlock) {}

  void run(const T* out) {
    std::vector<Document> documents = split_documents();
    std::vector<Task> tasks;
    for (const Document& document : documents) {
      for (i64 kv_head = 0; kv_head < layout_.kv_heads; kv_head++) {
        for (i64 split = 0; split < document.splits; split++) tasks.push_back({&document, kv_head, split});
      }
    }
    const Document& last = documents.back();
    shared_scratch.divide({{deltas_, layout_.heads * layout_.tokens},
                           {d_queries_, last.offset + last.splits * partial_size(last)}});

    parallel_rows(layout_.tokens, layout_.out_stride, [&](i64 token) { compute_deltas(out, token); });
    parallel(tasks.size(), [&](i64 task) { run_task(tasks[task]); });
    parallel_rows(layout_.tokens, layout_.out_stride, [&](i64 token) {
      const int32_t* starts = layout_.boundaries;
      const int32_t* next_start = std::upper_bound(starts, starts + layout_.documents, token);
      reduce_d_queries(documents[next_start - starts - 1], token);
    });
  }

 private:
  // A word of one value serves a product along either axis. Wider ones are packed once for each.
  static constexpr bool kPacksBothWays = Kernel::kPerWord > 1;

  // Where documents and heads give too few tasks, a document's keys are split among several. Each sums
  // its own partial gradient of the queries, (heads, length, padded_size), from d_queries_[offset] on.
  struct Document {
    i64 start, end, splits, offset;

    i64 length() const { return end - start; }
  };

  struct Task {
    const Document* document;
    i64 kv_head, split;
  };

  struct Block {
    i64 first, count;
    float *keys, *values;      // (head_words, kBlock)
    float *d_keys, *d_values;  // (head_size, kBlock)
    float* key_rows;           // (words of kBlock, padded_size)
  };

  struct Strip {
    LeftOperand queries, queries_transposed, d_out, d_out_transposed;
    const float *log_sums, *deltas;

    Strip from(i64 row) const {
      i64 word = row / Kernel::kPerWord;
      return {queries.at(row, 0), queries_transposed.at(0, word), d_out.at(row, 0), d_out_transposed.at(0, word),
              log_sums + row, deltas + row};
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

  i64 partial_size(const Document& document) const { return layout_.heads * document.length() * layout_.padded_size; }

  float* d_query(const Document& document, i64 split, i64 head, i64 token) const {
    i64 row = head * document.length() + token - document.start;
    return d_queries_ + document.offset + split * partial_size(document) + row * layout_.padded_size;
  }

  // The fewest splits of the longest document that keep the threads busy, counting the last round of tasks.
  i64 splits_of_longest(i64 longest) const {
    constexpr double kBusyEnough = 0.85;
    i64 threads = thread_count();
    if (threads == 1) return 1;
    double tasks = 0;  // without splitting, each weighed against the longest
    for (i64 d = 0; d < layout_.documents; d++) {
      tasks += layout_.kv_heads * std::pow(double(layout_.length(d)) / longest, 2);
    }
    i64 slots = threads;
    while (std::floor(slots / tasks) * tasks < kBusyEnough * slots) slots += threads;
    return i64(slots / tasks);
  }

  std::vector<Document> split_documents() const {
    i64 longest = 1;
    for (i64 d = 0; d < layout_.documents; d++) longest = std::max(longest, layout_.length(d));
    i64 max_splits = splits_of_longest(longest);
    std::vector<Document> documents;
    i64 offset = 0;
    for (i64 d = 0; d < layout_.documents; d++) {
      i64 length = layout_.length(d);
      i64 splits_by_work = ceil_div(max_splits * length * length, longest * longest);
      i64 splits = std::min(splits_by_work, ceil_div(length, kBlock));
      documents.push_back({layout_.boundaries[d], layout_.boundaries[d + 1], splits, offset});
      offset += splits * partial_size(documents.back());
    }
    return documents;
  }

  void compute_deltas(const T* out, i64 token) const {
    for (i64 head = 0; head < layout_.heads; head++) {
      i64 at = layout_.output(token, head);
      Vec sum{};
      each_vector(layout_.head_size, [&](i64 i, i64 n) NT_LAMBDA {
        sum += load(out + at + i, n) * load(d_out_ + at + i, n);
      });
      deltas_[head * layout_.tokens + token] = sum_lanes(sum);
    }
  }

  void reduce_d_queries(Document document, i64 token) const {
    i64 size = partial_size(document);
    i64 head_stride = document.length() * layout_.padded_size;
    const float* partials = d_query(document, 0, 0, token);
    float scale = layout_.scale;
    for (i64 head = 0; head < layout_.heads; head++, partials += head_stride) {
      T* d_q = d_qkv_ + layout_.query(token, head);
      each_vector(layout_.head_size, [=](i64 i, i64 n) NT_LAMBDA {
        store(d_q + i, sum_parts(partials + i, document.splits, size) * scale, n);
      });
    }
  }

  void run_task(Task task) const {
    const Document& document = *task.document;
    float* partial = d_query(document, task.split, task.kv_head * layout_.group, document.start);
    std::fill_n(partial, partial_size(document) / layout_.kv_heads, 0.f);
    Block blocks[kMaxBlocks];
    i64 count = 0;
    for (i64 round = 0;; round++) {
      // Early keys are seen by the most queries, so blocks are dealt back and forth.
      i64 place = round % 2 ? document.splits - 1 - task.split : task.split;
      i64 first = document.start + (round * document.splits + place) * kBlock;
      if (first >= document.end) break;
      blocks[count].first = first;
      blocks[count].count = std::min(kBlock, document.end - first);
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
    for (i64 i = 0; i < count; i++) start_block(blocks[i], task.kv_head, memory + i * block_floats_);

    i64 end = task.document->end;
    for (i64 head = task.kv_head * layout_.group; head < (task.kv_head + 1) * layout_.group; head++) {
      for (i64 first = blocks[0].first; first < end; first += kStrip) {
        i64 height = std::min(kStrip, end - first);
        Strip strip = pack_strip(head, first, height, strip_buffer);
        Output<float> d_queries{d_query(*task.document, task.split, head, first), layout_.padded_size, true};
        for (const Block* block = blocks; block < blocks + count; block++) {
          i64 row = std::max<i64>(0, block->first - first);
          while (row < height) {
            bool on_diagonal = first + row == block->first;
            i64 rows = std::min(on_diagonal ? kBlock : kStrip, height - row);
            add_gradients(*block, strip.from(row), rows, on_diagonal, scores, d_queries.at(row, 0));
            row += rows;
          }
        }
      }
    }

    for (i64 i = 0; i < count; i++) finish_block(blocks[i], task.kv_head);
  }

  void start_block(Block& block, i64 kv_head, float* memory) const {
    block.keys = take_rows(memory, layout_.head_words);
    block.values = take_rows(memory, layout_.head_words);
    block.key_rows = take_rows(memory, key_rows_height());
    block.d_keys = take_rows(memory, layout_.head_size);
    block.d_values = take_rows(memory, layout_.head_size);
    std::fill_n(block.d_keys, layout_.head_size * kBlock, 0.f);
    std::fill_n(block.d_values, layout_.head_size * kBlock, 0.f);
    const T* k = qkv_ + layout_.key(block.first, kv_head);
    const T* v = qkv_ + layout_.value(block.first, kv_head);
    layout_.pack_block(k, block.count, block.keys);
    layout_.pack_block(v, block.count, block.values);
    pack_columns<Kernel>(k, layout_.qkv_stride, block.count, layout_.head_size, block.key_rows, layout_.padded_size);
  }

  void finish_block(const Block& block, i64 kv_head) const {
    T* d_k = d_qkv_ + layout_.key(block.first, kv_head);
    T* d_v = d_qkv_ + layout_.value(block.first, kv_head);
    layout_.store_block(block.d_keys, block.count, [&](i64) { return splat(layout_.scale); }, d_k, layout_.qkv_stride);
    layout_.store_block(block.d_values, block.count, [](i64) { return splat(1); }, d_v, layout_.qkv_stride);
  }

  Strip pack_strip(i64 head, i64 first, i64 count, float* buffer) const {
    const T* q = qkv_ + layout_.query(first, head);
    const T* d_out = d_out_ + layout_.output(first, head);
    i64 size = layout_.strip_floats;
    Strip strip;
    strip.queries = layout_.pack_strip(q, layout_.qkv_stride, count, buffer);
    strip.d_out = layout_.pack_strip(d_out, layout_.out_stride, count, buffer + size);
    if constexpr (kPacksBothWays) {
      strip.queries_transposed = layout_.pack_strip_transposed(q, layout_.qkv_stride, count, buffer + 2 * size);
      strip.d_out_transposed = layout_.pack_strip_transposed(d_out, layout_.out_stride, count, buffer + 3 * size);
    } else {
      strip.queries_transposed = {strip.queries.words, 1, strip.queries.row_stride};
      strip.d_out_transposed = {strip.d_out.words, 1, strip.d_out.row_stride};
    }
    strip.log_sums = log_sums_ + head * layout_.tokens + first;
    strip.deltas = deltas_ + head * layout_.tokens + first;
    return strip;
  }

  // What a block and the first rows of a strip add to the gradients of keys, values and queries.
  void add_gradients(const Block& block, const Strip& strip, i64 rows, bool on_diagonal, Scores scores,
                     Output<float> d_queries) const {
    i64 lanes = round_up(block.count, kLanes);
    i64 lane_step = on_diagonal ? kDiagonalStep : kBlock;
    for (i64 lane = 0; lane < lanes; lane += lane_step) {  // the queries before these keys are skipped
      i64 width = std::min(lane_step, lanes - lane);
      add_key_value_gradients(block, strip.from(lane), rows - lane, lane, width, on_diagonal, scores.at(lane, lane));
    }

    float* d_score_words = kPacksBothWays ? reinterpret_cast<float*>(scores.d_score_rows) : scores.d_scores;
    LeftOperand d_scores{d_score_words, kBlock / Kernel::kPerWord, 1};
    i64 row_step = on_diagonal ? kDiagonalStep : rows;
    for (i64 row = 0; row < rows; row += row_step) {  // and so are the keys after these queries
      i64 height = std::min(row_step, rows - row);
      i64 visible = std::min(block.count, on_diagonal ? row + row_step : kBlock);
      multiply<Kernel>(d_scores.at(row, 0), {block.key_rows, layout_.padded_size}, d_queries.at(row, 0), height,
                       layout_.padded_size, words_in<Kernel>(visible));
    }
  }

  // On the diagonal, the strip starts at the token of first_lane.
  void add_key_value_gradients(const Block& block, const Strip& strip, i64 rows, i64 first_lane, i64 lanes,
                               bool on_diagonal, Scores scores) const {
    auto product = [&](LeftOperand a, const float* b, float* c, bool accumulate, i64 height, i64 words) {
      multiply<Kernel>(a, {b, kBlock}, Output<float>{c, kBlock, accumulate}, height, lanes, words);
    };
    product(strip.queries, block.keys + first_lane, scores.weights, false, rows, layout_.head_words);
    product(strip.d_out, block.values + first_lane, scores.d_scores, false, rows, layout_.head_words);

    i64 masked_rows = on_diagonal ? std::min(rows, lanes) : 0;
    for (i64 row = 0; row < masked_rows; row++) {
      for (i64 lane = 0; lane < lanes; lane += kLanes) {
        float* cell = scores.weights + row * kBlock + lane;
        store(cell, select(lane_index() <= int32_t(row - lane), load(cell), splat(-INFINITY)));
      }
    }
    i64 row = 0;
    for (; row + kScoreRows <= rows; row += kScoreRows) softmax_backward(strip, row, kScoreRows, lanes, scores);
    if (row < rows) softmax_backward(strip, row, rows - row, lanes, scores);

    i64 row_words = words_in<Kernel>(rows);
    product(strip.d_out_transposed, scores.weights, block.d_values + first_lane, true, layout_.head_size, row_words);
    product(strip.queries_transposed, scores.d_scores, block.d_keys + first_lane, true, layout_.head_size, row_words);
  }

  // Scores become weights, and the weights' gradients those of the scores, as the words of right operands.
  NT_INLINE void softmax_backward(const Strip& strip, i64 row, i64 rows, i64 lanes, Scores scores) const {
    const float *log_sums = strip.log_sums + row, *deltas = strip.deltas + row;
    float scale = layout_.scale * kLog2E;
    for (i64 lane = 0, cell = row * kBlock; lane < lanes; lane += kLanes, cell += kLanes) {
      Vec weights[kScoreRows], d_scores[kScoreRows];
      NT_UNROLL for (int i = 0; i < kScoreRows; i++) {
        weights[i] = i < rows ? load(scores.weights + cell + i * kBlock) * scale - log_sums[i] : splat(-INFINITY);
      }
      exp2_each<Layout<Kernel>::kRoundsToBf16>(weights);
      NT_UNROLL for (int i = 0; i < kScoreRows; i++) {
        d_scores[i] = i < rows ? weights[i] * (load(scores.d_scores + cell + i * kBlock) - deltas[i]) : Vec{};
        if (kPacksBothWays) store(scores.d_score_rows + cell + i * kBlock, d_scores[i]);
      }
      i64 packed_cell = row / Kernel::kPerWord * kBlock + lane;
      store_words<Kernel>(scores.weights + packed_cell, kBlock, weights);
      store_words<Kernel>(scores.d_scores + packed_cell, kBlock, d_scores);
    }
  }

  Layout<Kernel> layout_;
  const T *qkv_, *d_out_;
  const float* log_sums_;
  T* d_qkv_;
  i64 block_floats_;
  float* deltas_ = nullptr;  // (heads, tokens): out . d_out
  float* d_queries_ = nullptr;
};

}  // namespace nt::attention
