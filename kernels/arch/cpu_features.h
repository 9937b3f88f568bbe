// What this processor and its operating system can run.
#pragma once

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace nt {

enum Feature {
  kAvx2 = 1, kAvx512 = 2, kAvx512Bf16 = 4, kAmx = 8, kAvxVnni = 16, kAvx512Vnni = 32,  // of x86
  kDotProduct = 64, kI8mm = 128,                                                       // of Arm
};

#if defined(__x86_64__)
inline int detect_features() {
  constexpr unsigned kYmmState = 0x6, kZmmState = 0xe0, kTileState = 0x60000;  // registers that the system saves
  constexpr unsigned kAmxBf16Bit = 1u << 22, kAvxVnniBit = 1u << 4, kAvx512Bf16Bit = 1u << 5;
  auto has = [](unsigned word, unsigned bits) { return (word & bits) == bits; };
  unsigned eax, ebx, ecx, edx, saved_state;

  if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || !has(ecx, bit_OSXSAVE | bit_FMA | bit_F16C)) return 0;
  __asm__("xgetbv" : "=a"(saved_state), "=d"(edx) : "c"(0));
  if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx)) return 0;
  if (!has(ebx, bit_AVX2) || !has(saved_state, kYmmState)) return 0;
  unsigned later = 0, unused;
  if (eax >= 1) __get_cpuid_count(7, 1, &later, &unused, &unused, &unused);
  int features = kAvx2 | has(later, kAvxVnniBit) * kAvxVnni;
  if (!has(ebx, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL)) return features;
  if (!has(saved_state, kZmmState)) return features;
  features |= kAvx512 | has(ecx, bit_AVX512VNNI) * kAvx512Vnni | has(later, kAvx512Bf16Bit) * kAvx512Bf16;
  return features | (has(edx, kAmxBf16Bit) && has(saved_state, kTileState)) * kAmx;
}
#elif defined(__aarch64__) && defined(__linux__)
inline int detect_features() {
  if (!(getauxval(AT_HWCAP) & 1 << 20)) return 0;  // HWCAP_ASIMDDP, and below HWCAP2_I8MM
  return kDotProduct | (getauxval(AT_HWCAP2) & 1 << 13 ? kI8mm : 0);
}
#elif defined(__aarch64__) && defined(__APPLE__)
inline int detect_features() {
  int has_i8mm = 0;
  size_t size = sizeof has_i8mm;
  sysctlbyname("hw.optional.arm.FEAT_I8MM", &has_i8mm, &size, nullptr, 0);
  return kDotProduct | (has_i8mm ? kI8mm : 0);
}
#else
inline int detect_features() { return 0; }
#endif

// Tells the core that its thread only waits.
inline void spin_hint() {
#if defined(__x86_64__)
  asm volatile("pause");
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

inline int cpu_features() {
  static const int features = detect_features();  // in a virtual machine, asking is slow
  return features;
}

}  // namespace nt
