// Which keys a query sees, where rows share their starts.
//
// Tokens lie in depth-first order, so what descends from a token follows it directly. ends[key] is
// where that run ends: the query at `token` sees a key if key <= token < ends[key], and if its
// position is below the key's horizon, which is a window further on than the key.
#pragma once

#include <numeric>
#include <vector>

#include "../common.h"

namespace nt::attention {

constexpr i64 kChunk = 16;  // keys that are skipped or masked together
static_assert(kChunk % kLanes == 0);

// Of the later tokens, those before `all` see all keys of a chunk, and those from `any` on see none.
struct Reach {
  int32_t all, any;
};

// A root and its descendants. Nothing passes from one tree to another.
struct Tree {
  i64 start, end;
  i64 first_query, end_query;
  i64 first_chunk;

  i64 length() const { return end - start; }
  i64 queries() const { return end_query - first_query; }
};

class Forest {
 public:
  // `wanted` holds each query's token, and never falls. If it is null, every token is a query.
  // A window of 0 stands for none.
  Forest(const int32_t* ends, const i64* positions, i64 window, i64 tokens, const i64* wanted, i64 queries)
      : ends(ends), query_tokens(queries), query_positions(queries), horizons(tokens, INT32_MAX) {
    if (wanted) std::copy_n(wanted, queries, query_tokens.begin());
    else std::iota(query_tokens.begin(), query_tokens.end(), 0);
    for (i64 i = 0; window && i < queries; i++) query_positions[i] = positions[query_tokens[i]];
    for (i64 i = 0; window && i < tokens; i++) horizons[i] = positions[i] + window;
    for (i64 start = 0; start < tokens; start = trees.back().end) {
      i64 end = std::clamp<i64>(ends[start], start + 1, tokens);
      trees.push_back({start, end, first_query_from(start), first_query_from(end), i64(reaches_.size())});
      for (i64 key = start; key < end; key += kChunk) {
        i64 end_key = std::min(end, key + kChunk);
        auto [all, any] = std::minmax_element(ends + key, ends + end_key);
        Reach reach{int32_t(std::min<i64>(*all, end)), int32_t(std::min<i64>(*any, end))};
        reaches_.push_back(window ? within_horizons(reach, key, end_key, positions) : reach);
      }
    }
  }

  i64 first_query_from(i64 token) const {
    return std::lower_bound(query_tokens.begin(), query_tokens.end(), token) - query_tokens.begin();
  }

  // Of the chunk that holds this key, and of those after it.
  const Reach* reach(const Tree& tree, i64 key) const {
    return &reaches_[tree.first_chunk + (key - tree.start) / kChunk];
  }

  const int32_t* ends;
  std::vector<int32_t> query_tokens, query_positions, horizons;
  std::vector<Tree> trees;

 private:
  // From token to token a position rises by one at most, so both searches can leap.
  Reach within_horizons(Reach reach, i64 key, i64 end_key, const i64* positions) const {
    auto [nearest, farthest] = std::minmax_element(&horizons[key], horizons.data() + end_key);
    i64 first_beyond = key, last_within = reach.any - 1;
    while (first_beyond < reach.all && positions[first_beyond] < *nearest) {
      first_beyond += *nearest - positions[first_beyond];
    }
    while (last_within > key && positions[last_within] >= *farthest) {
      last_within -= positions[last_within] - *farthest + 1;
    }
    return {int32_t(std::min<i64>(first_beyond, reach.all)), int32_t(last_within + 1)};
  }

  std::vector<Reach> reaches_;
};

}  // namespace nt::attention
