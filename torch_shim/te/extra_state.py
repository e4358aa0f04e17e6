"""TE's `_extra_state` entries: every form that it has written, and the one that its current releases read."""

import dataclasses
import functools
import warnings
from collections.abc import Mapping, Sequence

import numpy as np

import jax_te as te
from torch_shim.errors import MAX_EXTRA_STATE_BYTES, CheckpointError, parsing
from torch_shim.formats import pickles, torch_save
from torch_shim.formats.files import ExpertSlices, Replicas, Saved
from torch_shim.formats.spans import Span
from torch_shim.formats.standins import Record, listed
from torch_shim.formats.tensors import Tensor
from torch_shim.te import columns, recipes
from torch_shim.te.columns import Versions

_LEAVE_OUT = "To go on without it, rename it to None (--skip)."
_ARRAYS = ("scale_fwd", "amax_history_fwd", "scale_bwd", "amax_history_bwd")
_OPERATION_PARTS = {"forward": "fwd", "backward": "bwd", "input": "fwd", "param": "fwd", "grad_output": "bwd"}


@dataclasses.dataclass(frozen=True, eq=False)
class ExtraState:
    """One module's FP8 state, in our column order.

    Attributes:
      kind: "linear", "mlp", "grouped", "attention", or "operation" for anything in TE's operation API.
      recipe: The recipe's fields, if they were stored.
      scale, history: float32 `[products, 5]` and `[products, length, 5]`, under delayed scaling.
      widths: How many forward and backward columns an operation has.
      pending: Whether the last step's update is still to be applied, as in TE up to 1.5.
    """

    kind: str = "linear"
    recipe: recipes.Fields | None = None
    scale: Saved = None
    history: Saved = None
    widths: tuple[int, int] = (2, 1)
    pending: bool = False

    @property
    def touched(self) -> bool:
        return self.scale is not None and bool(_touched(self.scale, self.history).any())


@dataclasses.dataclass(frozen=True, eq=False)
class _RawState:
    """An entry in TE's own column order: scale and history, forward and then backward, or none of them."""

    versions: Versions
    recipe: recipes.Fields | None = None
    arrays: tuple[np.ndarray, ...] = ()
    operation: bool = False
    pending: bool = False

    @property
    def widths(self) -> tuple[int, int]:
        """How many forward and backward columns it has."""
        return len(self.arrays[0]), len(self.arrays[2])

    def joined(self) -> tuple[np.ndarray, np.ndarray]:
        return np.concatenate(self.arrays[::2]), np.concatenate(self.arrays[1::2], axis=1)


def _touched(scale: np.ndarray, history: np.ndarray) -> np.ndarray:
    return (scale != 1) | (history != 0).any(axis=-2)  # a history of length 1 is always zero


def combined(states: Sequence[ExtraState]) -> ExtraState:
    """The state of one product that takes over from several: the largest amax and the smallest scale in use."""
    used = [state for state in states if state.scale is not None]
    if len(used) < 2:
        return used[0] if used else states[0]
    if len({state.history.shape for state in used}) > 1:
        raise CheckpointError("its parts have FP8 histories of different shapes.")
    scales = np.min([np.where(_touched(s.scale, s.history), s.scale, np.inf) for s in used], axis=0)
    history = functools.reduce(np.fmax, [state.history for state in used])
    return dataclasses.replace(used[0], scale=np.where(np.isinf(scales), 1, scales).astype(np.float32), history=history)


def stacked(states: Sequence[ExtraState]) -> ExtraState:
    """The products of several states, in order. One that has no scales counts as a single fresh product."""
    first = next((state for state in states if state.scale is not None), None)
    if first is None:
        return states[0]
    if len({state.history.shape[1] for state in states if state.scale is not None}) > 1:
        raise CheckpointError("its parts have FP8 histories of different lengths.")
    fresh = dataclasses.replace(first, scale=np.ones_like(first.scale), history=np.zeros_like(first.history))
    parts = [fresh if state.scale is None else state for state in states]
    scale = np.concatenate([part.scale for part in parts])
    history = np.concatenate([part.history for part in parts])
    return dataclasses.replace(first, scale=scale, history=history)


