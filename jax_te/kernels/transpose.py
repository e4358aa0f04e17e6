"""The other layout of FP8 values that are stored in one."""

import jax
from jax.experimental.layout import Layout, with_layout_constraint

from jax_te.backend import devices
from jax_te.kernels.table import Kernel


def reference(x: jax.Array) -> jax.Array:
    """Unless the order of its bytes is fixed, XLA transposes the whole stack that a weight comes from, and keeps it."""
    target = devices.target_of(x)
    if target.compute_capability is not None and not target.is_left_to_xla:
        x = with_layout_constraint(x, Layout(major_to_minor=tuple(range(x.ndim))))
    return x.mT


# As for a fusion, `te.implementation("hopper")` accepts the reference, which stacks and odd sizes need.
TRANSPOSE = Kernel("cast_transposed", reference, is_fusion=True)
