// How attention's backward pass is divided among threads.
#pragma once

#include "attention.h"

namespace nt::attention {

// Where trees and heads give too few tasks, a tree's blocks of keys are dealt to several, each of which
// sums a partial gradient of the queries. Under a short root, few blocks hold most of the work. Then the
// strips of queries are dealt too, and each of those parts sums a partial gradient of the keys and values.
struct Division {
  const Tree* tree;
  i64 work = 0, heaviest = 1;  // queries met by all blocks of keys, and by one at most
  i64 key_parts = 1, query_parts = 1;
  i64 d_queries = 0, d_keys = 0;  // where its partial gradients start, in tokens
};

// The queries that see any of a block's keys.
inline Range queries_of(const Forest& forest, const Tree& tree, i64 first_key, i64 keys) {
  const Reach* reach = forest.reach(tree, first_key);
  i64 end = first_key;
  for (i64 chunk = 0; chunk * kChunk < keys; chunk++) end = std::max<i64>(end, reach[chunk].any);
  i64 first = forest.first_query_from(first_key);
  return {first, forest.first_query_from(end) - first};
}

// The fewest tasks for the largest tree that keep the threads busy, counting the last round of tasks.
// `tasks` are those without any division, each weighed against the largest.
inline i64 tasks_of_largest(double tasks) {
  constexpr double kBusyEnough = 0.85;
  i64 threads = thread_count(), slots = threads;
  if (threads == 1) return 1;
  while (std::floor(slots / tasks) * tasks < kBusyEnough * slots) slots += threads;
  return i64(slots / tasks);
}

inline std::vector<Division> divide(const Forest& forest, i64 kv_heads, i64 group) {
  std::vector<Division> divisions;
  i64 total = 0, largest = 1;
  for (const Tree& tree : forest.trees) {
    Division division{&tree};
    for (i64 key = tree.start; key < tree.end; key += kBlock) {
      i64 queries = queries_of(forest, tree, key, std::min(kBlock, tree.end - key)).count;
      division.work += queries;
      division.heaviest = std::max(division.heaviest, queries);
    }
    total += division.work;
    largest = std::max(largest, division.work);
    divisions.push_back(division);
  }

  i64 most = tasks_of_largest(kv_heads * std::max(1.0, double(total) / largest)), d_queries = 0, d_keys = 0;
  for (Division& division : divisions) {
    const Tree& tree = *division.tree;
    i64 wanted = std::max<i64>(1, ceil_div(most * division.work, largest));
    i64 strips = std::max<i64>(1, tree.queries() / kStrip * group);
    i64 even_parts = std::max<i64>(1, ceil_div(division.work, division.heaviest));  // more would be lighter than one
    division.query_parts = std::min(strips, ceil_div(wanted, even_parts));
    division.key_parts = std::min(ceil_div(wanted, division.query_parts), ceil_div(tree.length(), kBlock));
    division.d_queries = std::exchange(d_queries, d_queries + division.key_parts * tree.queries());
    division.d_keys = d_keys;
    if (division.query_parts > 1) d_keys += division.query_parts * tree.length();
  }
  return divisions;
}

}  // namespace nt::attention
