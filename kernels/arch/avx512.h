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

#include "cpu_features.h"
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

  // As in avx2.h.
  struct ShortKernel : ByteKernel<6, 4> {
    static constexpr int kGroup = 32;
    static constexpr bool kHas16BitSums = true;

    static NT_INLINE Ints multiply_add(Ints sum, Ints a, Ints b) {
      Ints pairs;
      asm volatile("vpmaddubsw %3, %2, %1\n vpaddw %1, %0, %0" : "+v"(sum), "=&v"(pairs) : "v"(b), "v"(a));
      return sum;
    }

    template <int kRows>
    static NT_INLINE void finish(Ints (&sum)[kRows][4], const int32_t* multiples) {
      NT_UNROLL for (int r = 0; r < kRows; r++) {
        __m512i pair = _mm512_set1_epi32(multiples[r]);
        NT_UNROLL for (Ints& each : sum[r]) each = (Ints)_mm512_madd_epi16((__m512i)each, pair);
      }
    }
  };

  struct DotKernel : ByteKernel<6, 4> {
    static NT_INLINE Ints multiply_add(Ints sum, Ints a, Ints b) {
      asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(b), "v"(a));
      return sum;
    }
  };

  template <class Body>
  static void with_int8_kernel(Body body) {
    if (cpu_features() & kAvx512Vnni) body(DotKernel{});
    else body(ShortKernel{});
  }
};

}  // namespace nt
