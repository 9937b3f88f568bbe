// Muon's update of one matrix: Nesterov momentum, five Newton-Schulz steps on it, and the step of the weight.
//
// A step is x -> p(g) x, where g is the Gram matrix of x's shorter side. All square matrices here are polynomials in g,
// so they are symmetric and only their upper halves are multiplied. Since the next g is p g p, several steps can be
// taken on the small matrices alone. That squares the condition number, which bf16 affords for two steps and fp32 for
// three.
#pragma once

#include <numeric>

#include "../gemm/matmul.h"

namespace nt {

struct MuonStep {
  float grad_scale, momentum, rate, weight_decay;
};

template <class Kernel, class T>
class Muon {
 public:
  Muon(i64 rows, i64 columns)
      : rows_(rows), columns_(columns), side_(std::min(rows, columns)), length_(std::max(rows, columns)),
        stride_(round_up(side_, 2 * kLineFloats)) {
    static thread_local Scratch scratch;  // the matmuls take the others
    i64 whole = ceil_div(rows * columns * sizeof(T), sizeof(float)), square = stride_ * stride_;
    scratch.divide({{x_, whole}, {next_x_, whole}, {sums_, square}, {squares_, rows},
                    {gram_, square}, {step_, square}, {steps_, square}, {spare_, square}});
  }

  void run(float* weight, const float* grad, float* mean, MuonStep step) {
    constexpr int kSteps = 5;
    int at_once = length_ < 2 * side_ ? 1 : std::is_same_v<T, bf16> ? 2 : 3;
    float scale = 1 / std::max(take_momentum(grad, mean, step), 1e-7f);
    for (int done = 0; done < kSteps; done += at_once, scale = 1) {
      take_steps(std::min(at_once, kSteps - done), scale);
    }
    float kept = 1 - step.rate * step.weight_decay, size = step.rate * 0.2f * std::sqrt(float(length_));
    const T* x = reinterpret_cast<T*>(x_);
    parallel_rows(rows_, columns_, [&](i64 row) {
      each_vector(columns_, [&, at = row * columns_](i64 i, i64 n) NT_LAMBDA {
        store(weight + at + i, load(weight + at + i, n) * kept - load(x + at + i, n) * size, n);
      });
    });
  }

 private:
  static constexpr float kA = 3.4445f, kB = -4.775f, kC = 2.0315f;
  static constexpr Dtype kType = std::is_same_v<T, bf16> ? kBf16 : kFp32;

  // Fills x, and returns its norm.
  float take_momentum(const float* grad, float* mean, MuonStep step) const {
    parallel_rows(rows_, columns_, [&](i64 row) {
      Vec squares{};
      each_vector(columns_, [&, at = row * columns_](i64 i, i64 n) NT_LAMBDA {
        Vec g = load(grad + at + i, n) * step.grad_scale, old = load(mean + at + i, n);
        Vec moved = old + (g - old) * (1 - step.momentum), direction = g + (moved - g) * step.momentum;
        store(mean + at + i, moved, n);
        store(reinterpret_cast<T*>(x_) + at + i, direction, n);
        squares += direction * direction;
      });
      squares_[row] = sum_lanes(squares);
    });
    return std::sqrt(std::accumulate(squares_, squares_ + rows_, 0.0));
  }

  // On scale * x.
  void take_steps(int count, float scale) {
    Matrix x{x_, kType, columns_, 1}, transposed{x_, kType, 1, columns_};
    bool is_tall = rows_ > columns_;
    symmetric_product(is_tall ? transposed : x, is_tall ? x : transposed, length_, gram_, scale * scale);
    for (int i = 0; i < count; i++) {
      if (i) {
        symmetric_product(square(step_), square(gram_), side_, spare_, 1);
        symmetric_product(square(spare_), square(step_), side_, gram_, 1);
      }
      symmetric_product(square(gram_), square(gram_), side_, step_, kC, kB, kA);
      if (i) symmetric_product(square(step_), square(steps_), side_, steps_, i == 1 ? scale : 1);
      else copy_scaled(step_, steps_, count == 1 ? scale : 1);
    }
    Output<T> next{reinterpret_cast<T*>(next_x_), columns_};
    Matmul<Kernel>(is_tall ? x : square(steps_), is_tall ? square(steps_) : x, rows_, columns_, side_).run(next);
    std::swap(x_, next_x_);
  }

  Matrix square(float* memory) const { return {memory, kType, stride_, 1}; }

  void copy_scaled(const float* from, float* to, float scale) const {
    for (i64 i = 0; i < side_ * stride_; i += kLanes) {
      store(reinterpret_cast<T*>(to) + i, load(reinterpret_cast<const T*>(from) + i) * scale);
    }
  }

  // result = scale * a b + of_gram * gram + of_identity, which may overwrite a or b.
  void symmetric_product(Matrix a, Matrix b, i64 depth, float* result, float scale, float of_gram = 0,
                         float of_identity = 0) const {
    Matmul<Kernel> product(a, b, side_, side_, depth);
    product.only_upper_half = true;
    product.run(Output<float>{sums_, stride_});
    T* out = reinterpret_cast<T*>(result);
    parallel_rows(ceil_div(side_, kLanes), kLanes * side_, [&](i64 band) {
      i64 row = band * kLanes, height = side_ - row;
      for (i64 column = row; column < side_; column += kLanes) {
        Vec block[kLanes];
        NT_UNROLL for (int i = 0; i < kLanes; i++) {
          i64 at = (row + i) * stride_ + column;
          block[i] = i < height ? load(sums_ + at) * scale : Vec{};
          if (of_gram && i < height) block[i] += load(reinterpret_cast<T*>(gram_) + at) * of_gram;
          if (column == row) block[i] += select(lane_index() == i, splat(of_identity), Vec{});
          store(out + at, block[i]);
        }
        if (column == row) continue;
        transpose(block);
        NT_UNROLL for (int i = 0; i < kLanes; i++) store(out + (column + i) * stride_ + row, block[i]);
      }
    });
  }

  i64 rows_, columns_, side_, length_, stride_;
  float *x_, *next_x_;                     // (rows, columns) of T
  float *sums_, *squares_;                 // a product's, and each row's of x
  float *gram_, *step_, *steps_, *spare_;  // (side, stride) of T: g, p(g), and the product of the p since x was written
};

}  // namespace nt
