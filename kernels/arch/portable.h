// Any processor: 16 registers of four floats, as in SSE2.
#pragma once

#include "generic.h"

namespace nt {

struct Portable : Generic<4> {
  using Fp32Kernel = FloatKernel<6, 2>;
  using Bf16Kernel = Fp32Kernel;
};

}  // namespace nt
