"""Triton kernels and their launchers, on torch tensors. The modules mirror `gpu_prep.cpu`.

A Triton *program* is a CUDA thread block. Three rules keep the GPU's bytes equal to the CPU's and
to the interpreter's: divide with `divide`, launch through `Kernel` (no fused multiply-add), and
round on the integer bits. Loops with run-time bounds are `while` loops, which every supported
interpreter runs, and a global constant is the right operand, which the interpreter requires.
"""
