"""The NNX layer that corresponds to a call to one of Transformer Engine's constructors."""

import inspect
import itertools
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
from jax_te.checkpoints.stored_format import PathLike
from jax_te.nnx.arguments import refuse
from jax_te.nnx.layers.layernorm_linear import _split_sizes as split_sizes
from jax_te.nnx.layers.linear import DEFAULT_RECIPE
from torch_shim.configs.recipe_sources import recipe_from_te
from torch_shim.errors import abridged
from torch_shim.formats import config
from torch_shim.formats.files import expanded

_LAYERS = (
    *("Linear", "LayerNorm", "RMSNorm", "LayerNormLinear", "LayerNormMLP", "GroupedLinear"),
    *("DotProductAttention", "MultiheadAttention", "TransformerLayer", "RotaryPositionEmbedding"),
)
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "float": "float32"}
_INITIALISERS = ("init_method", "output_layer_init_method")
_LINEAR_OPERATIONS = (tenn.ops.Linear, tenn.ops.BasicLinear)
_OFF_BY_DEFAULT = ("return_bias", "rng_tracker_name", "save_original_input")
_CONFIG_KEYS = {"module", "kwargs", "recipe", "dtype"}
_CHOICES = {"normalization": ("LayerNorm", "RMSNorm"), "qk_norm_type": ("LayerNorm", "RMSNorm", "L2Normalization")}
# Under one seed all layers would start alike and drop the same values. These are far from the seeds that people type.
_default_seeds = itertools.count(2**30)


def module_from_te(
    class_name: str,
    te_kwargs: Mapping[str, Any],
    *,
    recipe: te.Recipe | None = DEFAULT_RECIPE,
    dtype: Any = None,
    rngs: nnx.Rngs | None = None,
) -> nnx.Module:
    """Build our layer from the arguments that TE's was built with, ready for `load_checkpoint`.

    Args:
      class_name: Such as "TransformerLayer", "ops.Linear" or "ops.Sequential".
      te_kwargs: TE's keyword arguments. "ops.Sequential" takes `{"ops": [[name, *args], ...]}`, where a mapping as an
        operation's last item holds its keyword arguments. An argument that we do not support raises.
      recipe: How to scale; None is high precision.
      dtype: The parameters' type, as a JAX or torch dtype or its name. By default `params_dtype`, or float32.
      rngs: For the initial values and for dropout. By default each call takes the next of a fixed series of seeds.

    Returns:
      The NNX layer, with random weights.

    Example:
      >>> import torch_shim
      >>> layer = torch_shim.module_from_te("Linear", {"in_features": 16, "out_features": 32, "bias": False})
      >>> layer.kernel.shape
      (16, 32)
    """
    name = class_name.removeprefix("transformer_engine.").removeprefix("pytorch.").removeprefix("te.")
    if rngs is None:
        rngs = nnx.Rngs(next(_default_seeds))
    if name.lower() != "ops.sequential":
        return _build(_find(name), (), te_kwargs, recipe, dtype, rngs)
    if set(te_kwargs) != {"ops"} or not isinstance(te_kwargs["ops"], list | tuple):
        raise ValueError(f'ops.Sequential takes {{"ops": [[name, *args], ...]}}, not {dict(te_kwargs)}.')
    operations = []
    for entry in te_kwargs["ops"]:
        operation, *args = [entry] if isinstance(entry, str) else entry
        kwargs: Any = args.pop() if args and isinstance(args[-1], Mapping) else {}
        operations.append(_build(_find(f"ops.{operation}"), args, kwargs, recipe, dtype, rngs))
    return tenn.ops.Sequential(*operations)


def module_from_config(path: PathLike, *, rngs: nnx.Rngs | None = None) -> nnx.Module:
    """Build our layer from a JSON or YAML file that holds the arguments of TE's.

    Args:
      path: A file with the keys "module" and, if needed, "kwargs", "recipe" and "dtype", for the arguments of
        `module_from_te`. The recipe is anything that `recipe_from_te` takes, except a path.
      rngs: For the initial values and for dropout. By default each call takes the next of a fixed series of seeds.

    Returns:
      The NNX layer, with random weights.

    Example:
      >>> import pathlib
      >>> import torch_shim
      >>> path = pathlib.Path("layer.yaml")
      >>> _ = path.write_text("{module: Linear, kwargs: {in_features: 16, out_features: 32}}")
      >>> torch_shim.module_from_config(path).kernel.shape
      (16, 32)
    """
    file = expanded(path)
    settings = config.normalised(config.parse_mapping(config.read_text(file), file))
    try:
        if "module" not in settings or not settings.keys() <= _CONFIG_KEYS:
            raise ValueError(
                f"it needs the key module, and may have only {sorted(_CONFIG_KEYS)}; it has {abridged(settings, 10)}."
            )
        recipe = recipe_from_te(settings.get("recipe", DEFAULT_RECIPE))
        kwargs = _spelled_as_in_te(settings.get("kwargs") or {})
        return module_from_te(str(settings["module"]), kwargs, recipe=recipe, dtype=settings.get("dtype"), rngs=rngs)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise ValueError(f"{file}: {error}") from error


