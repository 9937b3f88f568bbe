// The base of every instruction set: each primitive in the compiler's vector extensions, for any width.
//
// An instruction set is a struct that derives from Generic, hides the primitives that it has
// instructions for, and names its micro-kernels: Fp32Kernel, Bf16Kernel, and those of with_int8_kernel.
//
// A micro-kernel multiplies 32-bit words. A word holds operands that are neighbours along the summed
// dimension, the depth: one float, two bf16 values, or four bytes. Its members are:
//
//   Operand, kPerWord          what a word holds, and how many
//   Accumulator                a vector of sums
//   kTileRows, kTileVectors    the tile of sums that stays in registers, kTileColumns wide
//   multiply_add(sum, a, b)    sum + the dot product of a's and b's word, in each lane
//
// Those for floating point pack kPerWord vectors of floats into one vector of words:
//
//   pack_along(parts)          parts follow each other along the depth
//   pack_across(rows)          rows lie across the depth: lane i of each goes into word i
//
// Those for int8 derive from ByteKernel.
#pragma once

#include <cstdint>
#include <cstring>

#define NT_INLINE inline __attribute__((always_inline))
#define NT_NOINLINE __attribute__((noinline))
#define NT_LAMBDA __attribute__((always_inline))
#define NT_UNROLL _Pragma("GCC unroll 16")

namespace nt {

using i64 = int64_t;
struct bf16 { uint16_t bits; };
struct fp16 { uint16_t bits; };

template <class T, int kCount>
struct VectorType {
  typedef T type __attribute__((vector_size(sizeof(T) * kCount)));
};

template <class T, int kCount>
using Vector = typename VectorType<T, kCount>::type;

// The first min(n, sizeof(V)) bytes at p, and zeros.
template <class V>
NT_INLINE V read_bytes(const int8_t* p, i64 n) {
  V v{};
  if (__builtin_expect(n >= i64(sizeof v), 1)) std::memcpy(&v, p, sizeof v);
  else std::memcpy(&v, p, n);
  return v;
}

template <int kWidth>
struct Generic {
  static constexpr int kLanes = kWidth;
  static constexpr int kCacheFloats = 48 << 10;  // the share of L2 that a packed operand may take

  using Vec = Vector<float, kLanes>;
  using Ints = Vector<int32_t, kLanes>;
  using Bits = Vector<uint32_t, kLanes>;
  using Halves = Vector<uint16_t, kLanes>;

  static NT_INLINE Vec splat(float x) { return x - Vec{}; }

  static NT_INLINE Ints lane_index() {
    Ints index{};
    NT_UNROLL for (int i = 0; i < kLanes; i++) index[i] = i;
    return index;
  }

  // ---- Partial vectors: the first n lanes, 0 < n < kLanes. No byte beyond them is touched.

  template <class V>
  static NT_NOINLINE V copy_to_vector(const void* p, i64 bytes) {
    V v{};
    std::memcpy(&v, p, bytes);
    return v;
  }

  template <class V>
  static NT_INLINE void read_part(V& v, const void* p, i64 n) { v = copy_to_vector<V>(p, n * sizeof(v[0])); }

  template <class V>
  static NT_NOINLINE void write_part(void* p, V v, i64 n) { std::memcpy(p, &v, n * sizeof(v[0])); }

  // ---- Conversions

  static NT_INLINE Bits widen(Halves h) { return __builtin_convertvector(h, Bits); }

  static NT_INLINE Vec from_fp16(Halves h) {
    Bits bits = widen(h);
    Bits magnitude = (bits & 0x7fff) << 13;
    Vec value = (Vec)magnitude * 0x1p112f;                             // moves the exponent's bias from 15 to 127
    value = value >= 65536.f ? (Vec)(magnitude | 0x7f800000) : value;  // infinity and NaN
    return (Vec)((Bits)value | (bits & 0x8000) << 16);
  }

  // Rounds to nearest, ties to even.
  static NT_INLINE Halves to_bf16(Vec v) {
    Bits rounded = (Bits)v + 0x7fff + ((Bits)v >> 16 & 1);
    rounded = (Bits)(v == v ? (Vec)rounded : splat(__builtin_nanf("")));
    return __builtin_convertvector(rounded >> 16, Halves);
  }

  // The low byte of each lane.
  template <int kCount>
  static NT_INLINE void store_low_bytes(int8_t* p, const Ints (&parts)[kCount]) {
    NT_UNROLL for (int i = 0; i < kCount; i++) {
      auto bytes = __builtin_convertvector(parts[i], Vector<int8_t, kLanes>);
      std::memcpy(p + i * kLanes, &bytes, kLanes);
    }
  }

