"""A checkpoint with its container and its trainer's wrapping taken off: one flat state dict under TE's keys."""

import collections
import dataclasses
import re
from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

from torch_shim.checkpoints import gpt2, published
from torch_shim.checkpoints.adam import AdamState, find_optimizer, is_optimizer, with_nested_optimizers
from torch_shim.checkpoints.mxfp4 import with_mxfp4_expanded
from torch_shim.checkpoints.packed_fp4 import with_fp4_unpacked
from torch_shim.errors import CheckpointError, abridged
from torch_shim.formats.config import as_flag, literal
from torch_shim.formats.files import EXTRA_STATE, Contents, DictPath, Saved, flattened
from torch_shim.formats.quantized import FP8_TYPES, with_torchao_keys_renamed
from torch_shim.formats.standins import Record, Unlisted, listed, unlisted_in
from torch_shim.formats.tensors import Tensor
from torch_shim.formats.weights import LazyWeight
from torch_shim.te import extra_state
from torch_shim.te.columns import Versions
from torch_shim.te.extra_state import ExtraState
from torch_shim.te.recipes import Fields

_MODEL_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "module")
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|_fpw_module)\.")
_DEEPER_ATTENTION = re.compile(r"fused_attention\.(?=_extra_state$)")  # where TE 1.6 and 1.7 kept attention's state
_PARAMETER = re.compile(r"(weight|bias)\d*$|_extra_state$")

Value = TypeVar("Value")
Entry = LazyWeight | ExtraState
KeyFilter = Callable[[str], bool]


@dataclasses.dataclass
class Checkpoint:
    """Weights, which stay in their files until they are read, and decoded FP8 state.

    Attributes:
      entries: By key, in the checkpoint's order. Weights are `[out, in]`, as in torch.
      versions: The releases of TE that can have written it.
      stated_recipe: A recipe that the user supplied, for entries that store none.
      ordered: Whether `entries` are in the order of the module's parameters.
      ties_embeddings: Whether the trainer's configuration says that the output layer shares the embedding's weight.
      skipped: What else the container holds.
      config: Hugging Face's config.json, for scales that only a rename pairs with their weights.
      contents: All that the container held, as it was read. A converted checkpoint has none.
    """

    container: str
    entries: dict[str, Entry]
    versions: Versions = dataclasses.field(default_factory=Versions)
    optimizer: AdamState | None = None
    megatron_args: dict[str, int | float | str] = dataclasses.field(default_factory=dict)
    stated_recipe: Fields | None = None
    ordered: bool = False
    ties_embeddings: bool = False
    skipped: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    config: dict[str, Saved] = dataclasses.field(default_factory=dict)
    contents: Contents | None = None

    @property
    def weights(self) -> dict[str, LazyWeight]:
        return {key: entry for key, entry in self.entries.items() if not isinstance(entry, ExtraState)}

    @property
    def states(self) -> dict[str, ExtraState]:
        return {key: entry for key, entry in self.entries.items() if isinstance(entry, ExtraState)}

    def recipes(self) -> list[Fields]:
        """The different recipes of the linear layers. Attention may have one of its own, which is left out."""
        if self.stated_recipe:
            return [self.stated_recipe]
        stored = [state.recipe for state in self.states.values() if state.recipe and state.kind != "attention"]
        return list({repr(fields): fields for fields in stored}.values())


