// All that depends on the instruction set. The other headers see only Vec and these functions.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>
#endif

#define NT_INLINE inline __attribute__((always_inline))
#define NT_LAMBDA __attribute__((always_inline))
#define NT_UNROLL _Pragma("GCC unroll 16")

namespace nt {

using i64 = int64_t;
struct bf16 { uint16_t bits; };
struct fp16 { uint16_t bits; };

// kTileVectors: the width of the matmul's register tile. kCacheFloats: the share of L2 that a
// packed operand may take.
#if defined(__AVX512F__) || defined(NT_EMULATE_PAIRS)
constexpr int kLanes = 16, kTileVectors = 4, kCacheFloats = 128 << 10;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kTileVectors = 2, kCacheFloats = 48 << 10;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kTileVectors = 4, kCacheFloats = 48 << 10;
#else
constexpr int kLanes = 4, kTileVectors = 2, kCacheFloats = 48 << 10;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

NT_INLINE Vec splat(float x) { return x - Vec{}; }

NT_INLINE Ints lane_index() {
  Ints index{};
  NT_UNROLL for (int i = 0; i < kLanes; i++) index[i] = i;
  return index;
}

NT_INLINE Vec select(Ints mask, Vec yes, Vec no) { return mask ? yes : no; }

// ---- Partial vectors: the first n lanes, 0 < n < kLanes. No byte beyond them is touched.

#if defined(__AVX512F__)
NT_INLINE void read_part(Vec& v, const void* p, i64 n) { v = _mm512_maskz_loadu_ps((1u << n) - 1, p); }
NT_INLINE void write_part(void* p, Vec v, i64 n) { _mm512_mask_storeu_ps(p, (1u << n) - 1, v); }
NT_INLINE void read_part(Halves& v, const void* p, i64 n) {
  v = (Halves)_mm256_maskz_loadu_epi16((1u << n) - 1, p);
}
NT_INLINE void write_part(void* p, Halves v, i64 n) {
  _mm256_mask_storeu_epi16(p, (1u << n) - 1, (__m256i)v);
}
#else
#if defined(__AVX2__)
NT_INLINE __m256i first_lanes(i64 n) { return (__m256i)(lane_index() < int32_t(n)); }
NT_INLINE void read_part(Vec& v, const void* p, i64 n) { v = _mm256_maskload_ps((const float*)p, first_lanes(n)); }
NT_INLINE void write_part(void* p, Vec v, i64 n) { _mm256_maskstore_ps((float*)p, first_lanes(n), v); }
#endif
template <class V>
__attribute__((noinline)) V read_bytes(const void* p, i64 bytes) {
  V v{};
  std::memcpy(&v, p, bytes);
  return v;
}
template <class V>
NT_INLINE void read_part(V& v, const void* p, i64 n) { v = read_bytes<V>(p, n * sizeof(v[0])); }
template <class V>
__attribute__((noinline)) void write_part(void* p, V v, i64 n) { std::memcpy(p, &v, n * sizeof(v[0])); }
#endif

template <class V>
NT_INLINE V read(const void* p, i64 n) {
  V v;
  if (__builtin_expect(n >= kLanes, 1)) std::memcpy(&v, p, sizeof v);
  else read_part(v, p, n);
  return v;
}

template <class V>
NT_INLINE void write(void* p, V v, i64 n) {
  if (__builtin_expect(n >= kLanes, 1)) std::memcpy(p, &v, sizeof v);
  else write_part(p, v, n);
}

// ---- 16-bit floats

NT_INLINE Bits widen(Halves h) {
#if defined(__AVX512F__)
  return (Bits)_mm512_cvtepu16_epi32((__m256i)h);
#elif defined(__AVX2__)
  return (Bits)_mm256_cvtepu16_epi32((__m128i)h);
#else
  return __builtin_convertvector(h, Bits);
#endif
}

NT_INLINE Vec from_fp16(Halves h) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps((__m256i)h);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)h);
#else
  Bits bits = widen(h), magnitude = (bits & 0x7fff) << 13;
  Vec value = (Vec)magnitude * 0x1p112f;  // moves the exponent's bias from 15 to 127
  value = select(value >= 65536.f, (Vec)(magnitude | 0x7f800000), value);
  return (Vec)((Bits)value | (bits & 0x8000) << 16);
#endif
}

// Rounds to nearest, ties to even.
NT_INLINE Halves to_bf16(Vec v) {
#if defined(__AVX512BF16__)
  return (Halves)_mm512_cvtneps_pbh(v);
#else
  Bits rounded = (Bits)v + 0x7fff + ((Bits)v >> 16 & 1);
  rounded = (Bits)select(v == v, (Vec)rounded, splat(__builtin_nanf("")));
  return __builtin_convertvector(rounded >> 16, Halves);
#endif
}

