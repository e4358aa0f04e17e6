"""Reading and rewriting traced programs."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core

_CALLS = ("jit", "closed_call", "remat2", "checkpoint")


def named_sources(jaxpr: Any, sources: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """For each `checkpoint_name`, the name and the entry of `sources` for the input that its value is.

    That is None for a value that is computed. A scan's slice of an input counts as that input.
    """
    known = dict(zip(jaxpr.invars, sources, strict=True))
    for equation in jaxpr.eqns:
        operands = [None if isinstance(atom, core.Literal) else known.get(atom) for atom in equation.invars]
        kind = equation.primitive.name
        if kind == "name":
            yield equation.params["name"], operands[0]
        for inner in core.jaxprs_in_params(equation.params):
            if kind == "scan":  # constants, carries, then slices. A carry may change from turn to turn.
                end, carries = _unstacked(equation.invars, inner.invars), _unstacked(equation.outvars, inner.outvars)
                passed = [*operands[: end - carries], *[None] * carries, *operands[end:]]
            else:
                passed = operands if kind in _CALLS else operands[1:] if kind == "cond" else [None] * len(inner.invars)
            yield from named_sources(inner, passed)


def _unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    return len([a for a, b in zip(outer, inner, strict=True) if a.aval.ndim == b.aval.ndim])


def with_weight_products(
    traced: Any, arguments: Sequence[Any], roles: Sequence[str | None], multiply: Callable[..., jax.Array]
) -> list[Any]:
    """Run a closed jaxpr, with `multiply(x, weight, dimension_numbers, **options)` for each such `dot_general`.

    `roles` gives "weight", "input" or None for each argument. What is computed from an input is an input too.
    """
    return _evaluate(traced, list(zip(arguments, roles, strict=True)), multiply)[0]


def _evaluate(closed: Any, arguments: Sequence[tuple[Any, str | None]], multiply: Callable[..., Any]) -> Any:
    jaxpr = closed.jaxpr
    known = dict(zip(jaxpr.invars, arguments, strict=True))
    known |= {variable: (value, None) for variable, value in zip(jaxpr.constvars, closed.consts, strict=True)}

    def read(atoms: Sequence[Any]) -> list[tuple[Any, str | None]]:
        return [(atom.val, None) if isinstance(atom, core.Literal) else known[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        operands = read(equation.invars)
        values, roles = [value for value, _ in operands], [role for _, role in operands]
        made_roles = [next((role for role in ("input", "weight") if role in roles), None)] * len(equation.outvars)
        if equation.primitive.name == "jit":
            made, made_roles = _evaluate(equation.params["jaxpr"], operands, multiply)
        elif equation.primitive.name == "dot_general" and set(roles) == {"input", "weight"}:
            made = [_product(equation, values, roles[0] == "weight", multiply)]
        else:
            variables = [atom for atom in equation.invars if not isinstance(atom, core.Literal)]
            variables = list(dict.fromkeys(variables))
            alone = jaxpr.replace(constvars=[], invars=variables, outvars=equation.outvars, eqns=[equation],
                                  debug_info=jaxpr.debug_info._replace(arg_names=None, result_paths=None))  # fmt: skip
            made = jax.core.eval_jaxpr(alone, [], *(value for value, _ in read(variables)))
        known |= dict(zip(equation.outvars, zip(made, made_roles, strict=True), strict=True))
    results = read(jaxpr.outvars)
    return [value for value, _ in results], [role for _, role in results]


def _product(equation: Any, operands: Sequence[Any], weight_first: bool, multiply: Callable[..., Any]) -> jax.Array:
    contracted, batch = equation.params["dimension_numbers"]
    options = {"precision": equation.params["precision"], "preferred_element_type": equation.outvars[0].aval.dtype}
    if not weight_first:
        return multiply(*operands, (contracted, batch), **options, out_sharding=equation.params["out_sharding"])
    y = multiply(*operands[::-1], (contracted[::-1], batch[::-1]), **options)
    first_free, free = len(batch[0]), operands[0].ndim - len(contracted[0]) - len(batch[0])
    return jax.numpy.moveaxis(y, tuple(range(y.ndim - free, y.ndim)), tuple(range(first_free, first_free + free)))
