"""`load_model`."""

import dataclasses
from collections.abc import Collection
from pathlib import Path
from types import EllipsisType
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jax_te.checkpoints.stored_format import PathLike
from jax_te.nnx.models.config import LanguageModelConfig
from jax_te.nnx.models.language_model import LanguageModel
from jax_te.nnx.weights import Storage
from jax_te.products.dense import FLOAT_TYPES
from jax_te.recipes import Recipe, check_recipe
from torch_shim.checkpoints.loading.plan import LoadPlan
from torch_shim.errors import CheckpointError, abridged
from torch_shim.formats.detect import ADAPTER_CONFIG, base_weights_file
from torch_shim.formats.files import local_path
from torch_shim.formats.tensors import DTYPES
from torch_shim.models.assembly import ModelMismatchError, plan_parameters, plan_scales
from torch_shim.models.hugging_face.folder import CONFIG
from torch_shim.models.hugging_face.read import is_folder, read_folder
from torch_shim.models.megatron.read import is_run, read_run
from torch_shim.models.peft.load import StoredAdapter, apply_adapter, read_adapter
from torch_shim.models.source import ModelSource


def load_model(
    path: PathLike,
    *,
    recipe: Recipe | EllipsisType | None = ...,
    dtype: DTypeLike | None = None,
    param_dtype: DTypeLike | None = jnp.float32,
    freeze_weights: Storage | None = None,
    ignore: Collection[str] = (),
    **changes: object,
) -> LanguageModel:
    """The `tenn.LanguageModel` that a Hugging Face folder or a Megatron checkpoint describes, with its FP8 scales.

    Weights go to the devices one matrix at a time. Under `jax.set_mesh` the model is sharded, and each process reads
    only its own shards. Dropout is off until `model.train()`. A PEFT adapter beside the weights is applied as by
    `load_adapter`; to do without it, pass the weights' file.

    Args:
      path: A folder with a config.json, or what `convert_checkpoint` made of one, or a Megatron run or one of its
        iterations.
      recipe: The default is the checkpoint's own, or high precision if it has none. None is always high precision.
      dtype: The type to compute in. The default is the stored one, or bfloat16 in the place of float16.
      param_dtype: The parameters' type. Only float32 keeps the small updates of every optimizer. With bfloat16, which
        halves their memory, train with `te.adamw`.
      freeze_weights: "fp8" or "nvfp4" rounds the FP8 layers' kernels as `tenn.freeze_weights` does, one layer at a
        time, for LoRA or inference. The devices never hold more of them in high precision. Under "fp8", a kernel that
        is stored in blocks of 128x128 keeps its bytes and scales.
      ignore: The names of settings in the checkpoint to go on without, which would otherwise be refused.
      **changes: Fields of `tenn.LanguageModelConfig` to set, such as `remat=True`. With `prediction_layers=1`, the
        folder's layer for multi-token prediction is loaded too.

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
    if recipe is not ...:
        check_recipe(recipe)
    if unknown := set(changes) - {field.name for field in dataclasses.fields(LanguageModelConfig)}:
        raise TypeError(f"load_model takes no argument {abridged(sorted(unknown))}, nor does LanguageModelConfig.")
    param_dtype = _float_type("param_dtype", param_dtype or jnp.float32)
    base, adapter = _base_and_adapter(local_path(path), ignore)
    further = cast(int, changes.get("prediction_layers", 0))
    source = read_source(base, ignore, dtype=param_dtype, with_recipe=recipe is ..., prediction_layers=further)
    if further > source.config.prediction_layers:
        raise CheckpointError(
            f"prediction_layers={further}, but {base} has weights for {source.config.prediction_layers}. transformers "
            "saves none. To add new ones, load it without that argument, build a LanguageModel whose config has them, "
            "and call nnx.update(new_model, nnx.state(loaded_model))."
        )
    config = dataclasses.replace(source.config, **changes)  # type: ignore[arg-type]
    chosen_recipe = source.recipe if recipe is ... else recipe
    compute_dtype = _compute_dtype(source, dtype)

    def build() -> LanguageModel:
        return LanguageModel(
            config, recipe=chosen_recipe, dtype=compute_dtype, param_dtype=param_dtype, rngs=nnx.Rngs(0)
        )

    model = nnx.eval_shape(build)
    plan = LoadPlan(ModelMismatchError, waits_on_host=False)
    plan_parameters(plan, model, source, freeze_weights)
    plan_scales(plan, model, source.states)
    plan.commit()
    if jax.tree.leaves(nnx.state(model, nnx.RngState)):  # dropout's streams are all that no checkpoint fills
        nnx.update(model, jax.jit(lambda: nnx.state(build(), nnx.RngState))())
    model.origin = source.origin
    if adapter is not None:
        apply_adapter(model, adapter)
    model.eval()
    return model


def _base_and_adapter(path: Path, ignore: Collection[str]) -> tuple[Path, StoredAdapter | None]:
    """Where to read the model from, and the adapter that lies beside its weights."""
    folder = path.parent if path.name == CONFIG else path
    if not (folder / ADAPTER_CONFIG).is_file():
        return path, None
    weights = base_weights_file(folder)
    if weights is None:
        raise CheckpointError(
            f"{folder} holds a PEFT adapter without its base. Load the base that its {ADAPTER_CONFIG} names, and then "
            "call torch_shim.load_adapter(model, folder)."
        )
    return weights, read_adapter(folder, ignore)


def read_source(
    path: PathLike,
    ignore: Collection[str] = (),
    *,
    dtype: np.dtype = DTYPES["bfloat16"],
    with_recipe: bool = True,
    prediction_layers: int = 0,
) -> ModelSource:
    """`dtype` is the narrowest type for the values of FP8 weights."""
    folder = local_path(path)
    if isinstance(ignore, str):
        ignore = [ignore]
    ignore = tuple(ignore)
    if not folder.exists():
        raise FileNotFoundError(
            f"There is no model at {folder}. For one on the Hugging Face Hub, pass the folder that "
            "huggingface_hub.snapshot_download returns."
        )
    if is_run(folder):
        return read_run(folder, ignore)
    if is_folder(folder):
        return read_folder(folder, ignore, dtype, with_recipe, prediction_layers)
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
