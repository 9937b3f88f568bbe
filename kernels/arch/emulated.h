// avx512bf16.h's width, tiles and words without its instructions. Slow, but with it any processor
// can test the code in gemm/ and ops/ that only that build reaches.
#pragma once

#include "generic.h"

namespace nt {

struct Emulated : Generic<16> {
  static constexpr int kCacheFloats = 128 << 10;

  using Fp32Kernel = FloatKernel<6, 4>;

  struct Bf16Kernel : MicroKernel<bf16, Vec, 6, 4> {
    static NT_INLINE Vec pack_along(const Vec (&parts)[2]) {
      Halves halves[2] = {to_bf16(parts[0]), to_bf16(parts[1])};
      Vec words;
      std::memcpy(&words, halves, sizeof words);
      return words;
    }
    static NT_INLINE Vec pack_across(const Vec (&rows)[2]) {
      return (Vec)(widen(to_bf16(rows[0])) | widen(to_bf16(rows[1])) << 16);
    }
    static NT_INLINE Vec multiply_add(Vec sum, Vec a, Vec b) {
      sum += (Vec)((Bits)a & 0xffff0000) * (Vec)((Bits)b & 0xffff0000);
      return sum + (Vec)((Bits)a << 16) * (Vec)((Bits)b << 16);
    }
  };
};

// As in amx.h.
struct EmulatedUnit {
  using Vec = Emulated::Vec;
  static inline thread_local Vec tiles[8][16];

  static bool is_usable() { return true; }
  struct InUse {};

  template <int kTile>
  static void clear() { std::memset(tiles[kTile], 0, sizeof tiles[kTile]); }

  template <int kTile, bool kOnce = false>
  static void load(const float* p, i64 stride) {
    for (int row = 0; row < 16; row++) std::memcpy(&tiles[kTile][row], p + row * stride, sizeof(Vec));
  }

  template <int kTile>
  static void store(float* p, i64 stride) {
    for (int row = 0; row < 16; row++) std::memcpy(p + row * stride, &tiles[kTile][row], sizeof(Vec));
  }

  template <int kSum, int kLeft, int kRight>
  static void multiply_add() {
    for (int row = 0; row < 16; row++) {
      for (int word = 0; word < 16; word++) {
        Vec left = (Vec)(Emulated::Bits{} + ((Emulated::Bits)tiles[kLeft][row])[word]);
        tiles[kSum][row] = Emulated::Bf16Kernel::multiply_add(tiles[kSum][row], left, tiles[kRight][word]);
      }
    }
  }
};
#define NT_MATRIX_UNIT EmulatedUnit

}  // namespace nt
