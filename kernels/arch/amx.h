// Intel's matrix unit. Assembly needs no compiler flag, and GCC 12's intrinsics hide that they read memory.
#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include "cpu_features.h"
#include "generic.h"

namespace nt {

// Eight tiles of 16 x 16 words: 0 to 3 hold sums, 4 and 5 the left operand, 6 and 7 the right one.
struct Amx {
  static bool is_usable() {
    constexpr long kRequestPermission = 0x1023, kTileData = 18;
    static const bool usable = (cpu_features() & kAmx) && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
    return usable;
  }

  // A thread's tiles have their shape while one of these lives. torch gives them others.
  struct InUse {
    InUse() {
      static constexpr struct alignas(64) {
        uint8_t palette = 1, unused[15] = {};
        uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
        uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
      } kShapes;
      asm volatile("ldtilecfg %0" ::"m"(kShapes));
    }
    ~InUse() { asm volatile("tilerelease"); }
  };

  static NT_INLINE void clear() { asm volatile("tilezero %tmm0; tilezero %tmm1; tilezero %tmm2; tilezero %tmm3"); }

  // Adds a (32, 16 words) x b (16 words, 32) to the sums. b passes through the L1 cache without pushing a out.
  static NT_INLINE void multiply_add(const float* a, i64 a_stride, const float* b, i64 b_stride) {
    asm volatile(
        "tileloadd (%0,%2), %%tmm4; tileloaddt1 (%3,%5), %%tmm6; tdpbf16ps %%tmm6, %%tmm4, %%tmm0;"
        "tileloaddt1 (%4,%5), %%tmm7; tdpbf16ps %%tmm7, %%tmm4, %%tmm1;"
        "tileloadd (%1,%2), %%tmm5; tdpbf16ps %%tmm6, %%tmm5, %%tmm2; tdpbf16ps %%tmm7, %%tmm5, %%tmm3"
        :
        : "r"(a), "r"(a + 16 * a_stride), "r"(4 * a_stride), "r"(b), "r"(b + 16), "r"(4 * b_stride)
        : "memory");
  }

  static NT_INLINE void store_sums(float* out, i64 stride) {
    asm volatile(
        "tilestored %%tmm0, (%0,%2); tilestored %%tmm1, 64(%0,%2);"
        "tilestored %%tmm2, (%1,%2); tilestored %%tmm3, 64(%1,%2)"
        :
        : "r"(out), "r"(out + 16 * stride), "r"(4 * stride)
        : "memory");
  }
};

}  // namespace nt
