"""Benchmarks against peers, the GPU check, and reports on compiled kernels."""