// The first min(n, kLanes) elements, n > 0; other lanes load as zero.
NT_INLINE Vec load(const float* p, i64 n = kLanes) { return read<Vec>(p, n); }
NT_INLINE Vec load(const bf16* p, i64 n = kLanes) { return (Vec)(widen(read<Halves>(p, n)) << 16); }
NT_INLINE Vec load(const fp16* p, i64 n = kLanes) { return from_fp16(read<Halves>(p, n)); }
NT_INLINE void store(float* p, Vec v, i64 n = kLanes) { write(p, v, n); }
NT_INLINE void store(bf16* p, Vec v, i64 n = kLanes) { write(p, to_bf16(v), n); }

// ---- Pairs: two bf16 values in each 32-bit lane, which one instruction multiplies and sums.

#if defined(__AVX512BF16__)
constexpr bool kHasBf16Dot = true;

NT_INLINE Vec dot_pairs(Vec sum, Vec a, Vec b) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }

// first[0], first[1], ..., second[0], second[1], ...
NT_INLINE Vec pairs_along(Vec first, Vec second) { return (Vec)_mm512_cvtne2ps_pbh(second, first); }

// first[0], second[0], first[1], second[1], ...
NT_INLINE Vec pairs_across(Vec first, Vec second) {
  Bits order = (Bits)lane_index() * 0x10001 + (kLanes << 16);
  return (Vec)_mm512_permutexvar_epi16((__m512i)order, (__m512i)pairs_along(first, second));
}
#elif defined(NT_EMULATE_PAIRS)  // slow: lets any processor test the code for pairs, VNNI and 16 lanes
constexpr bool kHasBf16Dot = true;

NT_INLINE Vec dot_pairs(Vec sum, Vec a, Vec b) {
  return sum + (Vec)((Bits)a & 0xffff0000) * (Vec)((Bits)b & 0xffff0000) + (Vec)((Bits)a << 16) * (Vec)((Bits)b << 16);
}

NT_INLINE Vec pairs_along(Vec first, Vec second) {
  Halves both[2] = {to_bf16(first), to_bf16(second)};
  return read<Vec>(both, kLanes);
}

NT_INLINE Vec pairs_across(Vec first, Vec second) { return (Vec)(widen(to_bf16(first)) | widen(to_bf16(second)) << 16); }
#else
constexpr bool kHasBf16Dot = false;

// Named only in branches that kHasBf16Dot discards.
Vec dot_pairs(Vec sum, Vec a, Vec b);
Vec pairs_along(Vec first, Vec second);
Vec pairs_across(Vec first, Vec second);
#endif

// ---- Integers: each 32-bit lane is a word of four bytes with VNNI, else of two 16-bit values.

#if defined(__AVX512VNNI__) || defined(NT_EMULATE_PAIRS)
using WordPart = int8_t;
constexpr int32_t kWeightOffset = 128;  // VNNI takes one operand unsigned
#else
using WordPart = int16_t;
constexpr int32_t kWeightOffset = 0;
#endif
constexpr int kIntsPerWord = 4 / sizeof(WordPart);
constexpr uint32_t kWeightFlip = kWeightOffset * 0x01010101u;  // adds the offset to each byte

// The first min(n, kCount) bytes, and zeros.
template <int kCount, class V>
NT_INLINE V some_bytes(const int8_t* p, i64 n) {
  V v{};
  if (__builtin_expect(n >= kCount, 1)) std::memcpy(&v, p, kCount);
  else std::memcpy(&v, p, n);
  return v;
}

// A signed byte in each lane.
NT_INLINE Ints load_bytes(const int8_t* p, i64 n) {
#if defined(__AVX512F__)
  return (Ints)_mm512_cvtepi8_epi32(some_bytes<16, __m128i>(p, n));
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(some_bytes<8, int64_t>(p, n)));
#else
  typedef int8_t Bytes __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(some_bytes<kLanes, Bytes>(p, n), Ints);
#endif
}

// A vector of words from neighbouring bytes.
NT_INLINE Ints ints_along(const int8_t* p, i64 n) {
#if defined(__AVX512VNNI__) || defined(NT_EMULATE_PAIRS)
  return some_bytes<4 * kLanes, Ints>(p, n);
#elif defined(__AVX512F__)
  return (Ints)_mm512_cvtepi8_epi16(some_bytes<32, __m256i>(p, n));
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepi8_epi16(some_bytes<16, __m128i>(p, n));
#else
  typedef int8_t Bytes __attribute__((vector_size(2 * kLanes)));
  typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));
  return (Ints) __builtin_convertvector(some_bytes<2 * kLanes, Bytes>(p, n), Shorts);
