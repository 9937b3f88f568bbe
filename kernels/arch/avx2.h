// AVX2 with FMA and F16C: 16 registers of eight floats.
#pragma once

#include <immintrin.h>

#include "cpu_features.h"
#include "generic.h"

namespace nt {

struct Avx2 : Generic<8> {
  using Generic::read_part;  // there are no masked moves of 16-bit lanes
  using Generic::write_part;

  static NT_INLINE __m256i first_lanes(i64 n) { return (__m256i)(lane_index() < int32_t(n)); }
  static NT_INLINE void read_part(Vec& v, const void* p, i64 n) {
    v = _mm256_maskload_ps((const float*)p, first_lanes(n));
  }
  static NT_INLINE void write_part(void* p, Vec v, i64 n) { _mm256_maskstore_ps((float*)p, first_lanes(n), v); }

  static NT_INLINE Bits widen(Halves h) { return (Bits)_mm256_cvtepu16_epi32((__m128i)h); }
  static NT_INLINE Vec from_fp16(Halves h) { return _mm256_cvtph_ps((__m128i)h); }
  static NT_INLINE Ints load_int8(const int8_t* p, i64 n) {
    return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read_bytes<int64_t>(p, n)));
  }

  template <int kCount>
  static NT_INLINE void store_low_bytes(int8_t* p, const Ints (&parts)[kCount]) {
    NT_UNROLL for (int i = 0; i < kCount; i += 4, p += 32) {
      auto low = [&](int j) NT_LAMBDA { return (__m256i)(parts[i + j] & 255); };
      __m256i bytes = _mm256_packus_epi16(_mm256_packus_epi32(low(0), low(1)), _mm256_packus_epi32(low(2), low(3)));
      _mm256_storeu_si256((__m256i*)p, _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
    }
  }

  static NT_INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
  static NT_INLINE Vec sqrt(Vec v) { return _mm256_sqrt_ps(v); }

  // Two perfect shuffles inside the 128-bit halves, then an exchange of halves.
  static NT_INLINE void transpose(Vec (&rows)[kLanes]) {
    Vec next[kLanes];
    NT_UNROLL for (int round = 0; round < 2; round++) {
      NT_UNROLL for (int i = 0; i < 4; i++) {
        int group = i / 2 * 4, j = i % 2;
        next[group + 2 * j] = _mm256_unpacklo_ps(rows[group + j], rows[group + j + 2]);
        next[group + 2 * j + 1] = _mm256_unpackhi_ps(rows[group + j], rows[group + j + 2]);
      }
      NT_UNROLL for (int i = 0; i < kLanes; i++) rows[i] = next[i];
    }
    NT_UNROLL for (int i = 0; i < 4; i++) {
      rows[i] = _mm256_permute2f128_ps(next[i], next[i + 4], 0x20);
      rows[i + 4] = _mm256_permute2f128_ps(next[i], next[i + 4], 0x31);
    }
  }

  using Fp32Kernel = FloatKernel<6, 2>;
  using Bf16Kernel = Fp32Kernel;

  // Two instructions for 32 products. Assembly, because compilers reorder the additions until they spill.
  struct ShortKernel : ByteKernel<6, 2> {
    static constexpr int kGroup = 32;
    static constexpr bool kHas16BitSums = true;

    static NT_INLINE Ints multiply_add(Ints sum, Ints a, Ints b) {
      Ints pairs;
      asm volatile("vpmaddubsw %3, %2, %1\n vpaddw %1, %0, %0" : "+x"(sum), "=&x"(pairs) : "x"(b), "x"(a));
      return sum;
    }

    template <int kRows>
    static NT_INLINE void finish(Ints (&sum)[kRows][2], const int32_t* multiples) {
      NT_UNROLL for (int r = 0; r < kRows; r++) {
        __m256i pair = _mm256_set1_epi32(multiples[r]);
        NT_UNROLL for (Ints& each : sum[r]) each = (Ints)_mm256_madd_epi16((__m256i)each, pair);
      }
    }
  };

  struct DotKernel : ByteKernel<6, 2> {
    static NT_INLINE Ints multiply_add(Ints sum, Ints a, Ints b) {
      asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(b), "x"(a));
      return sum;
    }
  };

  template <class Body>
  static void with_int8_kernel(Body body) {
#if __GNUC__ >= 12 || __clang_major__ >= 12  // older systems' assemblers lack it
    if (cpu_features() & kAvxVnni) return body(DotKernel{});
#endif
    body(ShortKernel{});
  }
};

}  // namespace nt