def from_contents(contents: Contents, stated: Versions, model_key: str | None, wanted: KeyFilter) -> Checkpoint:
    """Find the model in what a container holds.

    Entries that are not `wanted` are listed and never looked into. The weights among them stay in `entries`, because
    the optimizer's state is numbered by them.
    """
    tree = with_nested_optimizers(contents.tree)
    model_path = _find_model(tree) if model_key is None else _place(tree, model_key)
    optimizer_paths, optimizer, optimizer_notes = find_optimizer(tree)
    ties = contents.config.get("tie_word_embeddings", gpt2.is_described_by(contents.config))
    checkpoint = Checkpoint(
        contents.container,
        entries={},
        optimizer=optimizer,
        megatron_args=_megatron_args(_children(tree).get("args")),
        ordered=contents.ordered,
        ties_embeddings=as_flag(literal(ties)) is True,
        skipped=list(_unused_entries(tree, [model_path, *(optimizer_paths if optimizer else [])])),
        notes=[*contents.notes, *optimizer_notes],
        config=contents.config,
        contents=contents,
    )
    model = _branch(tree, model_path)
    for path in optimizer_paths:
        if path[: len(model_path)] == model_path and path != model_path:  # the model's keys lie beside the optimizer
            model = _without(model, path[len(model_path) :])
            if not optimizer:
                checkpoint.skipped.append("/".join(map(str, path)))
    flat = with_torchao_keys_renamed(without_wrappers(flattened(model)))
    flat = with_fp4_unpacked(with_mxfp4_expanded(flat), published.stated_dtype(checkpoint.config))

    unwanted = [key for key in flat if not wanted(key)]
    for key in unwanted:
        if not isinstance(flat[key], LazyWeight) or key.endswith(EXTRA_STATE):
            del flat[key]
    weights = _read_weights(checkpoint, flat, unwanted)
    states = _read_states(checkpoint, flat, weights, stated)
    for key in flat:
        if key in weights or key in states:
            moved = _DEEPER_ATTENTION.sub("", key)
            checkpoint.entries[key if moved in flat else moved] = weights.get(key) or states[key]
    return checkpoint


def _read_weights(checkpoint: Checkpoint, flat: dict[str, Saved], unwanted: list[str]) -> dict[str, LazyWeight]:
    """The state dict's weights, paired with their scales and as `[out, in]`. `checkpoint` lists what is left out."""
    stored = {}
    for key, value in flat.items():
        if _is_state(key) or _is_absent_bias(key, value):
            continue
        if isinstance(listed(value, key), LazyWeight):
            stored[key] = value
        else:
            checkpoint.skipped.append(_described(key, value))
    left_out = set(unwanted)
    for key in unwanted:  # scales go with their weight
        if key in stored and stored[key].dtype in FP8_TYPES:
            scales = [scale for scale in (f"{key}_scale_inv", f"{key}_scale") if stored.pop(scale, None)]
            checkpoint.skipped += [scale for scale in scales if scale not in left_out]
    weights = published.pair_with_scales(stored, checkpoint.config, checkpoint.notes)
    checkpoint.skipped += [key for key in unwanted if key in weights or key not in stored]
    return gpt2.with_usual_layout(weights, checkpoint.config, checkpoint.notes)


def _read_states(
    checkpoint: Checkpoint, flat: dict[str, Saved], weights: dict[str, LazyWeight], stated: Versions
) -> dict[str, ExtraState]:
    """The state dict's FP8 state, decoded. `checkpoint` gets the releases of TE that can have written it."""
    encoded = {key: value for key, value in flat.items() if _is_state(key)}
    owners = {key.rpartition(".")[0] for key in weights}
    kinds = {key: _kind(key.removesuffix(EXTRA_STATE), weights, owners) for key in encoded}
    states, checkpoint.versions = extra_state.decode_all(encoded, kinds, stated)
    if checkpoint.versions and checkpoint.versions.last < (2, 0) and any(state.recipe for state in states.values()):
        checkpoint.notes.append(
            "TE before 2.0 stores no recipe. Its margin and amax algorithm are taken to be the defaults."
        )
    return states


def _is_state(key: str) -> bool:
    return key.rpartition(".")[2] == EXTRA_STATE


def _is_absent_bias(key: str, value: Saved) -> bool:
    """Some releases spell "no bias" as None, and some as an empty tensor."""
    is_empty = isinstance(value, Tensor) and value.shape == (0,)
    return value is None or (is_empty and bool(re.search(r"bias\d*$", key)))


def _megatron_args(args: Saved) -> dict[str, int | float | str]:
    """Megatron-LM's simple arguments. An object stays as its name, so that it is not taken as unset."""
    if not isinstance(args, Record) or "tensor_model_parallel_size" not in args.fields:
        return {}
    named = {key: value.name if isinstance(value, Unlisted) else value for key, value in args.fields.items()}
    return {key: value for key, value in named.items() if isinstance(value, int | float | str)}


def without_wrappers(flat: dict[str, Value]) -> dict[str, Value]:
    """The keys without the names that DDP, FSDP, activation checkpointing and torch.compile add."""
    keys = [_WRAPPERS.sub("", key) for key in flat]
    while keys and all(key.startswith("module.") for key in keys):
        keys = [key.removeprefix("module.") for key in keys]
    if twice := [key for key, count in collections.Counter(keys).items() if count > 1]:
        raise CheckpointError(
            f"Two keys are the same once the prefixes of DDP, FSDP and torch.compile are removed: {abridged(twice)}."
        )
    return dict(zip(keys, flat.values(), strict=True))


