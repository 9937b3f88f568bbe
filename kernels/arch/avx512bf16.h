// AVX-512 with dot products of two bf16 values.
#pragma once

#include "avx512.h"

#if defined(__linux__) && (__GNUC__ >= 11 || __clang_major__ >= 12)
#include "amx.h"
#define NT_MATRIX_UNIT Amx
#endif

namespace nt {

struct Avx512Bf16 : Avx512 {
  static NT_INLINE Halves to_bf16(Vec v) { return (Halves)_mm512_cvtneps_pbh(v); }

  struct Bf16Kernel : MicroKernel<bf16, Vec, 6, 4> {
    static NT_INLINE Vec pack_along(const Vec (&parts)[2]) { return (Vec)_mm512_cvtne2ps_pbh(parts[1], parts[0]); }
    static NT_INLINE Vec pack_across(const Vec (&rows)[2]) {
      Bits interleave = (Bits)lane_index() * 0x10001 + (kLanes << 16);
      return (Vec)_mm512_permutexvar_epi16((__m512i)interleave, (__m512i)pack_along(rows));
    }
    static NT_INLINE Vec multiply_add(Vec sum, Vec a, Vec b) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }
  };
};

}  // namespace nt
