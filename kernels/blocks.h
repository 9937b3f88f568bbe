// Divides a matrix product's result among tasks. Each element belongs to one, so results do not
// depend on the number of threads.
#pragma once

#include "threads.h"
#include "tile.h"

namespace nt {

struct Range {
  i64 first, count;
};

// Calls body(rows, columns) for each block. A block's columns, `words` deep, fit the L2 cache.
template <class Body>
void parallel_blocks(i64 rows, i64 columns, i64 depth, i64 words, Body body) {
  i64 panels = ceil_div(columns, kTileColumns), most_panels = std::max<i64>(1, kCacheFloats / (words * kTileColumns));
  // Two tasks a thread or more. Split the longer side: the other operand is read again.
  i64 threads = rows * columns * depth < (1 << 18) ? 1 : thread_count(), wanted = threads == 1 ? 1 : 2 * threads;
  i64 row_blocks = 1, column_blocks = ceil_div(panels, most_panels);
  for (;;) {
    i64 tasks = row_blocks * column_blocks;
    if (tasks >= 4 * wanted || (tasks >= wanted && tasks % threads == 0)) break;
    bool more_rows = rows / (row_blocks + 1) >= 4 * kTileRows, more_columns = column_blocks < panels;
    if (more_rows && (!more_columns || rows / row_blocks > columns / column_blocks)) row_blocks++;
    else if (more_columns) column_blocks++;
    else break;
  }
  auto share = [](i64 size, i64 unit, i64 part, i64 parts) {
    i64 units = ceil_div(size, unit), first = units * part / parts * unit;
    return Range{first, std::min(size, units * (part + 1) / parts * unit) - first};
  };
  parallel(row_blocks * column_blocks, [&](i64 task) {
    body(share(rows, kTileRows, task / column_blocks, row_blocks),
         share(columns, kTileColumns, task % column_blocks, column_blocks));
  });
}

}  // namespace nt
