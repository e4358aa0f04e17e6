"""Which parameter each entry of Adam's state belongs to. torch numbers them, and rarely stores their names."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch_shim.checkpoints.adam import AdamState
from torch_shim.errors import CheckpointError, abridged
from torch_shim.formats.tensors import LazyWeight

ORDERS = {"state_dict": "the state dict's order", "sorted": "the order of their sorted names"}
_BUFFERS = ("inv_freq", "running_mean", "running_var", "num_batches_tracked")
_AS_A_LIST = "a list of the checkpoint's keys in the order that the optimizer got them, group after group"

Shapes = dict[str, tuple[int, ...]]


class Naming(NamedTuple):
    """The key of each of the optimizer's ids, and a warning if other keys would fit as well."""

    keys: dict[Any, str]
    warning: str | None = None


def naming(
    adam: AdamState, weights: Mapping[str, LazyWeight], ordered: bool, stated: Sequence[str] | str | None
) -> Naming:
    """`weights` have the shapes that they were stored with. `ordered` says that they are in the module's order."""
    ids = [i for group in adam.groups for i in group["params"]]
    if stated is None or isinstance(stated, str):  # stored names need no order
        if all(isinstance(i, str) for i in adam.state):
            return Naming({i: str(i) for i in [*ids, *adam.state]})
        if all(group.get("param_names") or not group["params"] for group in adam.groups):
            stated = [str(name) for group in adam.groups for name in group.get("param_names") or ()]
    if not ids:
        ids = list(adam.state)
    elif others := adam.state.keys() - set(ids):
        raise CheckpointError(f"The optimizer's state is damaged: no group has {abridged(sorted(map(str, others)))}.")
    if stated is None or isinstance(stated, str):
        return _by_order(adam, _parameters(weights), ordered, stated)
    if len(stated) != len(ids):
        raise CheckpointError(f"The optimizer has {len(ids)} parameters, but {len(stated)} names were given.")
    if repeated := [name for name, count in collections.Counter(stated).items() if count > 1]:
        raise CheckpointError(f"optimizer_names has {abridged(repeated)} more than once.")
    return Naming(dict(zip(ids, stated, strict=True)))


def _parameters(weights: Mapping[str, LazyWeight]) -> Shapes:
    first_keys = {weight: key for key, weight in reversed(list(weights.items()))}  # a tied weight counts once
    return {k: w.shape for k, w in weights.items() if first_keys[w] == k and not k.endswith(_BUFFERS)}


def _by_order(adam: AdamState, shapes: Shapes, ordered: bool, stated: str | None) -> Naming:
    orders = {"state_dict": shapes} if ordered else {}
    orders["sorted"] = dict(sorted(shapes.items()))
    fits = {name: keys for name, order in orders.items() if (keys := _matched(adam, order)) is not None}
    keeping = {name: keys for name, keys in fits.items() if _keeps_order(adam, keys, orders[name])}
    counts = collections.Counter(shapes.values())
    alike = [key for key in next(iter(fits.values()), {}).values() if counts[shapes[key]] > 1]
    if fits and not alike:
        return Naming(next(iter(fits.values())))
    if stated in fits:
        return Naming(fits[stated])
    if stated is None and ordered and len(adam.groups) == 1 and "state_dict" in keeping:
        return Naming(fits["state_dict"])  # as from `AdamW(model.parameters())`
    if stated is None and ordered and fits:
        assumed = next(iter(keeping or fits))
        return Naming(
            fits[assumed],
            "The optimizer's state has no names, and parameters of one shape could come in any order within a group "
            f"({abridged(alike)}). They were taken to be in {ORDERS[assumed]}; the report's optimizer_names lists "
            f'them. State the order with optimizer_names="state_dict", optimizer_names="sorted", or {_AS_A_LIST}.',
        )
    reason = "" if ordered else " This container does not keep the order of the model's parameters."
    other = ', or optimizer_names="sorted" if each group was built from sorted names' if "sorted" in fits else ""
    raise CheckpointError(
        f"The optimizer's state has no names, and it is not certain which parameters it belongs to.{reason} "
        f"Pass optimizer_names=, {_AS_A_LIST}{other}."
    )


def _matched(adam: AdamState, order: Shapes) -> dict[Any, str] | None:
    """The keys if those of one shape come in `order`. That settles it only if they are all in the same group."""
    ids = [i for group in adam.groups for i in group["params"]]
    if len(adam.groups) == 1 and len(ids) == len(order):  # this also places the parameters that have no state
        keys = dict(zip(ids, order, strict=True))
        if all(entry["exp_avg"].shape == order[keys[i]] for i, entry in adam.state.items()):
            return keys
    candidates, members = collections.defaultdict(list), collections.defaultdict(list)
    for key, shape in order.items():
        candidates[shape].append(key)
    for number, group in enumerate(adam.groups):
        for i in (i for i in group["params"] if i in adam.state):
            members[adam.state[i]["exp_avg"].shape].append((number, i))
    keys = {}
    for shape, found in members.items():
        if len({number for number, _ in found}) > 1 or len(found) != len(candidates[shape]):
            return None
        keys |= {i: key for key, (_, i) in zip(candidates[shape], found, strict=True)}
    return {i: keys[i] for i in ids if i in keys} or None


def _keeps_order(adam: AdamState, keys: dict[Any, str], order: Shapes) -> bool:
    """Whether each group also has its parameters of different shapes in `order`."""
    position = {key: number for number, key in enumerate(order)}
    groups = ([position[keys[i]] for i in group["params"] if i in keys] for group in adam.groups)
    return all(group == sorted(group) for group in groups)
