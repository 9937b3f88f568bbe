// 64-bit Arm: 32 registers of four floats.
#pragma once

#include "generic.h"

namespace nt {

struct Neon : Generic<4> {
  using Fp32Kernel = FloatKernel<6, 4>;
  using Bf16Kernel = Fp32Kernel;
  using Int8Kernel = Int16Kernel<6, 4>;
};

}  // namespace nt
