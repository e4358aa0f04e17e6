"""Which input of a traced program each named value is."""

from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend import core

_CALLS = ("jit", "closed_call", "remat2", "checkpoint")
_MOVES = ("reshard", "sharding_constraint")


def named_sources(jaxpr: Any, sources: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """For each `checkpoint_name`, the name and the entry of `sources` for the input that its value is.

    That is None for a value that is computed. A scan's slice of an input counts as that input, and so do the
    only entry of its first axis, and a copy with another sharding.
    """
    known = dict(zip(jaxpr.invars, sources, strict=True))
    for equation in jaxpr.eqns:
        operands = [None if isinstance(atom, core.Literal) else known.get(atom) for atom in equation.invars]
        kind = equation.primitive.name
        if kind == "name":
            yield equation.params["name"], operands[0]
        elif kind in _MOVES or (kind == "squeeze" and equation.params["dimensions"] == (0,)):
            known[equation.outvars[0]] = operands[0]
        for inner in core.jaxprs_in_params(equation.params):
            if kind == "scan":  # constants, carries, then slices. A carry may change from turn to turn.
                end, carries = _unstacked(equation.invars, inner.invars), _unstacked(equation.outvars, inner.outvars)
                passed = [*operands[: end - carries], *[None] * carries, *operands[end:]]
            else:
                passed = operands if kind in _CALLS else operands[1:] if kind == "cond" else [None] * len(inner.invars)
            yield from named_sources(inner, passed)


def _unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    return len([a for a, b in zip(outer, inner, strict=True) if a.aval.ndim == b.aval.ndim])
