"""Reading the FP8 state of a Linen run: Flax's own FP8, Transformer Engine for JAX, or an earlier one of ours."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import serialization, traverse_util

from jax_te.checkpoints import stored_scales
from jax_te.conversion.coverage import listed
from jax_te.linen.state import COLLECTION, OVERWRITTEN, LayerState, Path, find_states, stacks_of, with_states
from jax_te.recipes import DelayedScaling
from jax_te.scaling.stacks import Stack
from jax_te.scaling.state import COLUMNS, GRAD_OUTPUT, INPUT, WEIGHT, ScalingState

_FLAX = {"input": INPUT, "kernel": WEIGHT, "output_grad": GRAD_OUTPUT}
_TE = {"x": INPUT, "kernel": WEIGHT, "grad": GRAD_OUTPUT}
_NAME = re.compile(r"(?:(input|kernel|output_grad|x|grad)(?:_([01]))?_)?(scale|amax_history)")
Arrays = dict[tuple[str | None, str], np.ndarray]  # of one product, by operand and kind; ours name no operand
_MLP_PRODUCTS = {None: (), "0": ("fc1",), "1": ("fc2",)}


def load_fp8_state(
    variables: Mapping[str, Any], stored: Mapping[str, Any], rename: Mapping[str, str] | None = None
) -> Any:
    """Take the delayed scales and amax histories of a run that used Flax's FP8, TE for JAX, or jax_te.

    A stored state goes to the layer of the same path. One that has no such layer raises. Layers for which nothing is
    stored keep the state that they have, with a warning. Histories are resized as by `set_recipe`.

    Args:
      variables: All variables of the model, as `init` returns them.
      stored: The variables of that run, restored without a target. Only "_overwrite_with_gradient", "fp8_metas" and
        "fp8" are read; the parameters are yours to copy.
      rename: For layers whose paths differ, from the start of a stored path to ours, as in {"mlp/wi": "ffn/up"}.

    Returns:
      A copy of `variables` with the new state.

    Example:
      >>> import jax, jax.numpy as jnp, jax_te.linen as tel
      >>> from flax import linen as nn
      >>> key, x = jax.random.key(0), jnp.full((3, 4), 2.0)
      >>> flax_fp8 = nn.Dense(2, dot_general_cls=nn.Fp8DirectDotGeneralOp)
      >>> stored = jax.jit(jax.grad(lambda variables: flax_fp8.apply(variables, x).sum()))(flax_fp8.init(key, x))
      >>> variables = tel.load_fp8_state(tel.convert(nn.Dense(2)).init(key, x), stored)
      >>> float(variables["fp8"]["scaling"].scale[0])  # 448 / 2
      224.0
    """
    states = find_states(variables)
    stacks = stacks_of(variables, states)
    delayed = {path[:-1]: state for path, state in states.items() if isinstance(state.recipe, DelayedScaling)}
    if not delayed:
        raise ValueError("These variables hold no delayed FP8 state. Convert the model with DelayedScaling first.")
    loaded: dict[Path, LayerState] = {}
    homeless = []
    for source, arrays in _stored_products(stored).items():
        path = _renamed(source, rename or {})
        # Flax's operations and TE's adapters are modules of their own, inside the layer.
        place = next((each for each in _places(path, delayed, arrays) if each in delayed), None)
        if place is None:
            homeless.append(source)
        elif (key := (*place, "scaling")) in loaded:
            raise ValueError(f"Two stored states belong to {_listed([place])}. Tell them apart with rename=.")
        else:
            loaded[key] = delayed[place].holding(_converted(arrays, delayed[place], stacks[key], source))
    fresh = [path for path in delayed if (*path, "scaling") not in loaded]
    if homeless:
        raise ValueError(
            f"The stored FP8 state of {_listed(homeless)} has no layer in this model. Say where it belongs with "
            f"rename=. These layers are still free: {_listed(fresh) or 'none'}."
        )
    if fresh:
        warnings.warn(f"Nothing is stored for the FP8 scales of {_listed(fresh)}. They start afresh.", stacklevel=2)
    return with_states(variables, states | loaded)


def _stored_products(stored: Mapping[str, Any]) -> dict[Path, Arrays]:
    """The arrays of each product, by their operand and kind."""
    products: dict[Path, Arrays] = defaultdict(dict)
    for collection in (OVERWRITTEN, "fp8_metas", COLLECTION):
        plain = serialization.to_state_dict(nn.meta.unbox(stored.get(collection, {})))
        for (*path, name), value in traverse_util.flatten_dict(plain).items():
            if value is None:
                continue
            if not (match := _NAME.fullmatch(name)):
                raise ValueError(f"{'/'.join((collection, *path, name))} is no FP8 scale or history that is known.")
            operand, number, kind = match.groups()
            layer = (*path, *_MLP_PRODUCTS[number]) if operand else tuple(path[:-1])
            products[layer][operand, kind] = np.asarray(jnp.asarray(value).astype(jnp.float32))
    if not products:
        raise ValueError(f"Found no FP8 state in the collections {list(stored)}. Pass all variables of the run.")
    return products


def _renamed(path: Path, rename: Mapping[str, str]) -> Path:
    for length in range(len(path), 0, -1):
        if (new := rename.get("/".join(path[:length]))) is not None:
            return *filter(None, new.split("/")), *path[length:]
    return path


def _places(path: Path, ours: Mapping[Path, LayerState], arrays: Arrays) -> Iterable[Path]:
    """Where a stored state may belong: at its own path, at its parent's, or at the one traced weight of either."""
    for layer in (path,) if (None, "scale") in arrays else (path, path[:-1]):
        yield layer
        weights = [place for place, state in ours.items() if place[:-1] == layer and state.is_traced]
        if len(weights) == 1:
            yield weights[0]


