"""A checkpoint with its container and its trainer's wrapping taken off: one flat state dict under TE's keys."""

import collections
import dataclasses
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

from torch_shim.checkpoints import gpt2, published
from torch_shim.checkpoints.adam import AdamState, find_optimizer, is_optimizer, with_nested_optimizers
from torch_shim.errors import CheckpointError, abridged
from torch_shim.formats.config import as_flag, literal
from torch_shim.formats.files import EXTRA_STATE, Contents, DictPath, flattened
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
_PARAMETER = re.compile(r"(weight|bias)\d*$|_extra_state$")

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
    megatron_args: dict[str, Any] = dataclasses.field(default_factory=dict)
    stated_recipe: Fields | None = None
    ordered: bool = False
    ties_embeddings: bool = False
    skipped: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    config: dict[str, Any] = dataclasses.field(default_factory=dict)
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
    optimizer_paths, optimizer, notes = find_optimizer(tree)
    notes = [*contents.notes, *notes]
    model = _branch(tree, model_path)
    inside = [path for path in optimizer_paths if path[: len(model_path)] == model_path and path != model_path]
    for path in inside:  # some trainers put the model's keys at the top, beside the optimizer
        model = _without(model, path[len(model_path) :])
    flat = with_torchao_keys_renamed(without_wrappers(flattened(model)))
    skipped = list(_unused_entries(tree, [model_path, *(optimizer_paths if optimizer else [])]))
    skipped += [] if optimizer else ["/".join(map(str, path)) for path in inside]
    unwanted = [key for key in flat if not wanted(key)]
    for key in unwanted:
        if not isinstance(flat[key], LazyWeight) or key.endswith(EXTRA_STATE):
            del flat[key]

    weights, blobs = {}, {}
    for key, value in flat.items():
        if key.rpartition(".")[2] == EXTRA_STATE:
            blobs[key] = value
        elif value is None or (isinstance(value, Tensor) and value.shape == (0,) and re.search(r"bias\d*$", key)):
            continue  # how some releases spell "no bias"
        elif isinstance(listed(value, key), LazyWeight):
            weights[key] = value
        else:
            skipped.append(_described(key, value))
    left_out = set(unwanted)
    for key in unwanted:  # scales go with their weight
        if key in weights and weights[key].dtype in FP8_TYPES:
            scales = [scale for scale in (f"{key}_scale_inv", f"{key}_scale") if weights.pop(scale, None)]
            skipped += [scale for scale in scales if scale not in left_out]
    stored, weights = weights, published.pair_with_scales(weights, contents.config, notes)
    skipped += [key for key in unwanted if key in weights or key not in stored]
    weights = gpt2.with_usual_layout(weights, contents.config, notes)
    owners = {key.rpartition(".")[0] for key in weights}
    kinds = {key: _kind(key.removesuffix(EXTRA_STATE), weights, owners) for key in blobs}
    states, versions = extra_state.decode_all(blobs, kinds, stated)
    entries: dict[str, Entry] = {}
    for key in flat:
        if key in weights or key in states:  # TE 1.6 and 1.7 kept attention's state one level further down
            moved = re.sub(r"fused_attention\.(?=_extra_state$)", "", key)
            entries[key if moved in flat else moved] = weights.get(key) or states[key]

    ties = contents.config.get("tie_word_embeddings", gpt2.is_described_by(contents.config))
    if versions and versions.last < (2, 0) and any(state.recipe for state in states.values()):
        notes.append("TE before 2.0 stores no recipe. Its margin and amax algorithm are taken to be the defaults.")
    return Checkpoint(
        contents.container,
        entries,
        versions,
        optimizer,
        megatron_args=_megatron_args(_children(tree).get("args")),
        ordered=contents.ordered,
        ties_embeddings=as_flag(literal(ties)) is True,
        skipped=skipped,
        notes=notes,
        config=contents.config,
        contents=contents,
    )


def _megatron_args(args: Any) -> dict[str, Any]:
    """Megatron-LM's simple arguments. An object stays as its name, so that it is not taken as unset."""
    if not isinstance(args, Record) or "tensor_model_parallel_size" not in args.fields:
        return {}
    named = {key: value.name if isinstance(value, Unlisted) else value for key, value in args.fields.items()}
    return {key: value for key, value in named.items() if isinstance(value, int | float | str)}


def without_wrappers(flat: dict[str, Any]) -> dict[str, Any]:
    """The keys without the names that DDP, FSDP, activation checkpointing and torch.compile add."""
    keys = [_WRAPPERS.sub("", key) for key in flat]
    while keys and all(key.startswith("module.") for key in keys):
        keys = [key.removeprefix("module.") for key in keys]
    if twice := [key for key, count in collections.Counter(keys).items() if count > 1]:
        raise CheckpointError(
            f"Two keys are the same once the prefixes of DDP, FSDP and torch.compile are removed: {abridged(twice)}."
        )
    return dict(zip(keys, flat.values(), strict=True))


def _children(tree: Any) -> dict[Any, Any]:
    return tree if isinstance(tree, dict) else dict(enumerate(tree)) if isinstance(tree, list | tuple) else {}


def _place(tree: Any, model_key: str) -> DictPath:
    """The path that `model_key` spells. A name on it may be a number, or have a slash of its own."""
    path, rest = [], model_key
    while rest.strip("/"):
        children = _children(tree)
        starts = [name for name in children if f"{rest}/".startswith(f"{name}/")]
        if not starts and not rest.startswith("/"):
            raise CheckpointError(f"There is no entry {rest!r}; there are [{abridged(map(repr, children), 10)}].")
        if not starts:
            rest = rest[1:]
            continue
        path.append(max(starts, key=lambda name: len(str(name))))
        tree, rest = children[path[-1]], rest[len(str(path[-1])) + 1 :]
    return tuple(path)


def _without(tree: Any, path: DictPath) -> dict[Any, Any]:
    rest = dict(_children(tree))
    below = rest.pop(path[0])
    return rest | {path[0]: _without(below, path[1:])} if len(path) > 1 else rest


def _branch(tree: Any, path: DictPath) -> dict[Any, Any]:
    for name in path:
        tree = tree[name]
    place = "/".join(map(str, path)) or "The file"
    if not isinstance(listed(tree, place), dict):
        inner = ["/".join(map(str, (*path, i))) for i, item in _children(tree).items() if _has_parameters(item)]
        advice = f" Pass one of [{abridged(map(repr, inner))}] as model_key=." if inner else ""
        raise CheckpointError(f"{place} holds a {type(tree).__name__}, not a state dict.{advice}")
    return tree


def _has_parameters(value: Any) -> bool:
    if not isinstance(value, dict) or is_optimizer(value):
        return False
    return any(_has_parameters(v) if isinstance(v, dict) else _PARAMETER.search(str(k)) for k, v in value.items())


def _find_model(tree: Any, path: DictPath = ()) -> DictPath:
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


def _unused_entries(tree: Any, used: list[DictPath], path: DictPath = ()) -> Iterator[str]:
    if path in used:
        return
    if not any(place[: len(path)] == path for place in used):
        yield _described("/".join(map(str, path)), tree)
        return
    for key, value in _children(tree).items():
        yield from _unused_entries(value, used, (*path, key))


def _described(key: str, value: Any) -> str:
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
