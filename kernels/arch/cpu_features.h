// What this processor and its operating system can run.
#pragma once

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace nt {

enum Feature { kAvx2 = 1, kAvx512 = 2, kAvx512Bf16 = 4, kAmx = 8 };

#if defined(__x86_64__)
inline int cpu_features() {
  constexpr unsigned kYmmState = 0x6, kZmmState = 0xe0, kTileState = 0x60000;  // registers that the system saves
  constexpr unsigned kAmxBf16Bit = 1u << 22, kAvx512Bf16Bit = 1u << 5;
  auto has = [](unsigned word, unsigned bits) { return (word & bits) == bits; };
  unsigned eax, ebx, ecx, edx, saved_state;

  if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || !has(ecx, bit_OSXSAVE | bit_FMA | bit_F16C)) return 0;
  __asm__("xgetbv" : "=a"(saved_state), "=d"(edx) : "c"(0));
  if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx)) return 0;
  if (!has(ebx, bit_AVX2) || !has(saved_state, kYmmState)) return 0;
  if (!has(ebx, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL)) return kAvx2;
  if (!has(saved_state, kZmmState)) return kAvx2;

  int features = kAvx2 | kAvx512;
  if (has(edx, kAmxBf16Bit) && has(saved_state, kTileState)) features |= kAmx;
  bool has_vnni = has(ecx, bit_AVX512VNNI);
  if (has_vnni && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && has(eax, kAvx512Bf16Bit)) features |= kAvx512Bf16;
  return features;
}
#else
inline int cpu_features() { return 0; }
#endif

}  // namespace nt