def _converted(arrays: Arrays, target: LayerState, stack: Stack, source: Path) -> ScalingState:
    recipe = target.recipe
    assert isinstance(recipe, DelayedScaling)
    operands = _operands_of(arrays)
    if missing := [
        (name, kind) for name in operands for kind in ("scale", "amax_history") if (name, kind) not in arrays
    ]:
        raise ValueError(f"The stored FP8 state of {_listed([source])} lacks {'_'.join(filter(None, missing[0]))}.")
    if None in operands:
        scale, history = stack.to_front((arrays[None, "scale"], arrays[None, "amax_history"]))
    else:
        histories = {column: stack.to_front(arrays[name, "amax_history"]) for name, column in operands.items()}
        history = np.stack([histories.get(c, np.zeros_like(histories[INPUT])) for c in range(COLUMNS)], axis=-1)
        scale = np.ones((*history.shape[:-2], COLUMNS), np.float32)
        for name, column in operands.items():
            scale[..., column] = arrays[name, "scale"].reshape(scale.shape[:-1])
    if scale.shape[:-1] != stack.shape:
        raise ValueError(
            f"The stored FP8 state of {_listed([source])} is for a stack of shape {scale.shape[:-1]}, and this model's "
            f"for {stack.shape}. Build the model with the same nn.scan."
        )
    if operands is _FLAX:
        state = _from_flax(recipe, history)
    else:
        state = stored_scales.under_recipe(recipe, jnp.asarray(scale), jnp.asarray(history), {})
    return jax.tree.map(jnp.asarray, stack.from_front(state))


def _operands_of(arrays: Arrays) -> Mapping[Any, int]:
    """The column of each operand's name, for the library that wrote these arrays."""
    if (None, "scale") in arrays:
        return {None: 0}
    return _TE if ("x", "scale") in arrays else _FLAX


def _from_flax(recipe: DelayedScaling, history: np.ndarray) -> ScalingState:
    """Flax keeps the newest amax in row 0, and works out each step's scales from the history, as an update does."""
    state = ScalingState.create(DelayedScaling(amax_history_len=history.shape[-2]), history.shape[:-2])
    waiting = ScalingState(state.recipe, state.scale, jnp.asarray(history)).with_recipe(recipe)
    return waiting.update(0.0, 0.0, 0.0)


def _listed(paths: list[Path]) -> str:
    return listed("/".join(path) or "the model" for path in paths)
