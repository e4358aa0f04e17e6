"""Stored delayed scales: the format and margin that they were made for, and their form under another recipe."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jax_te.recipes import DelayedScaling
from jax_te.scaling.state import GRAD_OUTPUT, INPUT, WEIGHT, ScalingState, rescaled

_E4M3_MAX = 448
_E5M2_OCTAVES = 7  # how far its largest value is above E4M3's
_ROUNDING = 1e-5


def origin_of(recipe: DelayedScaling) -> dict[str, Any]:
    """The settings that give a scale its meaning, as data that JSON can hold."""
    return {"fp8_format": recipe.fp8_format.name, "margin": int(recipe.margin)}


def under_recipe(recipe: DelayedScaling, scale: Any, history: Any, origin: Mapping[str, Any]) -> ScalingState:
    """Stored arrays as the state of `recipe`. They are untouched if they were made for it.

    Args:
      origin: What the checkpoint says of "fp8_format" and "margin", and whether an update is still "pending".
    """
    settings = {name: origin[name] for name in origin_of(recipe) if name in origin}
    if len(settings) < len(origin_of(recipe)):
        settings = _evident_origin(recipe, _on_host(scale), _on_host(history)) | settings
    state = ScalingState(dataclasses.replace(recipe, amax_history_len=history.shape[-2], **settings), scale, history)
    if origin.get("pending"):
        state = state.update(0.0, 0.0, 0.0)
    headroom = np.float32(2.0 ** np.clip(settings.get("margin", recipe.margin) - recipe.margin, -100, 100))
    return dataclasses.replace(state, scale=rescaled(state, headroom)).with_recipe(recipe)


def _on_host(array: jax.Array) -> np.ndarray:
    if not array.is_fully_addressable:
        from jax.experimental import multihost_utils

        array = multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(jax.device_get(array), np.float64)


def _evident_origin(recipe: DelayedScaling, scale: np.ndarray, history: np.ndarray) -> dict[str, Any]:
    """What the arrays themselves show, since a scale times its amax is `fp8_max / 2**margin`.

    Under "most_recent" that amax is the newest. Under "max" it is the largest, unless it has just left the history,
    and then the product only gives a lower bound.
    """
    if callable(recipe.amax_compute_algo) or recipe.scaling_factor_compute_algo:
        return {}
    with np.errstate(all="ignore"):
        newest, largest = (np.log2(scale * amax / _E4M3_MAX) for amax in (history[..., -1, :], history.max(axis=-2)))
    usable = np.isfinite(newest) & np.isfinite(largest) & (history[..., 0, :] == 0)
    usable &= (scale != 1) & (scale < np.finfo(np.float32).max)

    def octaves(products: np.ndarray, *columns: int) -> np.ndarray:
        return products[..., columns][usable[..., columns]]

    def equals(values: Any, whole: Any) -> np.ndarray:
        return np.abs(values - whole) < _ROUNDING

    margin = recipe.margin
    if (forward := octaves(newest, INPUT, WEIGHT)).size:
        top = octaves(largest, INPUT, WEIGHT).max()
        if equals(forward, np.round(forward[0])).all():
            margin = -int(np.round(forward[0]))
        elif equals(top, np.round(top)) or usable[..., WEIGHT].any():  # a weight's amax does not halve in a step
            margin = -int(np.ceil(top - _ROUNDING))
    if abs(margin) > 100:
        return {}
    recent, top = (octaves(products, GRAD_OUTPUT) + margin for products in (newest, largest))
    if recent.size and equals(recent, 0).all() and not equals(top, _E5M2_OCTAVES).any():
        return {"margin": margin, "fp8_format": "E4M3"}
    if (top > _ROUNDING).any():
        return {"margin": margin, "fp8_format": "HYBRID"}
    return {"margin": margin} | ({"fp8_format": "E4M3"} if equals(top, 0).any() else {})
