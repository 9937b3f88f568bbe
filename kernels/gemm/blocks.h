// Divides a matrix product among tasks: by rows, by columns and, where the result is small beside
// the operands, along the depth (split-K).
#pragma once

#include "../threads.h"
#include "tile.h"

namespace nt {

template <class Kernel>
class Blocks {
 public:
  // A block's columns, `words` deep, fit the L2 cache.
  Blocks(i64 rows, i64 columns, i64 depth, i64 words, i64 max_splits) : rows_(rows), columns_(columns) {
    i64 panels = ceil_div(columns, kTileColumns);
    i64 panels_in_cache = std::max<i64>(1, Kernel::kCacheShares * kCacheFloats / (words * kTileColumns));
    column_blocks_ = ceil_div(panels, panels_in_cache);

    i64 threads = rows * columns * depth < kMinParallelProducts ? 1 : thread_count();
    i64 wanted = threads == 1 || Kernel::kIsUnit ? threads : 2 * threads;  // for a unit, packing is dear
    // Cuts until each thread has two tasks or more, and if possible as many as the others. A cut makes
    // tasks read an operand again, and costs least along the longest side.
    while (tasks() < 4 * wanted && (tasks() < wanted || tasks() % threads)) {
      i64 height = rows / (row_blocks_ + 1) >= kMinBlockRows ? rows / row_blocks_ : 0;
      i64 width = column_blocks_ < panels ? columns / column_blocks_ : 0;
      i64 thickness = splits_ < max_splits ? depth / splits_ / kDepthCutCost : 0;
      if (!height && !width && !thickness) break;
      if (thickness > std::max(height, width)) splits_++;
      else if (height > width) row_blocks_++;
      else column_blocks_++;
    }
  }

  i64 splits() const { return splits_; }

  i64 tasks() const { return row_blocks_ * column_blocks_ * splits_; }
  Range rows(i64 task) const { return share(rows_, kTileRows, task / column_blocks_ % row_blocks_, row_blocks_); }
  Range columns(i64 task) const { return share(columns_, kTileColumns, task % column_blocks_, column_blocks_); }

  // Calls body(rows, columns, split) for each block.
  template <class Body>
  void each(Body body) const {
    parallel(tasks(), [&](i64 task) { body(rows(task), columns(task), task / column_blocks_ / row_blocks_); });
  }

 private:
  static constexpr i64 kTileRows = Kernel::kTileRows, kTileColumns = Kernel::kTileColumns;
  static constexpr i64 kMinParallelProducts = 1 << 18;  // fewer are not worth waking threads for
  static constexpr i64 kMinBlockRows = 4 * kTileRows;
  static constexpr i64 kDepthCutCost = 8;  // beside other cuts: partial results are written, then read again

  i64 rows_, columns_;
  i64 row_blocks_ = 1, column_blocks_ = 1, splits_ = 1;
};

}  // namespace nt
