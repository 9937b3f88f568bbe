// 64-bit Arm: 32 registers of four floats.
#pragma once

#include <arm_neon.h>

#include "cpu_features.h"
#include "generic.h"

namespace nt {

struct Neon : Generic<4> {
  using Fp32Kernel = FloatKernel<6, 4>;
  using Bf16Kernel = Fp32Kernel;

  // Its instructions take both operands signed. Assembly needs no compiler flag, so one build serves all processors.
  struct DotKernel : ByteKernel<6, 4> {
    static constexpr uint32_t kWeightOffset = 0;

    static NT_INLINE Ints weights_at(const uint8_t* p) { return (Ints)veorq_u8(vld1q_u8(p), vdupq_n_u8(128)); }
    static NT_INLINE Ints multiply_add(Ints sum, Ints a, Ints b) {
      asm(".arch armv8.2-a+dotprod\n sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
      return sum;
    }
  };

  // i8mm multiplies two rows by two columns, eight deep. Until `finish`, sum[r][v] and sum[r + 1][v] are such squares.
  struct MatrixKernel : DotKernel {
    static constexpr int kDepthStep = 8;

    template <class, int kRows, class Where>
    static NT_INLINE void add_step(Ints (&sum)[kRows][4], const int8_t* a, Where where) {
      NT_UNROLL for (int v = 0; v < 4; v++) {
        int32x4_t near = (int32x4_t)weights_at(where(4 * v)), far = (int32x4_t)weights_at(where(4 * v) + 64);
        int32x4_t columns[2] = {vzip1q_s32(near, far), vzip2q_s32(near, far)};
        NT_UNROLL for (int r = 0; r < kRows / 2 * 2; r++) {
          int8x16_t rows = vcombine_s8(vld1_s8(a + r / 2 * 2 * kGroup), vld1_s8(a + (r | 1) * kGroup));
          asm(".arch armv8.2-a+dotprod+i8mm\n smmla %0.4s, %1.16b, %2.16b"
              : "+w"(sum[r][v]) : "w"(rows), "w"(columns[r % 2]));
        }
        if constexpr (kRows % 2) {
          Ints& last = sum[kRows - 1][v];
          last = multiply_add(last, word_at(a + (kRows - 1) * kGroup), (Ints)near);
          last = multiply_add(last, word_at(a + (kRows - 1) * kGroup + 4), (Ints)far);
        }
      }
    }

    template <int kRows>
    static NT_INLINE void finish(Ints (&sum)[kRows][4], const int32_t*) {
      NT_UNROLL for (int r = 0; r + 1 < kRows; r += 2) {
        NT_UNROLL for (int v = 0; v < 4; v++) {
          int64x2_t left = (int64x2_t)sum[r][v], right = (int64x2_t)sum[r + 1][v];
          sum[r][v] = (Ints)vzip1q_s64(left, right);
          sum[r + 1][v] = (Ints)vzip2q_s64(left, right);
        }
      }
    }
  };

  template <class Body>
  static void with_int8_kernel(Body body) {
    if (cpu_features() & kI8mm) body(MatrixKernel{});
    else if (cpu_features() & kDotProduct) body(DotKernel{});
    else body(ByteKernel<6, 4>{});
  }
};

}  // namespace nt