def _spelled_as_in_te(value: Any, key: str = "") -> Any:
    if isinstance(value, Mapping):
        settings = value if key == "parameters_split" else config.normalised(value)  # those keys are the user's names
        return {name: _spelled_as_in_te(config.literal(item), name) for name, item in settings.items()}
    if isinstance(value, list):
        return value if key == "parameters_split" else [_spelled_as_in_te(item) for item in value]
    if isinstance(value, str) and key not in ("", "name"):
        return next((choice for choice in _CHOICES.get(key, ()) if choice.lower() == value.lower()), value.lower())
    return config.as_integer(value) if isinstance(value, float) and value >= 1 else value


def _find(name: str) -> Any:
    known = {layer: getattr(tenn, layer) for layer in _LAYERS}
    known |= {f"ops.{op}": cls for op in tenn.ops.__all__ if isinstance(cls := getattr(tenn.ops, op), type)}
    for known_name, cls in known.items():
        if known_name.lower() == name.lower():
            return cls
    raise ValueError(f"There is no twin of {name!r}. There are: {', '.join(known)}.")


def _dtype(value: Any) -> Any:
    name = str(value).strip().lower().removeprefix("torch.") if not isinstance(value, type) else jnp.dtype(value).name
    if (name := _DTYPES.get(name, name)) not in ("float32", "bfloat16", "float16"):
        raise ValueError(f"The parameters' type must be float32, bfloat16 or float16, not {value!r}.")
    return jnp.dtype(name)


def _build(
    cls: Any, args: Any, te_kwargs: Mapping[str, Any], recipe: te.Recipe | None, dtype: Any, rngs: nnx.Rngs
) -> Any:
    kwargs = dict(te_kwargs)
    kwargs.pop("device", None)  # JAX places arrays by itself
    stated = [dtype, kwargs.pop("params_dtype", None), kwargs.pop("dtype", None)]
    if len(dtypes := {_dtype(value) for value in stated if value is not None}) > 1:
        raise ValueError(f"dtype and TE's own argument for the parameters' type disagree: {sorted(map(str, dtypes))}.")
    if given := [name for name in _INITIALISERS if kwargs.get(name) is not None]:
        raise ValueError(f"{given[0]} is a function for torch. Leave it out: the checkpoint supplies the values.")
    kwargs = {name: value for name, value in kwargs.items() if name not in _INITIALISERS}
    if "bias" in kwargs:
        kwargs["use_bias"] = kwargs.pop("bias")
    parameters = inspect.signature(tenn.Linear.__init__ if cls in _LINEAR_OPERATIONS else cls.__init__).parameters
    for name, value in kwargs.items():
        if name in parameters and isinstance(parameters[name].default, bool):
            kwargs[name] = config.as_flag(value)
            if not isinstance(kwargs[name], bool):
                raise ValueError(f"{name.removeprefix('use_')} must be True or False, not {value!r}.")
    ours = {"recipe": recipe, "rngs": rngs} | ({"param_dtype": dtypes.pop()} if dtypes else {})
    kwargs |= {name: value for name, value in ours.items() if name in parameters}
    return _linear(kwargs) if cls is tenn.Linear else cls(*args, **kwargs)


def _linear(kwargs: dict[str, Any]) -> tenn.Linear:
    """`tenn.Linear` has Flax's arguments only, so TE's others are dealt with here."""
    known = inspect.signature(tenn.Linear.__init__).parameters
    layer = tenn.Linear(**{name: value for name, value in kwargs.items() if name in known})
    others = {name: value for name, value in kwargs.items() if name not in (*known, "name")}
    if (split := others.pop("parameters_split", None)) is not None:
        layer.parameters_split = split_sizes(split, layer.out_features)  # type: ignore[attr-defined]
    refuse(layer, {name: value for name, value in others.items() if name not in _OFF_BY_DEFAULT or value})
    return layer
