// Intel's matrix unit. Assembly needs no compiler flag, and GCC 12's intrinsics hide that they read memory.
#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include "cpu_features.h"
#include "generic.h"

namespace nt {

// Eight tiles of 16 x 16 words. Strides count words.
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

  template <int kTile>
  static NT_INLINE void clear() { asm volatile("tilezero %%tmm%c0" ::"i"(kTile)); }

  // If kOnce, the words pass through the L1 cache without pushing others out.
  template <int kTile, bool kOnce = false>
  static NT_INLINE void load(const float* p, i64 stride) {
    if (kOnce) asm volatile("tileloaddt1 (%0,%1,4), %%tmm%c2" ::"r"(p), "r"(stride), "i"(kTile) : "memory");
    else asm volatile("tileloadd (%0,%1,4), %%tmm%c2" ::"r"(p), "r"(stride), "i"(kTile) : "memory");
  }

  template <int kTile>
  static NT_INLINE void store(float* p, i64 stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,4)" ::"r"(p), "r"(stride), "i"(kTile) : "memory");
  }

  // sum += left x right, whose words are pairs of bf16 values.
  template <int kSum, int kLeft, int kRight>
  static NT_INLINE void multiply_add() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSum), "i"(kLeft), "i"(kRight));
  }
};

}  // namespace nt
