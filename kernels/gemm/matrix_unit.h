// c = a x w' in bf16 on a matrix unit, for an a of few rows. As in SwappedMatmul, it computes c' = w x a', so that w is
// read as it lies and only a is packed.
#pragma once

#include "few_rows.h"

namespace nt {

// The unit multiplies blocks of 32 x 32 results, 16 words at a time.
template <class Unit>
class UnitMatmul {
 public:
  UnitMatmul(i64 rows, i64 columns, i64 depth)
      : rows_(rows), columns_(columns), depth_(depth), words_(round_up(words_in<Kernel>(depth), kStepWords)),
        panels_(ceil_div(rows, kSide)) {}

  template <class A, class B, class C>
  void run(const A* a, i64 a_stride, const B* w, i64 w_stride, Output<C> c) const {
    float* packed = shared_scratch.floats(panels_ * words_ * kSide);
    parallel(panels_, [&](i64 index) {
      float* panel = packed + index * words_ * kSide;
      i64 first = index * kSide;
      pack_transposed<Kernel>(a + first * a_stride, a_stride, std::min(kSide, rows_ - first), depth_, panel, kSide);
      std::fill(panel + words_in<Kernel>(depth_) * kSide, panel + words_ * kSide, 0.f);
    });
    parallel(ceil_div(columns_, kSide), [&](i64 strip) {
      i64 first = strip * kSide, count = std::min(kSide, columns_ - first);
      float *buffer, *sums;
      task_scratch.divide({{buffer, kSide * pitch(words_)}, {sums, panels_ * kSide * kSide}});
      multiply_strip(w + first * w_stride, w_stride, count, packed, buffer, sums);
      write_transposed(sums, panels_ * kSide, rows_, count, c.at(0, first));
    });
  }

 private:
  using Kernel = Bf16Kernel;  // for its words
  static constexpr i64 kSide = 32, kStepWords = 16;

  // Up to 32 rows of w by all of a. Meanwhile the next 32 are fetched, a part with each step. Where a row of either
  // operand is missing, the sums are garbage, and are never written.
  template <class B>
  void multiply_strip(const B* w, i64 stride, i64 count, const float* packed, float* buffer, float* sums) const {
    LeftOperand left{reinterpret_cast<const float*>(w), stride / 2, 1};
    if (!kIsOperand<Kernel, B> || count < kSide || depth_ < 2 * words_ || stride % 2) {
      left = {buffer, pitch(words_), 1};
      pack_rows<Kernel>(w, stride, count, depth_, buffer, left.row_stride);
    }
    i64 fetched = 0, part = ceil_div(kSide * stride, panels_ * words_ / kStepWords);
    [[maybe_unused]] typename Unit::InUse in_use;
    for (i64 panel = 0; panel < panels_; panel++) {
      UnitSums<Unit>::clear();
      for (i64 word = 0; word < words_; word += kStepWords, packed += kStepWords * kSide, fetched += part) {
        UnitSums<Unit>::template add_product<true>(left.words + word, left.row_stride, packed, kSide);
        prefetch(w, kSide * stride + fetched, part);
      }
      UnitSums<Unit>::store(sums + panel * kSide, panels_ * kSide);
    }
  }

  i64 rows_, columns_, depth_, words_, panels_;
};

}  // namespace nt
