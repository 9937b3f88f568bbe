"""Triton kernels. Each plain function here has a reference of its name, one folder up, and is loaded at first use."""

import triton
import triton.language as tl


@triton.jit
def scramble(x):
    """reference._scramble, in 32 bits."""
    x = x.to(tl.uint32)
    x = (x ^ x >> 16) * 0x7FEB352D
    x = (x ^ x >> 15) * 0x846CA68B
    return x ^ x >> 16
