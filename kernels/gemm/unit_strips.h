// A large matmul's inner loops on a matrix unit. A strip of 32 rows of a stays in the L1 cache, and panels of b stream
// past it from L2. The unit works by itself, so each of its steps hides some other work: writing out the block before,
// and fetching what comes next.
#pragma once

#include "../threads.h"
#include "unit_tile.h"

namespace nt {

constexpr i64 kStripSide = 2 * kUnitSide;

// A block of sums on its way to c, with those of the depth before it.
template <class T>
struct PendingSums {
  float* sums = nullptr;
  Output<T> c{};
  Output<float> earlier{};
  i64 rows = 0, columns = 0;

  NT_INLINE void write_rows(i64 count) {
    for (; count > 0 && rows > 0; count--, rows--, sums += kStripSide, c.data += c.stride) {
      prefetch(c.data, kStripSide, kStripSide);  // of the next block
      if (earlier.data) {
        prefetch(earlier.data, kStripSide, kStripSide);
        for (i64 i = 0; i < kStripSide; i += kLanes) store(sums + i, load(sums + i) + load(earlier.data + i));
        earlier.data += earlier.stride;
      }
      if (columns >= kStripSide) write_sums(sums, c, kStripSide);
      else write_sums(sums, c, columns);
    }
  }
};

// Deals out the strips of a block of c, to as many threads as work on it.
struct alignas(kLineBytes) Strips {
  Range rows, columns;
  bool only_upper_half;
  std::atomic<i64> next{0};

  void set(Range down, Range across, bool upper) { rows = down, columns = across, only_upper_half = upper; }

  Range take() {
    i64 first = rows.first + next.fetch_add(kStripSide, std::memory_order_relaxed);
    return {first, std::clamp<i64>(rows.end() - first, 0, kStripSide)};
  }
  i64 rows_left() const { return rows.count - next.load(std::memory_order_relaxed); }
};

// c = earlier + a x a block of b, which is packed as panels of (padded words, 32). c and earlier, which may be null,
// begin with the block.
template <class Kernel, class T>
void multiply_strips(Matrix a, Output<T> c, Output<float> earlier, Strips& strips, Range depth, const float* panels,
                     float* buffer) {
  using Sums = UnitSums<typename Kernel::Unit>;
  const i64 words = padded_words<Kernel>(depth.count), stride = pitch(words), steps = words / kUnitSide;
  const i64 columns = strips.columns.count, rows_per_step = ceil_div(kStripSide, steps);
  [[maybe_unused]] typename Kernel::InUse in_use;
  alignas(kLineBytes) float sums[kStripSide * kStripSide];
  PendingSums<T> pending;
  for (Range strip = strips.take(), next; strip.count; strip = next) {
    next = strips.take();
    i64 below = strips.only_upper_half ? std::max<i64>(0, strip.first - strips.columns.first) : 0;
    i64 skipped = round_down(below, kStripSide);
    if (skipped >= columns) break;
    i64 row = strip.first - strips.rows.first, turns = steps * ceil_div(columns - skipped, kStripSide);
    Prefetcher ahead;
    a.visit(strip.first, depth.first, [&](auto* x) {
      constexpr i64 kSize = sizeof *x;
      auto* following = next.count ? x + (next.first - strip.first) * a.row_stride : x;
      if (a.is_transposed()) {
        pack_columns_transposed<Kernel>(x, a.column_stride, depth.count, strip.count, buffer, stride);
        ahead = {following, next.count * kSize, a.column_stride * kSize, next.count ? depth.count : 0, turns};
      } else {
        pack_rows<Kernel>(x, a.row_stride, strip.count, depth.count, buffer, stride);
        ahead = {following, depth.count * kSize, a.row_stride * kSize, next.count, turns};
      }
    });
    const float* panel = panels + skipped * words;
    for (i64 column = skipped; column < columns; column += kStripSide) {  // missing rows and columns give garbage
      Sums::clear();
      for (i64 word = 0; word < words; word += kUnitSide, panel += kUnitSide * kStripSide) {
        Sums::template add_product<true>(buffer + word, stride, panel, kStripSide);
        pending.write_rows(rows_per_step);
        ahead.take_turn();
      }
      Sums::store(sums, kStripSide);
      Output<float> so_far = earlier.data ? earlier.at(row, column) : earlier;
      pending = {sums, c.at(row, column), so_far, strip.count, columns - column};
    }
  }
  pending.write_rows(kStripSide);
}

}  // namespace nt