def decode_all(
    entries: Mapping[str, Saved], kinds: Mapping[str, str], stated: Versions
) -> tuple[dict[str, ExtraState], Versions]:
    """Decode a checkpoint's entries together, since one may reveal the version of TE that another needs."""
    stored = {}
    evidence = Versions()
    for key, entry in entries.items():
        with parsing(key):
            stored[key] = _unpack(entry)
            for part in stored[key]:
                layouts = _likeliest(part, kinds[key], Versions())
                evidence &= part.versions & (layouts[0].versions if len(layouts) == 1 else Versions())
    states = {}
    for key, parts in stored.items():
        with parsing(key):
            arranged = [_arrange(part, kinds[key], stated, evidence) for part in parts]
            states[key] = (stacked if isinstance(entries[key], ExpertSlices) else combined)(arranged)
    return states, evidence if stated == Versions() else stated


def _unpack(entry: Saved) -> list[_RawState]:
    if not isinstance(entry, Replicas | ExpertSlices):
        return [_read(entry)]
    parts = [_read(part) for part in entry.entries]
    if isinstance(entry, Replicas) or not parts[0].arrays:
        return parts
    if entry.per_module is None:
        raise CheckpointError("the experts' FP8 state cannot be put together without Megatron-LM's saved args.")
    modules = []
    for start in range(0, len(parts), entry.per_module):
        slices = zip(*(part.arrays for part in parts[start : start + entry.per_module]), strict=True)
        arrays = tuple(np.stack(same, axis=-1).reshape(*same[0].shape[:-1], -1) for same in slices)
        modules.append(dataclasses.replace(parts[start], arrays=arrays))
    return modules


def _read(entry: Saved) -> _RawState:
    versions = Versions()
    if isinstance(entry, Tensor):
        if entry.nbytes == 0:
            return _RawState(Versions(first=(2, 4)) if entry.dtype == np.uint8 else versions)
        if entry.dtype != np.uint8 or len(entry.shape) != 1:
            raise CheckpointError(
                f"it is a {entry.dtype} tensor, not TE's bytes. Was the whole state dict cast? {_LEAVE_OUT}"
            )
        _check_size(entry.nbytes)
        entry = entry.read().tobytes()
    if isinstance(entry, bytes):
        _check_size(len(entry))
        versions = Versions(last=(1, 13)) if entry.startswith(b"PK") else versions
        entry = torch_save.read(Span.of(entry)) if entry else None
    if listed(entry, "it") is None:
        return _RawState(versions)
    if isinstance(entry, list) and len(entry) == 10:
        entry = dict(zip(_ARRAYS, entry, strict=False)) | {"global_fp8_buffer": None}
        versions = Versions(last=(0, 2))
    if isinstance(entry, dict) and entry.keys() <= _OPERATION_PARTS.keys():
        return _read_operation(entry)
    if not isinstance(entry, dict) or not entry.keys() & {"recipe", *_ARRAYS}:
        raise CheckpointError(f"it is not the FP8 state of a Transformer Engine module. {_LEAVE_OUT}")
    arrays = _checked([_array(entry[name]) for name in _ARRAYS]) if entry.keys() & set(_ARRAYS) else ()
    if "recipe" in entry:
        recipe, versions = _recipe(entry["recipe"])
        return _RawState(versions, recipe, arrays)
    pending = "global_fp8_buffer" in entry
    versions &= Versions(last=(1, 5)) if pending else Versions((1, 6), (1, 13))
    return _RawState(versions, _assumed_recipe(arrays, entry), arrays, pending=pending)


