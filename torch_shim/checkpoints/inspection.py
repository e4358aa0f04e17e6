"""What a checkpoint holds, as data and as a table. No weight is read."""

import warnings
from typing import Any

import numpy as np

from torch_shim.checkpoints.checkpoint import Checkpoint
from torch_shim.checkpoints.sources import Source, read_checkpoint
from torch_shim.errors import abridged, shortened
from torch_shim.formats.weights import Fp8Weight, LazyWeight
from torch_shim.te import recipes, trainers
from torch_shim.te.columns import ROLES
from torch_shim.te.extra_state import ExtraState

Description = dict[str, Any]  # nested data that JSON can hold

_SHOWN_ROLES = ("input", "weight", "grad_output")
_SHOWN_SKIPPED = 20


def inspect_checkpoint(source: Source, *, te_version: str | None = None, model_key: str | None = None) -> Description:
    """Describe a checkpoint, without reading its weights and without importing JAX.

    Args:
      source: A state dict, or the path of a checkpoint in any supported container.
      te_version: The release of TE that wrote the checkpoint, such as "2.3", where that cannot be told.
      model_key: Where the model is in a trainer's dictionary, such as "ema" or "state/model".

    Returns:
      A dictionary that JSON can hold. "layers" has each module's tensors and FP8 scales, "recipes" the stored recipes,
      and "te_version" the releases that can have written it. The other keys are "container", "parameters", "bytes",
      "optimizer", "skipped" and "warnings".

    Example:
      >>> import numpy as np
      >>> import torch_shim
      >>> state_dict = {"weight": np.ones((32, 16), np.float32)}
      >>> torch_shim.inspect_checkpoint(state_dict)["layers"][0]["tensors"]
      {'weight': {'shape': [32, 16], 'dtype': 'float32'}}
    """
    return description_of(read_checkpoint(source, te_version, model_key))


def description_of(checkpoint: Checkpoint) -> Description:
    layers: dict[str, Description] = {}
    for key, entry in checkpoint.entries.items():
        module, _, name = key.rpartition(".")
        layer = layers.setdefault(module, {"name": module, "tensors": {}, "fp8_state": None})
        if isinstance(entry, ExtraState):
            layer["fp8_state"] = _state(entry)
        else:
            layer["tensors"][name] = _tensor(entry)
    found, problems = _recipes(checkpoint)
    weights = set(checkpoint.weights.values())
    adam = checkpoint.optimizer
    return {
        "container": checkpoint.container,
        "te_version": str(checkpoint.versions),
        "parameters": sum(int(np.prod(weight.shape)) for weight in weights),
        "bytes": sum(weight.nbytes for weight in weights),
        "recipes": found,
        "optimizer": adam and {"step": adam.step(), "groups": adam.settings()},
        "layers": list(layers.values()),
        "skipped": checkpoint.skipped,
        "warnings": [*checkpoint.notes, *problems, *_warnings(checkpoint, bool(found))],
    }


def _tensor(weight: LazyWeight) -> Description:
    if isinstance(weight, Fp8Weight):
        return _tensor(weight.data) | {"block": weight.block and list(weight.block)}
    return {"shape": list(weight.shape), "dtype": weight.dtype.name}


def _state(state: ExtraState) -> Description | None:
    if state.scale is None:
        return None
    scales = [dict(zip(ROLES, map(float, row), strict=True)) for row in state.scale]
    return {"kind": state.kind, "history_length": state.history.shape[1], "used": state.touched, "scales": scales}


def _recipes(checkpoint: Checkpoint) -> tuple[list[Description], list[str]]:
    """The recipes' fields, and what stands in the way of honouring them."""
    found = checkpoint.recipes()
    problems = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            if checkpoint.megatron_args and (recipe := trainers.from_megatron(checkpoint.megatron_args)):
                found = found or [recipes.to_fields(recipe)[0] or {}]
        except ValueError as error:
            problems.append(str(error))
        for fields in found:
            try:
                recipes.from_fields(fields)
            except ValueError as error:
                problems.append(str(error))
    return found, [*problems, *(str(warning.message) for warning in caught)]


