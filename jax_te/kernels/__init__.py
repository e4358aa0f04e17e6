"""Kernels. Each has a plain-JAX reference and a Hopper version that is tested against it.

The entry points of the Hopper versions are jitted, so that layers of one shape share one trace and one compilation.
"""
