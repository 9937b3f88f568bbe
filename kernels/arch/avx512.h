// AVX-512 F, DQ, BW and VL: 32 registers of sixteen floats.
#pragma once

// GCC 12 warns of the lanes that its own intrinsics leave undefined on purpose.
#pragma GCC diagnostic push
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "generic.h"

namespace nt {

struct Avx512 : Generic<16> {
  static constexpr int kCacheFloats = 128 << 10;

  static NT_INLINE __mmask16 first_lanes(i64 n) { return (1u << n) - 1; }
  static NT_INLINE void read_part(Vec& v, const void* p, i64 n) { v = _mm512_maskz_loadu_ps(first_lanes(n), p); }
  static NT_INLINE void write_part(void* p, Vec v, i64 n) { _mm512_mask_storeu_ps(p, first_lanes(n), v); }
  static NT_INLINE void read_part(Halves& v, const void* p, i64 n) {
    v = (Halves)_mm256_maskz_loadu_epi16(first_lanes(n), p);
  }
  static NT_INLINE void write_part(void* p, Halves v, i64 n) {
    _mm256_mask_storeu_epi16(p, first_lanes(n), (__m256i)v);
  }

  static NT_INLINE Bits widen(Halves h) { return (Bits)_mm512_cvtepu16_epi32((__m256i)h); }
  static NT_INLINE Vec from_fp16(Halves h) { return _mm512_cvtph_ps((__m256i)h); }
  static NT_INLINE Ints load_int8(const int8_t* p, i64 n) {
    return (Ints)_mm512_cvtepi8_epi32(read_bytes<__m128i>(p, n));
  }

  static NT_INLINE Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }
  static NT_INLINE Vec sqrt(Vec v) { return _mm512_sqrt_ps(v); }
  static NT_INLINE float sum_lanes(Vec v) { return _mm512_reduce_add_ps(v); }

  // Four perfect shuffles.
  static NT_INLINE void transpose(Vec (&rows)[kLanes]) {
    Vec next[kLanes];
    Ints low = (lane_index() >> 1) + (lane_index() & 1) * kLanes;
    Ints high = low + kLanes / 2;
    NT_UNROLL for (int round = 0; round < 4; round++) {
      NT_UNROLL for (int i = 0; i < 8; i++) {
        next[2 * i] = _mm512_permutex2var_ps(rows[i], (__m512i)low, rows[i + 8]);
        next[2 * i + 1] = _mm512_permutex2var_ps(rows[i], (__m512i)high, rows[i + 8]);
      }
      NT_UNROLL for (int i = 0; i < kLanes; i++) rows[i] = next[i];
    }
  }

  using Fp32Kernel = FloatKernel<6, 4>;
  using Bf16Kernel = Fp32Kernel;

  struct Int8Kernel : MicroKernel<int16_t, Ints, 6, 4> {
    static constexpr int32_t kWeightOffset = 0;

    static NT_INLINE Ints load_words(const int8_t* p, i64 n) {
      return (Ints)_mm512_cvtepi8_epi16(read_bytes<__m256i>(p, n));
    }
    static NT_INLINE Ints multiply_add(Ints sum, Ints a, Ints b) {
      return sum + (Ints)_mm512_madd_epi16((__m512i)b, (__m512i)a);
    }
  };
};

}  // namespace nt