def _read_operation(entry: dict[str, Saved]) -> _RawState:
    parts = {name: listed(entry[name], "it") for name in _OPERATION_PARTS if entry.get(name) is not None}
    arrays: tuple[np.ndarray, ...] = ()
    # TE 1.13 keeps the input's and the weight's columns in separate parts.
    found = {name: [_array(part[name]) for part in parts.values() if name in part] for name in _ARRAYS}
    if histories := found["amax_history_fwd"] + found["amax_history_bwd"]:
        nothing = [np.zeros(0, np.float32), np.zeros((len(histories[0]), 0), np.float32)] * 2
        arrays = _checked([np.concatenate([e, *found[n]], axis=-1) for n, e in zip(_ARRAYS, nothing, strict=True)])
    for part in parts.values():
        if "recipe" in part:
            recipe, versions = _recipe(part["recipe"])
            return _RawState(versions & Versions(first=(2, 3)), recipe, arrays, operation=True)
    if not arrays:
        return _RawState(Versions((1, 13), (2, 8)), operation=True)
    versions = Versions((2, 0), (2, 2)) if parts.keys() & {"forward", "backward"} else Versions((1, 13), (1, 13))
    return _RawState(versions, _assumed_recipe(arrays, list(parts.values())[-1]), arrays, operation=True)


def _check_size(size: int) -> None:
    if size > MAX_EXTRA_STATE_BYTES:
        raise CheckpointError(f"it has {size} bytes; the limit for FP8 state is {MAX_EXTRA_STATE_BYTES}.")


def _array(tensor: Saved) -> np.ndarray:
    if not isinstance(listed(tensor, "it"), Tensor) or tensor.dtype != np.float32:
        raise TypeError("a scale or history is not a float32 tensor")
    _check_size(tensor.nbytes)
    return tensor.read()


