// Which keys a query sees, where rows share their starts.
//
// Tokens lie in depth-first order, so what descends from a token follows it directly. ends[key] is
// where that run ends: the query at `token` sees a key if key <= token < ends[key].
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
  Forest(const int32_t* ends, i64 tokens, const i64* wanted, i64 queries) : ends(ends), query_tokens(queries) {
    if (wanted) std::copy_n(wanted, queries, query_tokens.begin());
    else std::iota(query_tokens.begin(), query_tokens.end(), 0);
    for (i64 start = 0; start < tokens; start = trees.back().end) {
      i64 end = std::clamp<i64>(ends[start], start + 1, tokens);
      trees.push_back({start, end, first_query_from(start), first_query_from(end), i64(reaches_.size())});
      for (i64 key = start; key < end; key += kChunk) {
        auto [all, any] = std::minmax_element(ends + key, ends + std::min(end, key + kChunk));
        reaches_.push_back({*all, int32_t(std::min<i64>(*any, end))});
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
  std::vector<int32_t> query_tokens;
  std::vector<Tree> trees;

 private:
  std::vector<Reach> reaches_;
};

}  // namespace nt::attention
