// Divides a matrix product among tasks: by rows, by columns and, where the result is small beside
// the operands, into layers along the depth.
#pragma once

#include "../threads.h"
#include "tile.h"

namespace nt {

struct Range {
  i64 first, count;
};

// One of several nearly equal parts, which begin at multiples of unit.
inline Range share(i64 size, i64 unit, i64 part, i64 parts) {
  i64 units = ceil_div(size, unit), first = units * part / parts * unit;
  return {first, std::min(size, units * (part + 1) / parts * unit) - first};
}

class Blocks {
 public:
  // A block's columns, `words` deep, fit the L2 cache.
  Blocks(i64 rows, i64 columns, i64 depth, i64 words, i64 most_layers) : rows_(rows), columns_(columns) {
    i64 panels = ceil_div(columns, kTileColumns), most_panels = std::max<i64>(1, kCacheFloats / (words * kTileColumns));
    i64 threads = rows * columns * depth < (1 << 18) ? 1 : thread_count(), wanted = threads == 1 ? 1 : 2 * threads;
    column_blocks_ = ceil_div(panels, most_panels);
    // Two tasks a thread or more. A cut makes them read an operand again, or for layers write and read
    // the result, and costs least along the longest side.
    while (tasks() < 4 * wanted && (tasks() < wanted || tasks() % threads)) {
      i64 height = rows / (row_blocks_ + 1) >= 4 * kTileRows ? rows / row_blocks_ : 0;
      i64 width = column_blocks_ < panels ? columns / column_blocks_ : 0;
      i64 thickness = layers_ < most_layers ? depth / layers_ / 8 : 0;
      if (!height && !width && !thickness) break;
      ++(thickness > std::max(height, width) ? layers_ : height > width ? row_blocks_ : column_blocks_);
    }
  }

  i64 layers() const { return layers_; }

  // Calls body(rows, columns, layer) for each block.
  template <class Body>
  void each(Body body) const {
    parallel(tasks(), [&](i64 task) {
      body(share(rows_, kTileRows, task / column_blocks_ % row_blocks_, row_blocks_),
           share(columns_, kTileColumns, task % column_blocks_, column_blocks_), task / column_blocks_ / row_blocks_);
    });
  }

 private:
  i64 tasks() const { return row_blocks_ * column_blocks_ * layers_; }

  i64 rows_, columns_, row_blocks_ = 1, column_blocks_, layers_ = 1;
};

}  // namespace nt
