"""`load_model`."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jax_te.checkpoints.stored_format import PathLike
from jax_te.nnx.models.config import LanguageModelConfig
from jax_te.nnx.models.language_model import LanguageModel
from jax_te.nnx.scaling import follow
from jax_te.products.dense import FLOAT_TYPES
from jax_te.recipes import Recipe, check_recipe
from jax_te.scaling.state import ScalingState
from torch_shim.errors import CheckpointError, abridged
from torch_shim.formats.files import local_path
from torch_shim.models import hugging_face, megatron
from torch_shim.models.assembly import ModelMismatchError, on_devices, read_parameters, scaled_products
from torch_shim.models.slices import Sliceable
from torch_shim.models.source import ModelSource


def load_model(
    path: PathLike,
    *,
    recipe: Recipe | None = ...,  # type: ignore[assignment]
    dtype: DTypeLike | None = None,
    param_dtype: DTypeLike | None = jnp.float32,
    ignore: Collection[str] = (),
    **changes: Any,
) -> LanguageModel:
    """The `tenn.LanguageModel` that a Hugging Face folder or a Megatron checkpoint describes, with its FP8 scales.

    Weights go to the devices one matrix at a time. Under `jax.set_mesh` the model is sharded, and each process reads
    only its own shards. Dropout is off until `model.train()`.

    Args:
      path: A folder with a config.json, or a Megatron run or one of its iterations.
      recipe: The default is the checkpoint's own, or high precision if it has none. None is always high precision.
      dtype: The type to compute in. The default is the stored one, or bfloat16 in the place of float16.
      param_dtype: The parameters' type. Only float32 keeps the small updates of every optimizer. With bfloat16, which
        halves their memory, train with `te.adamw`.
      ignore: The names of settings in the checkpoint to go on without, which would otherwise be refused.
      **changes: Fields of `tenn.LanguageModelConfig` to set, such as `remat=True`.

    Returns:
      The model.

    Raises:
      CheckpointError: The checkpoint is damaged, or has an architecture or a setting that is not supported.
      MismatchError: Its weights do not fit its own settings.

    Example:
      >>> import jax_te as te, jax_te.nnx as tenn, torch_shim
      >>> from flax import nnx
      >>> sizes = dict(vocab_size=32, hidden_size=16, ffn_hidden_size=32, num_layers=1, num_attention_heads=2)
      >>> new = nnx.jit(lambda: tenn.LanguageModel(tenn.LanguageModelConfig(**sizes), recipe=None, rngs=nnx.Rngs(0)))
      >>> torch_shim.save_model(new(), "small-llama")
      >>> torch_shim.load_model("small-llama", recipe=te.Float8CurrentScaling()).config.activation
      'swiglu'
    """
    if recipe is not ...:  # type: ignore[comparison-overlap]
        check_recipe(recipe)
    if unknown := set(changes) - {field.name for field in dataclasses.fields(LanguageModelConfig)}:
        raise TypeError(f"load_model takes no argument {abridged(sorted(unknown))}, nor does LanguageModelConfig.")
    param_dtype = _float_type("param_dtype", param_dtype or jnp.float32)
    source = read_source(path, ignore, dtype=param_dtype, with_recipe=recipe is ...)  # type: ignore[comparison-overlap]
    recipe = source.recipe if recipe is ... else recipe  # type: ignore[comparison-overlap]
    config, compute = dataclasses.replace(source.config, **changes), _compute_dtype(source, dtype)

    def build() -> LanguageModel:
        return LanguageModel(config, recipe=recipe, dtype=compute, param_dtype=param_dtype, rngs=nnx.Rngs(0))

    model = nnx.eval_shape(build)
    states = _fitted_states(model, source.states)
    arrays = read_parameters(model, source.weights, param_dtype)
    for variable_path, array in arrays.items():
        follow(model, variable_path).set_value(array)
    if jax.tree.leaves(nnx.state(model, nnx.RngState)):
        nnx.update(model, jax.jit(lambda: nnx.state(build(), nnx.RngState))())
    for scaling, state in states:
        scaling.write(jax.tree.map(_replicated, state))
    model.origin = source.origin
    model.eval()
    return model


def read_source(
    path: PathLike, ignore: Collection[str] = (), *, dtype: DTypeLike | None = None, with_recipe: bool = True
) -> ModelSource:
    """`dtype` is the narrowest type for the values of FP8 weights."""
    folder, ignore = local_path(path), (ignore,) if isinstance(ignore, str) else tuple(ignore)
    if not folder.exists():
        raise FileNotFoundError(
            f"There is no model at {folder}. For one on the Hugging Face Hub, pass the folder that "
            "huggingface_hub.snapshot_download returns."
        )
    if megatron.matches(folder):
        return megatron.read(folder, ignore)
    if hugging_face.matches(folder):
        return hugging_face.read(folder, ignore, dtype, with_recipe)
    raise CheckpointError(
        f"{folder} does not say what model it holds: it has no config.json, and is no Megatron checkpoint. Build the "
        "model yourself, and fill it with load_checkpoint."
    )


def _compute_dtype(source: ModelSource, dtype: DTypeLike | None) -> np.dtype:
    if dtype is not None:
        return _float_type("dtype", dtype)
    if source.dtype == jnp.float16:  # it would need a loss scale
        return jnp.dtype(jnp.bfloat16)
    return jax.dtypes.canonicalize_dtype(source.dtype)


def _float_type(name: str, dtype: DTypeLike) -> np.dtype:
    if jnp.dtype(dtype) not in FLOAT_TYPES:
        raise TypeError(f"{name} must be float32, bfloat16 or float16; got {jnp.dtype(dtype)}. FP8 comes from recipe=.")
    return jnp.dtype(dtype)


def _fitted_states(model: LanguageModel, stored: Mapping[str, ScalingState]) -> list[tuple[Any, ScalingState]]:
    """The state of each stack of products under the model's recipe. Those that the checkpoint lacks start afresh."""
    fitted = []
    for names, scaling in scaled_products(model):
        shape, layers = scaling.scale.shape[names != ["head"] : -1], []
        for name in names:
            state = stored.get(name) or ScalingState(None)
            if state.scale is not None and state.scale.shape[:-1] != shape:
                raise ModelMismatchError([f"{name} has scales for {state.scale.shape[:-1]} products, not {shape}"])
            layers.append(state if state.recipe == scaling.recipe else state.with_recipe(scaling.recipe, shape))
        fitted.append((scaling, layers[0] if names == ["head"] else jax.tree.map(lambda *x: np.stack(x), *layers)))
    return fitted


def _replicated(array: Any) -> jax.Array:
    values, mesh = np.asarray(array), jax.sharding.get_mesh()
    source = Sliceable(values.shape, values.dtype, lambda box: values[box])
    return on_devices(source, values.dtype, None if mesh.empty else jax.NamedSharding(mesh, jax.P()))
