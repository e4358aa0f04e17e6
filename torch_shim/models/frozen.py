"""Loading kernels straight into their frozen form. The devices hold only one layer's kernel in high precision."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.sharding import Sharding

from jax_te.backend import explicit_axes
from jax_te.nnx.scaling import KernelLayer
from jax_te.nnx.weights import Freezing, FrozenWeight, with_metadata_of
from jax_te.quantization.tensor import QuantizedTensor
from torch_shim.checkpoints.loading.fill import on_devices
from torch_shim.checkpoints.loading.plan import LoadPlan
from torch_shim.formats.tensors import Tensor


def plan_frozen(
    plan: LoadPlan,
    layer: KernelLayer,
    freezing: Freezing,
    kernels: Sequence[Tensor],
    on_mesh: Callable[..., Sharding | None],
) -> None:
    """Give a stack its frozen kernel, from that of each layer. `on_mesh` gives the sharding for a spec's entries."""
    spec = layer.kernel.get_metadata("out_sharding", ())
    dtype = layer.kernel.dtype

    def read() -> QuantizedTensor:
        shapes = jax.eval_shape(freezing, jax.ShapeDtypeStruct(layer.kernel.shape, dtype))
        specs = FrozenWeight.specs_of(shapes, jax.P(*spec))
        stack = jax.tree.map(lambda like, own: jnp.zeros(like.shape, like.dtype, device=on_mesh(*own)), shapes, specs)
        for index, kernel in enumerate(kernels):
            stack = _with_layer(stack, on_devices(kernel, dtype, on_mesh(*spec[1:])), index, freezing, specs)
            jax.block_until_ready(stack)  # or the layers would queue up
        return stack

    def write(weight: QuantizedTensor) -> None:
        layer.kernel = with_metadata_of(layer, FrozenWeight(weight))

    plan.change(read, write)


@functools.partial(jax.jit, donate_argnums=0, static_argnums=(3, 4))
def _with_layer(
    stack: QuantizedTensor, kernel: jax.Array, index: int, freezing: Freezing, specs: QuantizedTensor
) -> QuantizedTensor:
    def insert(whole: jax.Array, part: jax.Array) -> jax.Array:
        bits = f"uint{8 * whole.dtype.itemsize}"  # XLA's CPU back end would widen the whole of an FP8 array
        return jax.lax.dynamic_update_slice_in_dim(whole.view(bits), part.view(bits), index, 0).view(whole.dtype)

    def update(stack: QuantizedTensor, kernel: jax.Array) -> QuantizedTensor:
        return jax.tree.map(insert, stack, freezing(kernel[None]))

    updated = explicit_axes.run_automatically(update, specs, stack, kernel)
    return updated if jax.sharding.get_abstract_mesh().empty else explicit_axes.placed(updated, specs)
