"""Stored delayed scales: the format and margin that they were made for, and their form under another recipe."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_te.recipes import DelayedScaling
from jax_te.scaling.state import GRAD_OUTPUT, INPUT, WEIGHT, ScalingState, rescaled

_E4M3_MAX = 448
_E5M2_OCTAVES = 7  # how far its largest value is above E4M3's
_ROUNDING = 1e-5

Origin = Mapping[str, Any]  # what a checkpoint's JSON says of a scale


def origin_of(recipe: DelayedScaling) -> dict[str, Any]:
    """The settings that give a scale its meaning, as data that JSON can hold."""
    return {"fp8_format": recipe.fp8_format.name, "margin": int(recipe.margin)}


def under_recipe(recipe: DelayedScaling, scale: jax.Array, history: jax.Array, origin: Origin) -> ScalingState:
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
        newest = np.log2(scale * history[..., -1, :] / _E4M3_MAX)
        largest = np.log2(scale * history.max(axis=-2) / _E4M3_MAX)
    usable = np.isfinite(newest) & np.isfinite(largest) & (history[..., 0, :] == 0)
    usable &= (scale != 1) & (scale < np.finfo(np.float32).max)

    def octaves(*columns: int) -> _Octaves:
        chosen = usable[..., columns]
        return _Octaves(newest[..., columns][chosen], largest[..., columns][chosen])

    margin = _evident_margin(octaves(INPUT, WEIGHT), has_weight=usable[..., WEIGHT].any())
    if margin is None:
        margin = recipe.margin
    if abs(margin) > 100:
        return {}
    fp8_format = _evident_format(octaves(GRAD_OUTPUT), margin)
    if fp8_format is None:
        return {"margin": margin}
    return {"margin": margin, "fp8_format": fp8_format}


class _Octaves(NamedTuple):
    """By how many octaves each scale times its newest amax, and times its largest, lies above E4M3's largest value."""

    newest: np.ndarray
    largest: np.ndarray


def _evident_margin(forward: _Octaves, has_weight: bool) -> int | None:
    """From inputs and weights, which are E4M3 under every format."""
    if not forward.newest.size:
        return None
    first = np.round(forward.newest[0])
    if _equals(forward.newest, first).all():
        return -int(first)
    top = forward.largest.max()
    if _equals(top, np.round(top)) or has_weight:  # a weight's amax does not halve in a step
        return -int(np.ceil(top - _ROUNDING))
    return None


def _evident_format(gradients: _Octaves, margin: int) -> str | None:
    newest = gradients.newest + margin
    largest = gradients.largest + margin
    if newest.size and _equals(newest, 0).all() and not _equals(largest, _E5M2_OCTAVES).any():
        return "E4M3"
    if (largest > _ROUNDING).any():
        return "HYBRID"
    if _equals(largest, 0).any():
        return "E4M3"
    return None


def _equals(octaves: np.ndarray, whole: float) -> np.ndarray:
    return np.abs(octaves - whole) < _ROUNDING