  static NT_INLINE Ints load_int8(const int8_t* p, i64 n) {
    return __builtin_convertvector(read_bytes<Vector<int8_t, kLanes>>(p, n), Ints);
  }

  // ---- Arithmetic and shuffles

  static NT_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }

  static NT_INLINE Vec sqrt(Vec v) {
    NT_UNROLL for (int i = 0; i < kLanes; i++) v[i] = __builtin_sqrtf(v[i]);
    return v;
  }

  static NT_INLINE float sum_lanes(Vec v) {
    NT_UNROLL for (int half = kLanes / 2; half > 0; half /= 2) {
      NT_UNROLL for (int i = 0; i < half; i++) v[i] += v[i + half];
    }
    return v[0];
  }

  static NT_INLINE void transpose(Vec (&rows)[kLanes]) {
    Vec columns[kLanes];
    for (int i = 0; i < kLanes; i++) {
      if constexpr (kLanes == 4) {
        columns[i] = Vec{rows[0][i], rows[1][i], rows[2][i], rows[3][i]};
      } else {
        for (int j = 0; j < kLanes; j++) columns[i][j] = rows[j][i];
      }
    }
    NT_UNROLL for (int i = 0; i < kLanes; i++) rows[i] = columns[i];
  }

  // ---- Micro-kernels

  // The types and the tile shape. A micro-kernel adds its packing and its multiply_add.
  template <class OperandType, class AccumulatorType, int kRows, int kVectors>
  struct MicroKernel {
    using Operand = OperandType;
    using Accumulator = AccumulatorType;
    static constexpr i64 kPerWord = 4 / sizeof(Operand);
    static constexpr int kTileRows = kRows;
    static constexpr int kTileVectors = kVectors;
    static constexpr int kTileColumns = kVectors * kLanes;

    // What a matrix unit changes: see gemm/unit_tile.h.
    static constexpr bool kIsUnit = false;
    static constexpr i64 kWordStep = 1;     // words that are multiplied at once
    static constexpr i64 kCacheShares = 1;  // of kCacheFloats, for a block of a matmul
    struct InUse {};                        // lives as long as a task multiplies
  };

  // Also serves bf16, widened, where no instruction multiplies it.
  template <int kRows, int kVectors>
  struct FloatKernel : MicroKernel<float, Vec, kRows, kVectors> {
    static NT_INLINE Vec pack_along(const Vec (&parts)[1]) { return parts[0]; }
    static NT_INLINE Vec pack_across(const Vec (&rows)[1]) { return rows[0]; }
    static NT_INLINE Vec multiply_add(Vec sum, Vec a, Vec b) { return sum + a * b; }
  };

  // b holds the weights, which are stored unsigned.
  template <int kTallest, int kVectors>
  struct ByteKernel : MicroKernel<int8_t, Ints, kTallest, kVectors> {
    static constexpr int kGroup = 64;               // values of a's row that share a scale
    static constexpr int kDepthStep = 4;            // of add_step
    static constexpr uint32_t kWeightOffset = 128;  // that weights_at leaves in each
    static constexpr bool kHas16BitSums = false;    // two in each lane, until `finish`

    static NT_INLINE Ints weights_at(const uint8_t* p) { return read_bytes<Ints>((const int8_t*)p, sizeof(Ints)); }
    static NT_INLINE Ints word_at(const int8_t* p) { return Ints{} + read_bytes<int32_t>(p, 4); }

    static NT_INLINE Ints multiply_add(Ints sum, Ints a, Ints b) {
      NT_UNROLL for (int shift = 0; shift <= 24; shift += 8) {
        sum += (Ints)((Bits)b << shift >> 24) * ((Ints)((Bits)a << shift) >> 24);
      }
      return sum;
    }

    // a's rows are a group apart, and where(column) points to that column's word.
    template <class Kernel, int kRows, class Where>
    static NT_INLINE void add_step(Ints (&sum)[kRows][kVectors], const int8_t* a, Where where) {
      Ints b[kVectors];
      NT_UNROLL for (int v = 0; v < kVectors; v++) b[v] = Kernel::weights_at(where(v * kLanes));
      NT_UNROLL for (int r = 0; r < kRows; r++) {
        Ints word = word_at(a + r * Kernel::kGroup);
        NT_UNROLL for (int v = 0; v < kVectors; v++) sum[r][v] = Kernel::multiply_add(sum[r][v], word, b[v]);
      }
    }

    template <int kRows>
    static NT_INLINE void finish(Ints (&)[kRows][kVectors], const int32_t* /* multiples */) {}
  };

  template <class Body>
  static void with_int8_kernel(Body body) { body(ByteKernel<6, kLanes < 16 ? 2 : 4>{}); }
};

}  // namespace nt
