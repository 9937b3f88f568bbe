"""Triton kernels. Each plain function here has a reference of its name, one folder up, and is loaded at first use."""