#endif
}

// The low bits of each lane.
NT_INLINE void store_parts(WordPart* p, Ints v) {
  typedef WordPart Parts __attribute__((vector_size(sizeof(WordPart) * kLanes)));
  Parts parts = __builtin_convertvector(v, Parts);
  std::memcpy(p, &parts, sizeof parts);
}

NT_INLINE Ints dot_ints(Ints sum, Ints weights, Ints values) {
#if defined(__AVX512VNNI__)
  return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)values);
#elif defined(__AVX512F__) && !defined(NT_EMULATE_PAIRS)
  return sum + (Ints)_mm512_madd_epi16((__m512i)weights, (__m512i)values);
#elif defined(__AVX2__) && !defined(NT_EMULATE_PAIRS)
  return sum + (Ints)_mm256_madd_epi16((__m256i)weights, (__m256i)values);
#else
  constexpr int kRest = 32 - 8 * sizeof(WordPart);
  NT_UNROLL for (int up = 0; up <= kRest; up += 8 * sizeof(WordPart)) {
    Bits weight = (Bits)weights << up;
    sum += (kWeightOffset ? (Ints)(weight >> kRest) : (Ints)weight >> kRest) * ((Ints)((Bits)values << up) >> kRest);
  }
  return sum;
#endif
}

// ---- Arithmetic and shuffles

// Gives b where either is NaN.
NT_INLINE Vec max(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return select(a > b, a, b);
#endif
}

NT_INLINE Vec sqrt(Vec v) {
#if defined(__AVX512F__)
  return _mm512_sqrt_ps(v);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(v);
#else
  NT_UNROLL for (int i = 0; i < kLanes; i++) v[i] = __builtin_sqrtf(v[i]);
  return v;
#endif
}

NT_INLINE float sum_lanes(Vec v) {
#if defined(__AVX512F__)
  return _mm512_reduce_add_ps(v);
#else
  NT_UNROLL for (int half = kLanes / 2; half > 0; half /= 2) {
    NT_UNROLL for (int i = 0; i < half; i++) v[i] += v[i + half];
  }
  return v[0];
#endif
}

NT_INLINE void transpose(Vec (&rows)[kLanes]) {
  Vec next[kLanes];
#if defined(__AVX512F__)
  // Four perfect shuffles.
  Ints low = (lane_index() >> 1) + (lane_index() & 1) * kLanes, high = low + kLanes / 2;
  NT_UNROLL for (int round = 0; round < 4; round++) {
    NT_UNROLL for (int i = 0; i < 8; i++) {
      next[2 * i] = _mm512_permutex2var_ps(rows[i], (__m512i)low, rows[i + 8]);
      next[2 * i + 1] = _mm512_permutex2var_ps(rows[i], (__m512i)high, rows[i + 8]);
    }
    NT_UNROLL for (int i = 0; i < kLanes; i++) rows[i] = next[i];
  }
#elif defined(__AVX2__)
  // Two perfect shuffles inside the 128-bit halves, then an exchange of halves.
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
#else
  for (int i = 0; i < kLanes; i++) {
    if constexpr (kLanes == 4) next[i] = Vec{rows[0][i], rows[1][i], rows[2][i], rows[3][i]};
    else for (int j = 0; j < kLanes; j++) next[i][j] = rows[j][i];
  }
  NT_UNROLL for (int i = 0; i < kLanes; i++) rows[i] = next[i];
#endif
}

// ---- What this processor and its operating system can run

enum Feature { kAvx2 = 1, kAvx512 = 2, kAvx512Bf16 = 4, kAmx = 8 };

inline int cpu_features() {
  int features = 0;
#if defined(__x86_64__)
  auto has = [](unsigned word, unsigned bits) { return (word & bits) == bits; };
  unsigned a, b, c, d, saved_state;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !has(c, bit_OSXSAVE | bit_FMA | bit_F16C)) return 0;
  __asm__("xgetbv" : "=a"(saved_state), "=d"(d) : "c"(0));
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !has(b, bit_AVX2) || !has(saved_state, 0x6)) return 0;
  features = kAvx2;
  if (!has(b, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL) || !has(saved_state, 0xe0)) {
    return features;
  }
  features |= kAvx512;
  if (has(d, 1u << 22) && has(saved_state, 0x60000)) features |= kAmx;
  if (has(c, bit_AVX512VNNI) && __get_cpuid_count(7, 1, &a, &b, &c, &d) && has(a, 1u << 5)) features |= kAvx512Bf16;
#endif
  return features;
}

}  // namespace nt
