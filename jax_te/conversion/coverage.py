"""How much of a program's weight products is FP8, and what is not."""

import dataclasses
import math
import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from jax_te.backend import equations
from jax_te.backend.equations import Atom, size_of
from jax_te.backend.labels import read_shape
from jax_te.conversion import liveness
from jax_te.conversion.calls import TracedCall
from jax_te.conversion.origins import PRODUCTS, Argument, Data
from jax_te.conversion.survey import Place, Site, sites_of
from jax_te.kernels.pending import ADAPTER
from jax_te.training import loss_calls

_MOST_LISTED = 20


@dataclasses.dataclass(frozen=True)
class WeightInfo:
    """A weight with products in high precision.

    Attributes:
      path: Its dotted path among the function's arguments.
      share: Those products' part, from 0 to 1, in the operations of all weight products.
      reason: Why they are not FP8.

    Example:
      >>> import jax.numpy as jnp, jax_te as te
      >>> model = lambda params, x: x @ params["head"]
      >>> te.explain(model, {"head": jnp.ones((8, 8))}, jnp.ones((4, 8))).high_precision
      (WeightInfo(path='head', share=1.0, reason='it is not converted'),)
    """

    path: str
    share: float
    reason: str


@dataclasses.dataclass(frozen=True)
class Coverage:
    """What the `coverage` of a converted function returns. Print it for a list.

    Attributes:
      fp8_share: The share, from 0 to 1, of the operations of all weight products that have FP8 operands.
      high_precision: A `WeightInfo` for each weight behind the rest, the largest share first.

    Example:
      >>> import jax.numpy as jnp, jax_te as te
      >>> params = {"body": jnp.ones((8, 8)), "head": jnp.ones((8, 24))}
      >>> model = lambda params, x: x @ params["body"] @ params["head"]
      >>> converted = te.convert(model, te.Float8CurrentScaling(), where=lambda path, weight: path != "head")
      >>> print(converted.coverage(params, jnp.ones((4, 8))))
      fp8_share is 0.250. In high precision:
        head (75.0%): `where` leaves it out
    """

    fp8_share: float
    high_precision: tuple[WeightInfo, ...]

    def __str__(self) -> str:
        groups: dict[tuple[str, str], list[WeightInfo]] = {}
        for weight in self.high_precision:
            groups.setdefault((without_indices(weight.path), weight.reason), []).append(weight)
        lines = [
            f"  {pattern if alike[1:] else alike[0].path} ({sum(each.share for each in alike):.1%}): {reason}"
            for (pattern, reason), alike in groups.items()
        ]
        if len(lines) > _MOST_LISTED:
            lines[_MOST_LISTED:] = [f"  and {len(lines) - _MOST_LISTED} more"]
        return "\n".join([f"fp8_share is {self.fp8_share:.3f}." + (" In high precision:" if lines else ""), *lines])


def without_indices(path: str) -> str:
    return re.sub(r"(?<![^._])\d+\b", "*", path)


def listed(names: Iterable[str], most: int = 10) -> str:
    every = list(names)
    return ", ".join(every[:most]) + (f" and {len(every) - most} more" if every[most:] else "")


class Count(NamedTuple):
    """A weight product: its weight's path, why it is not FP8 or None, and its multiplications."""

    path: str
    reason: str | None
    operations: float


def tally(products: Iterable[Count]) -> Coverage:
    operations: dict[tuple[str, str | None], float] = defaultdict(float)
    for product in products:
        operations[product.path, product.reason] += product.operations
    total = sum(operations.values()) or 1
    in_fp8 = sum(count for (_, reason), count in operations.items() if not reason)
    left = [WeightInfo(path, count / total, reason) for (path, reason), count in operations.items() if reason]
    return Coverage(in_fp8 / total, tuple(sorted(left, key=lambda weight: -weight.share)))


def coverage_of(call: TracedCall) -> Coverage:
    """That of any traced call: converted or not, with or without its gradient."""
    place = Place(for_coverage=True, needed=liveness.needed_in(call.program))
    sites = [
        site for site in sites_of(call.program, call.origins, place) if not (site.is_loss or site.is_unused_gradient)
    ]
    ours = [site for site in sites if site.is_ours and not _is_of_an_adapter(site)]
    others = [site for site in sites if not site.is_ours or _is_of_an_adapter(site)]
    forward = defaultdict(list)
    for site in others:
        if found := site.with_weight():
            forward[_signature(site, found.weight_atom)].append(found.path)
    plain_weights = _our_plain_weights(ours)
    counts = [count for site in ours if (count := _count_ours(site, plain_weights))]
    return tally([*counts, *(count for site in others for count in _count_other(site, forward))])


