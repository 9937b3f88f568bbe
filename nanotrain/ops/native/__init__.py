"""The C++ kernels: how they are built, loaded, called and differentiated."""
