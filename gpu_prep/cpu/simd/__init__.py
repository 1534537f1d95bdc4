"""Vector operations that Numba does not expose, as LLVM intrinsics."""
