"""Kernels. Each has a plain-JAX reference and a Hopper version that is tested against it."""
