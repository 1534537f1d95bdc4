"""The CPU reference, in Numba: one module per op, on NumPy arrays."""