def _is_of_an_adapter(site: Site) -> bool:
    """Such a product may lie inside one of our casts."""
    return site.kind in PRODUCTS and site.labels.get("left") == ADAPTER


def _signature(site: Site, weight: Atom) -> Hashable:
    """What a weight product has in common with the product that gives its weight's gradient.

    Autodiff gives the two one line of the source. The gradients of adapters are also written by hand.
    """
    source = ADAPTER if _is_of_an_adapter(site) else equations.line_of(site.equation)
    return source, site.operations_of_one_turn(), size_of(weight)


def _our_plain_weights(sites: Iterable[Site]) -> dict[int, set[str]]:
    """The weights of our forward products outside FP8, by the count of their multiplications."""
    paths = defaultdict(set)
    for site in sites:
        if site.labels.get("role") == "fprop" and "operands" not in site.labels and (found := site.with_weight()):
            paths[_operations_of_ours(site)].add(found.path)
    return paths


def _count_ours(site: Site, plain_weights: Mapping[int, set[str]]) -> Count | None:
    """None for a kernel that is no product."""
    labels = site.labels
    if "operands" in labels:
        return Count("", None, _operations_of_ours(site))
    if labels["kind"] != "product":
        return None
    found = None if labels["role"] == "wgrad" else site.with_weight()
    operations = _operations_of_ours(site)
    # A weight's gradient does not read the weight, but has as many multiplications as its forward product.
    paths = {found.path} if found else plain_weights.get(operations, set())
    path = labels.get("weight", min(paths) if len(paths) == 1 else labels["role"])
    if loss_calls.LABEL in labels and "weight" not in labels:
        reason = "its kernel is not among the weights"
    elif labels.get("recipe") == "none":
        reason = labels.get("left", "it has no recipe, or FP8 is off")
    else:
        reason = labels.get("left", f"its recipe keeps {labels['role']} out of FP8")
    return Count(path, reason, operations)


def _operations_of_ours(site: Site) -> int:
    """A kernel's operands do not tell its product's shape, so its label does."""
    if "shape" not in site.labels:
        return site.operations()
    return math.prod(read_shape(site.labels)) * site.place.repeats


def _count_other(site: Site, forward: Mapping[Hashable, Sequence[str]]) -> list[Count]:
    """None for a product of activations, unless it gives the gradient of one of the `forward` products' weights.

    Where several of those weights fit, it counts for each in equal parts, as their other gradients will.
    """
    labels = site.labels
    paths: Collection[str] = ()
    if found := site.with_weight():
        paths = [found.path]
    elif site.is_in_backward_pass:
        paths = dict.fromkeys(forward.get(_signature(site, site.equation.outvars[0]), ()))
    if "weight" in labels and (paths or "left" in labels):  # a label also covers the other products of a custom_vjp
        paths = [labels["weight"]]
    if paths:
        return [
            Count(path, labels.get("left", "it is not converted"), site.operations() / len(paths)) for path in paths
        ]
    matrix = _misplaced_weight(site)
    return [Count(matrix.path, matrix.reason, site.operations())] if matrix else []


def _misplaced_weight(site: Site) -> Argument | None:
    """The matrix from outside the weights that a product uses as a layer uses its weight, if there is one."""
    if site.kind not in PRODUCTS:
        return None
    left, right = site.origins[:2]
    if left == right:  # the scores of an input with itself
        return None
    if site.kind == "dot_general" and any(site.equation.params["dimension_numbers"][1]):
        # Experts have a batch axis, and so has attention over an input. Only experts tend to lie inside a tree.
        return right if isinstance(right, Argument) and "." in right.path else None
    if isinstance(right, Argument):
        return right
    is_weight_first = site.kind == "dot_general" and right is Data.ACTIVATION and not site.is_in_backward_pass
    return left if is_weight_first and isinstance(left, Argument) else None