def _children(tree: Saved) -> dict[Saved, Saved]:
    if isinstance(tree, list | tuple):
        return dict(enumerate(tree))
    return tree if isinstance(tree, dict) else {}


def _place(tree: Saved, model_key: str) -> DictPath:
    """The path that `model_key` spells. A name on it may be a number, or have a slash of its own."""
    path = []
    rest = model_key
    while rest.strip("/"):
        children = _children(tree)
        starts = [name for name in children if f"{rest}/".startswith(f"{name}/")]
        if not starts and not rest.startswith("/"):
            raise CheckpointError(f"There is no entry {rest!r}; there are [{abridged(map(repr, children), 10)}].")
        if not starts:
            rest = rest[1:]
            continue
        path.append(max(starts, key=lambda name: len(str(name))))
        tree = children[path[-1]]
        rest = rest[len(str(path[-1])) + 1 :]
    return tuple(path)


def _without(tree: Saved, path: DictPath) -> dict[Saved, Saved]:
    rest = dict(_children(tree))
    below = rest.pop(path[0])
    return rest | {path[0]: _without(below, path[1:])} if len(path) > 1 else rest


def _branch(tree: Saved, path: DictPath) -> dict[Saved, Saved]:
    for name in path:
        tree = tree[name]
    place = "/".join(map(str, path)) or "The file"
    if not isinstance(listed(tree, place), dict):
        inner = ["/".join(map(str, (*path, i))) for i, item in _children(tree).items() if _has_parameters(item)]
        advice = f" Pass one of [{abridged(map(repr, inner))}] as model_key=." if inner else ""
        raise CheckpointError(f"{place} holds a {type(tree).__name__}, not a state dict.{advice}")
    return tree


def _has_parameters(value: Saved) -> bool:
    if not isinstance(value, dict) or is_optimizer(value):
        return False
    return any(_has_parameters(v) if isinstance(v, dict) else _PARAMETER.search(str(k)) for k, v in value.items())


def _find_model(tree: Saved, path: DictPath = ()) -> DictPath:
    branch = _branch(tree, path)
    found = [key for key in _MODEL_KEYS if isinstance(branch.get(key), dict)]
    if not found:
        tensors = [key for key, value in branch.items() if isinstance(value, LazyWeight)]
        if any(_PARAMETER.search(str(key)) for key in branch) or (tensors and len(tensors) == len(branch)):
            return path
        found = [key for key, value in branch.items() if _has_parameters(value)]
        found = found or [key for key in _MODEL_KEYS if isinstance(branch.get(key), Unlisted)]
    if len(found) == 1:
        return _find_model(tree, (*path, found[0]))
    if not found:
        raise CheckpointError(
            f"No model was found among {abridged(branch, 10)}. Pass its place as model_key= (--model-key), or "
            f'"{"/".join(map(str, path))}" to take all of these.'
        )
    choices = ["/".join(map(str, (*path, key))) for key in found]
    raise CheckpointError(
        f"Several entries could be the model: [{abridged(map(repr, choices), 10)}]. "
        "Pass one as model_key= (--model-key)."
    )


def _unused_entries(tree: Saved, used: list[DictPath], path: DictPath = ()) -> Iterator[str]:
    if path in used:
        return
    if not any(place[: len(path)] == path for place in used):
        yield _described("/".join(map(str, path)), tree)
        return
    for key, value in _children(tree).items():
        yield from _unused_entries(value, used, (*path, key))


def _described(key: str, value: Saved) -> str:
    names = sorted(set(unlisted_in(value)))
    return f"{key} (holds {abridged(names, 10)}; not loaded)" if names else key


def _kind(prefix: str, weights: dict[str, LazyWeight], owners: Collection[str]) -> str:
    """What sort of module has its state under `prefix`, going by the parameters beside it."""
    if f"{prefix}fc1_weight" in weights:
        return "mlp"
    weight = weights.get(f"{prefix}weight")
    if f"{prefix}weight0" in weights or (weight is not None and len(weight.shape) == 3):
        return "grouped"
    has_weights = prefix.removesuffix(".") in owners and f"{prefix}softmax_offset" not in weights
    return "linear" if has_weights or not re.search(r"attention|attn", prefix) else "attention"