def _warnings(checkpoint: Checkpoint, has_recipe: bool) -> list[str]:
    found = []
    scaled = {key: state for key, state in checkpoint.states.items() if state.scale is not None}
    if not has_recipe and not scaled:
        found.append(
            "No FP8 state or recipe is stored: the last forward pass ran with FP8 off, or under a recipe without "
            "state. Delayed scaling would start afresh."
        )
    if checkpoint.optimizer and (other := checkpoint.optimizer.other_algorithm()):
        found.append(f"The optimizer's state is that of {other}, and does not load as Adam's.")
    if not checkpoint.versions:
        found.append("Its modules seem to come from different releases of TE.")
    checks = {
        "FP8 state was never updated": lambda state: not state.touched and state.kind != "attention",
        "Attention ran in FP8, and runs in high precision here": lambda s: s.touched and s.kind == "attention",
        "The amax history holds infinities or NaNs": lambda state: not np.isfinite(state.history).all(),
        "An amax awaits the next update (evaluation or calibration ran last)": lambda state: state.history[:, 0].any(),
    }
    for message, applies in checks.items():
        if keys := [key for key, state in scaled.items() if applies(state)]:
            found.append(f"{message}: {abridged(keys)}.")
    if fused := [key for key in checkpoint.weights if key.endswith(("qkv.weight", "key_value.weight"))]:
        found.append(f"Whether fused QKV rows are interleaved is not stored; the model must say: {abridged(fused)}.")
    return found


def summary_lines(description: Description) -> list[str]:
    def line(fields: Description) -> str:
        settings = {k: next(iter(v.values()), None) if isinstance(v, dict) else v for k, v in fields.items()}
        return f"{settings.pop('class')}({', '.join(f'{key}={value}' for key, value in settings.items())})"

    optimizer = description["optimizer"]
    lines = [
        f"Container:   {description['container']}",
        f"TE version:  {description['te_version']}",
        f"Parameters:  {description['parameters']:,} in {description['bytes']:,} bytes",
        *(f"Recipe:      {text}" for text in [*map(line, description["recipes"])] or ["none stored"]),
    ]
    lines += [f"Optimizer:   Adam at step {optimizer['step']}, {optimizer['groups']}"] if optimizer else []
    lines += [f"Skipped:     {shortened(key, 500)}" for key in description["skipped"][:_SHOWN_SKIPPED]]
    if (hidden := len(description["skipped"]) - _SHOWN_SKIPPED) > 0:
        lines.append(f"Skipped:     {hidden} more, which --json lists")
    return lines + [f"Warning:     {warning}" for warning in description["warnings"]]


def table_lines(description: Description) -> list[str]:
    """A row for each tensor. A layer's scales stand beside its matrices, in order."""
    rows = [["Tensor", "Shape", "Type", "History", "Input scale", "Weight scale", "Gradient scale"]]
    for layer in description["layers"]:
        state = layer["fp8_state"] or {}
        prefix = f"{layer['name']}." if layer["name"] else ""
        numbers = ([f"{product[role]:.4g}" for role in _SHOWN_ROLES] for product in state.get("scales", []))
        scales = [[str(state["history_length"]), *row] for row in numbers]
        for name, tensor in layer["tensors"].items():
            block = " in {}x{} blocks".format(*tensor["block"]) if tensor.get("block") else ""
            beside = scales.pop(0) if scales and len(tensor["shape"]) > 1 else []
            rows.append([prefix + name, "x".join(map(str, tensor["shape"])), tensor["dtype"] + block, *beside])
        rows += [[f"{prefix}_extra_state", "", "", *rest] for rest in scales if state["used"]]
    rows = [["".join(c if c.isprintable() else "?" for c in cell) for cell in row] for row in rows]
    widths = [max(len(row[i]) for row in rows if i < len(row)) for i in range(len(rows[0]))]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=False)).rstrip() for row in rows]