def _checked(arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
    length = max(len(arrays[1]), 1)
    for scale, history in (arrays[:2], arrays[2:]):
        if scale.ndim != 1 or history.shape != (length, len(scale)):
            raise ValueError(f"scales {scale.shape} do not go with a history {history.shape} of length {length}")
        if not (np.isfinite(scale) & (scale > 0)).all():
            raise ValueError("a scale is not a positive number")
    return tuple(arrays)


def _recipe(recipe: Saved) -> tuple[recipes.Fields, Versions]:
    if not isinstance(listed(recipe, "its recipe"), Record):
        raise TypeError("its recipe is not an object")
    fields = recipes.fields_of(recipe)
    if "backward_override" in fields:
        return fields, Versions(first=(2, 15))
    if "interval" in fields:
        return fields, Versions((2, 0), (2, 1))
    if "use_power_2_scales" in fields:
        return fields, Versions(first=(2, 8))
    return fields, Versions(first=(2, 0) if fields["class"] == "MXFP8BlockScaling" else (2, 2))


def _assumed_recipe(arrays: Sequence[np.ndarray], entry: dict[str, Saved]) -> recipes.Fields:
    """What can be told of a recipe that was not stored. The rest takes TE's defaults."""
    narrow = (entry.get("extra_fp8_variables") or {}).get("fp8_max_bwd") == recipes.FORMAT_LIMITS["E4M3"][1]
    recipe = te.DelayedScaling(amax_history_len=len(arrays[1]), fp8_format=te.Format["E4M3" if narrow else "HYBRID"])
    return recipes.to_fields(recipe)[0] or {}


def _likeliest(stored: _RawState, kind: str, versions: Versions) -> list[columns.ColumnOrder]:
    if not stored.arrays or stored.operation:
        return []
    forward, backward = stored.widths
    if backward and forward == 2 * backward:
        return [columns.WITHOUT_OUTPUTS]
    if not forward or forward % 3 or 2 * forward != 3 * backward or (kind == "mlp" and forward != 6):
        raise CheckpointError(f"no version of TE gives this module {forward} forward and {backward} backward columns.")
    allowed = stored.versions if versions == Versions() else versions
    return columns.likeliest(kind, _touched(*stored.joined()), allowed)


def _arrange(stored: _RawState, kind: str, stated: Versions, evidence: Versions) -> ExtraState:
    kind = "operation" if stored.operation else kind
    if not stored.arrays:
        return ExtraState(kind, stored.recipe)
    scale, history = stored.joined()
    widths = stored.widths
    if stored.operation:
        indices = columns.of_operation(*widths)
    else:
        layouts = _likeliest(stored, kind, stated)
        layouts = [layout for layout in layouts if layout.versions & evidence] or layouts
        if len(layouts) > 1 and not columns.agree(layouts, _touched(scale, history)):
            raise CheckpointError(
                f"the order of its FP8 columns differs between TE {' and '.join(str(o.versions) for o in layouts)}, "
                'and the checkpoint does not tell which wrote it. Pass te_version="X.Y" (--te-version).'
            )
        indices = layouts[0].indices(widths[1] if layouts[0] is columns.WITHOUT_OUTPUTS else widths[0] // 3)
    scale = np.append(scale, np.float32(1))  # a last, unused column is what ABSENT picks
    history = np.pad(history, ((0, 0), (0, 1)))
    recipe = stored.recipe
    if recipe and "amax_history_len" in recipe:
        recipe = recipe | {"amax_history_len": len(history)}
    return ExtraState(kind, recipe, scale[indices], history[:, indices].swapaxes(0, 1), widths, stored.pending)


def as_tensor(state: ExtraState) -> Tensor:
    """The entry that TE 2.4 and later read. A recipe without state is written too; the newest releases skip it."""
    is_writable = state.recipe is not None and state.recipe["class"] != "CustomRecipe"
    # Without scales, the number of quantizers of these two kinds is unknown, and TE would believe a wrong one.
    if state.scale is None and (not is_writable or state.kind in ("grouped", "operation")):
        return Tensor.of(np.zeros(0, np.uint8))
    if not is_writable:
        if state.recipe:
            warnings.warn("A CustomRecipe refers to code and is not written. Set it again in TE.", stacklevel=2)
        state = dataclasses.replace(state, recipe=_assumed_recipe((state.scale, state.history[0]), {}))
    assert state.recipe is not None
    entry = _operation_entry(state, state.recipe) if state.kind == "operation" else _module_entry(state, state.recipe)
    return Tensor.of(np.frombuffer(pickles.serialize(entry, protocol=3), np.uint8))


def _module_entry(state: ExtraState, fields: recipes.Fields) -> dict[str, object]:
    entry: dict[str, object] = {"recipe": recipes.pickled(fields)}
    if state.scale is None:
        products = {"mlp": 2, "attention": 3}.get(state.kind, 1)
    else:
        products = len(state.scale)
        for side in _sides(state, columns.CURRENT.indices(products), (3 * products, 2 * products)):
            entry |= side
    limits = recipes.FORMAT_LIMITS[fields["fp8_format"]]
    extras = {"fp8_checkpoint": True, "num_gemms": products, "fp8_max_fwd": limits[0], "fp8_max_bwd": limits[1]}
    return entry | {"extra_fp8_variables": extras}


def _operation_entry(state: ExtraState, fields: recipes.Fields) -> dict[str, object]:
    recipe = recipes.pickled(fields)
    sides = _sides(state, columns.of_operation(*state.widths), state.widths)
    return {
        mode: {"recipe": recipe, **side, "extra_fp8_variables": {}}
        for mode, side, width in zip(("forward", "backward"), sides, state.widths, strict=True)
        if width
    }


def _sides(state: ExtraState, indices: np.ndarray, widths: tuple[int, int]) -> list[dict[str, pickles.Reduce]]:
    """The forward and the backward scales and history in TE's order. `indices` has TE's column for each of ours."""
    order = np.argsort(indices, axis=None)[-sum(widths) :]  # the columns that TE lacks sort first
    scale = state.scale.reshape(-1)
    history = state.history.swapaxes(0, 1).reshape(-1, scale.size)
    return [
        {
            f"scale_{side}": torch_save.inline_tensor(scale[chosen]),
            f"amax_history_{side}": torch_save.inline_tensor(history[:, chosen]),
        }
        for side, chosen in (("fwd", order[: widths[0]]), ("bwd", order[widths[0] :]))
    ]
