// Chooses this build's instruction set, and gives the code outside arch/ all that it sees of it.
#pragma once

#if defined(NT_EMULATE_PAIRS)
#include "emulated.h"
namespace nt { using Isa = Emulated; }
#elif defined(__AVX512BF16__)
#include "avx512bf16.h"
namespace nt { using Isa = Avx512Bf16; }
#elif defined(__AVX512F__)
#include "avx512.h"
namespace nt { using Isa = Avx512; }
#elif defined(__AVX2__)
#include "avx2.h"
namespace nt { using Isa = Avx2; }
#elif defined(__aarch64__)
#include "neon.h"
namespace nt { using Isa = Neon; }
#else
#include "portable.h"
namespace nt { using Isa = Portable; }
#endif

namespace nt {

constexpr int kLanes = Isa::kLanes;
constexpr int kCacheFloats = Isa::kCacheFloats;

using Vec = Isa::Vec;
using Ints = Isa::Ints;
using Bits = Isa::Bits;
using Halves = Isa::Halves;

using Fp32Kernel = Isa::Fp32Kernel;
using Bf16Kernel = Isa::Bf16Kernel;

// ---- Memory: the first min(n, kLanes) elements, n > 0. Other lanes load as zero.

template <class V>
NT_INLINE V read(const void* p, i64 n) {
  V v;
  if (__builtin_expect(n >= kLanes, 1)) std::memcpy(&v, p, sizeof v);
  else Isa::read_part(v, p, n);
  return v;
}

template <class V>
NT_INLINE void write(void* p, V v, i64 n) {
  if (__builtin_expect(n >= kLanes, 1)) std::memcpy(p, &v, sizeof v);
  else Isa::write_part(p, v, n);
}

NT_INLINE Vec load(const float* p, i64 n = kLanes) { return read<Vec>(p, n); }
NT_INLINE Vec load(const bf16* p, i64 n = kLanes) { return (Vec)(Isa::widen(read<Halves>(p, n)) << 16); }
NT_INLINE Vec load(const fp16* p, i64 n = kLanes) { return Isa::from_fp16(read<Halves>(p, n)); }
NT_INLINE Ints load(const int32_t* p, i64 n = kLanes) { return (Ints)read<Vec>(p, n); }
NT_INLINE Ints load(const int8_t* p, i64 n = kLanes) { return Isa::load_int8(p, n); }
NT_INLINE void store(float* p, Vec v, i64 n = kLanes) { write(p, v, n); }
NT_INLINE void store(bf16* p, Vec v, i64 n = kLanes) { write(p, Isa::to_bf16(v), n); }

// ---- Arithmetic and shuffles

NT_INLINE Vec splat(float x) { return Isa::splat(x); }
NT_INLINE Ints lane_index() { return Isa::lane_index(); }
NT_INLINE Vec select(Ints mask, Vec yes, Vec no) { return mask ? yes : no; }
NT_INLINE Vec to_float(Ints v) { return __builtin_convertvector(v, Vec); }
NT_INLINE Vec max(Vec a, Vec b) { return Isa::max(a, b); }  // gives b where either is NaN
NT_INLINE Vec magnitude(Vec v) { return (Vec)((Bits)v & 0x7fffffff); }
NT_INLINE Vec sqrt(Vec v) { return Isa::sqrt(v); }
NT_INLINE float sum_lanes(Vec v) { return Isa::sum_lanes(v); }
NT_INLINE void transpose(Vec (&rows)[kLanes]) { Isa::transpose(rows); }

}  // namespace nt
