"""Loading kernels straight into their frozen form. The devices hold only one layer's kernel in high precision."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.sharding import Sharding

from jax_te.backend import explicit_axes
from jax_te.nnx.scaling import KernelLayer
from jax_te.nnx.weights import Freezing, FrozenWeight, Storage, with_metadata_of
from jax_te.quantization.tensor import QuantizedTensor
from torch_shim.checkpoints.loading.fill import on_devices
from torch_shim.checkpoints.loading.plan import LoadPlan
from torch_shim.formats.tensors import FLOAT32, stack
from torch_shim.models.source import ModelSource


def plan_frozen(
    plan: LoadPlan,
    layer: KernelLayer,
    storage: Storage,
    source: ModelSource,
    names: Sequence[str],
    on_mesh: Callable[..., Sharding | None],
) -> None:
    """Give a stack its frozen kernel, from each layer's name. `on_mesh` gives the sharding for a spec's entries."""
    spec = layer.kernel.get_metadata("out_sharding", ())
    dtype = layer.kernel.dtype

    def as_stored() -> QuantizedTensor:
        kernels = [source.fp8_kernels[name] for name in names]
        data = on_devices(stack([kernel.data for kernel in kernels]), kernels[0].data.dtype, on_mesh(*spec))
        scale_inv = on_devices(stack([kernel.scale_inv for kernel in kernels]), FLOAT32, on_mesh())
        return QuantizedTensor(data, scale_inv, kernels[0].block)

    def rounded() -> QuantizedTensor:
        freezing = Freezing.of(layer, storage)
        shapes = jax.eval_shape(freezing, jax.ShapeDtypeStruct(layer.kernel.shape, dtype))
        specs = FrozenWeight.specs_of(shapes, jax.P(*spec))
        whole = jax.tree.map(lambda like, own: jnp.zeros(like.shape, like.dtype, device=on_mesh(*own)), shapes, specs)
        for index, name in enumerate(names):
            kernel = on_devices(source.weights[name], dtype, on_mesh(*spec[1:]))
            whole = jax.block_until_ready(_with_layer(whole, kernel, index, freezing, specs))  # or they would queue up
        return whole

    def write(weight: QuantizedTensor) -> None:
        layer.kernel = with_metadata_of(layer, FrozenWeight(weight))

    is_stored_so = storage == "fp8" and all(name in source.fp8_kernels for name in names)
    plan.change(as_stored if is_stored_so else rounded, write)


@functools.partial(jax.jit, donate_argnums=0, static_argnums=(3, 4))
def _with_layer(
    weight: QuantizedTensor, kernel: jax.Array, index: int, freezing: Freezing, specs: QuantizedTensor
) -> QuantizedTensor:
    def insert(whole: jax.Array, part: jax.Array) -> jax.Array:
        bits = f"uint{8 * whole.dtype.itemsize}"  # XLA's CPU back end would widen the whole of an FP8 array
        return jax.lax.dynamic_update_slice_in_dim(whole.view(bits), part.view(bits), index, 0).view(whole.dtype)

    def update(weight: QuantizedTensor, kernel: jax.Array) -> QuantizedTensor:
        return jax.tree.map(insert, weight, freezing(kernel[None]))

    updated = explicit_axes.run_automatically(update, specs, weight, kernel)
    return updated if jax.sharding.get_abstract_mesh().empty else explicit_axes.placed(updated, specs)
