"""The equations of a traced program: what lies inside them, and how to run one again, as it is or with new bodies."""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

import jax
import numpy as np
from jax.extend import core, source_info_util

Equation = core.JaxprEqn
Jaxpr = core.Jaxpr
Primitive = core.Primitive
Program = core.Jaxpr | core.ClosedJaxpr
Atom = core.Var | core.Literal  # an operand or a result of an equation
CALLS = (
    *("jit", "closed_call", "eval_jaxpr", "remat2", "shard_map"),
    *("custom_jvp_call", "custom_vjp_call", "custom_vmap_call"),
)
KERNELS = ("pallas_call", "core_map", "mpmd_map", "ffi_call", "custom_partitioning")


class Body(NamedTuple):
    """A program inside an equation. `operands` has each input's position among the equation's; None if it changes."""

    program: Program
    operands: Sequence[int | None]


RunBody = Callable[[Body, Sequence[jax.Array]], list[jax.Array]]


def opened(program: Program) -> tuple[Jaxpr, dict[Atom, jax.Array]]:
    """A program's jaxpr, and the values of its constants."""
    jaxpr: Any = getattr(program, "jaxpr", program)  # later releases of JAX have one class for both kinds
    return jaxpr, dict(zip(jaxpr.constvars, getattr(program, "consts", ()), strict=False))


def is_literal(atom: Atom) -> TypeGuard[core.Literal]:
    return isinstance(atom, core.Literal)


def shape_of(atom: Atom) -> tuple[int, ...]:
    return tuple(getattr(atom.aval, "shape", ()))


def size_of(atom: Atom) -> int:
    return math.prod(shape_of(atom))


def dtype_of(atom: Atom) -> np.dtype:
    return type_of(atom).dtype


def type_of(atom: Atom) -> jax.core.ShapedArray:
    """The shape, type and sharding of an atom that is an array."""
    assert isinstance(atom.aval, jax.core.ShapedArray)
    return atom.aval


def bodies(equation: Equation) -> list[Body]:
    """The bodies of a call, a loop or a conditional. Those of kernels and solvers have inputs of their own."""
    kind, params, positions = equation.primitive.name, equation.params, range(len(equation.invars))
    if kind in CALLS:
        return [Body(next(params[key] for key in ("jaxpr", "call_jaxpr", "call") if key in params), positions)]
    if kind == "cond":
        return [Body(branch, positions[1:]) for branch in params["branches"]]
    if kind == "scan":
        start, end = scan_carries(equation)
        return [Body(params["jaxpr"], [*positions[:start], *_kept(params["jaxpr"], start, end), *positions[end:]])]
    if kind == "while":
        offset, start = params["cond_nconsts"], params["body_nconsts"]
        kept = _kept(params["body_jaxpr"], start, len(positions) - offset)
        carries = [None if position is None else position + offset for position in kept]
        return [
            Body(params["cond_jaxpr"], [*positions[:offset], *carries]),
            Body(params["body_jaxpr"], [*positions[offset : offset + start], *carries]),
        ]
    return []


def _kept(program: Program, start: int, end: int) -> list[int | None]:
    """The positions of the carries that a loop hands on unchanged."""
    jaxpr = opened(program)[0]
    return [index if jaxpr.outvars[index - start] is jaxpr.invars[index] else None for index in range(start, end)]


def scan_carries(equation: Equation) -> tuple[int, int]:
    """Where the carries lie among a scan's operands: after the constants, and before what it slices."""
    jaxpr = opened(equation.params["jaxpr"])[0]
    end, count = (
        len([a for a, b in zip(outer, inner, strict=True) if len(shape_of(a)) == len(shape_of(b))])
        for outer, inner in ((equation.invars, jaxpr.invars), (equation.outvars, jaxpr.outvars))
    )
    return end - count, end


def repeats(equation: Equation) -> int:
    """How often the body runs, over all devices, as far as the program shows."""
    if equation.primitive.name == "shard_map":
        return math.prod(equation.params["mesh"].shape[axis] for axis in equation.params["newly_manual_axes"])
    return equation.params["length"] if equation.primitive.name == "scan" else 1


def contains(equation: Equation, kinds: Sequence[str]) -> bool:
    """Whether the equation, or one at any depth inside it, is of one of these kinds."""
    inner = (each for jaxpr in core.jaxprs_in_params(equation.params) for each in jaxpr.eqns)
    return equation.primitive.name in kinds or any(contains(each, kinds) for each in inner)


def has_programs(equation: Equation) -> bool:
    """Whether it is a call, a loop, a kernel or anything else with equations inside."""
    return any(True for _ in core.jaxprs_in_params(equation.params))


def has_effect(equation: Equation) -> bool:
    """Whether it has to run even if nothing reads its results. JAX also lists the use of a mesh's axis as an effect."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in equation.effects)


def signature(equation: Equation, numbers: Mapping[Atom, int]) -> Hashable:
    """Equal for equations that do the same, under the same names, to the variables with the same `numbers`."""
    operands = tuple(
        (atom.aval, np.asarray(atom.val).tobytes()) if is_literal(atom) else numbers[atom] for atom in equation.invars
    )
    return equation.primitive, operands, tuple(equation.params.items()), scope_of(equation), equation.ctx


def scope_of(equation: Equation) -> str:
    """The named scopes and transformations around an equation, within its own program."""
    return str(equation.source_info.name_stack)


def line_of(equation: Equation) -> str:
    """The user's line that made an equation, or the one of which it is a derivative."""
    return source_info_util.summarize(equation.source_info)


@contextlib.contextmanager
def in_place_of(equation: Equation) -> Iterator[None]:
    """What is traced inside gets the equation's names, source line, mesh and compiler attributes."""
    names = source_info_util.current_name_stack() + equation.source_info.name_stack
    with source_info_util.user_context(equation.source_info.traceback, name_stack=names), equation.ctx.manager:
        yield


def bind(equation: Equation, values: Sequence[jax.Array]) -> list[jax.Array]:
    made = equation.primitive.bind(*values, **equation.primitive.get_bind_params(equation.params))
    return list(made) if equation.primitive.multiple_results else [made]


def with_bodies(equation: Equation, values: Sequence[jax.Array], run: RunBody) -> list[jax.Array]:
    """Run a `jit`, `shard_map`, `cond` or `while`, with `run` in the place of each body."""
    kind, params = equation.primitive.name, equation.params
    functions = [lambda *inputs, body=body: tuple(run(body, inputs)) for body in bodies(equation)]
    if kind == "while":
        offset, start = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        made = jax.lax.while_loop(
            lambda carry: functions[0](*values[:offset], *carry)[0],
            lambda carry: functions[1](*values[offset:start], *carry),
            tuple(values[start:]),
        )
    elif params.get("branches_platforms"):
        choices = zip(params["branches_platforms"], functions, strict=True)
        by_platform = {platform: function for platforms, function in choices for platform in platforms or ["default"]}
        made = jax.lax.platform_dependent(*values[1:], **by_platform)
    elif kind == "cond":
        made = jax.lax.switch(values[0], functions, *values[1:])
    elif kind == "shard_map":
        options = {name: params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")}
        made = jax.shard_map(functions[0], axis_names=params["newly_manual_axes"], **options)(*values)
    else:
        with jax.named_scope(str(params.get("name", kind))):
            made = functions[0](*_constrained(values, params.get("in_shardings")))
        made = _constrained(made, params.get("out_shardings"))
    return list(made)


def _constrained(values: Sequence[jax.Array], shardings: Sequence[Any] | None) -> Any:
    """A jitted function's shardings, on the arguments or results of its inlined body."""
    return [
        jax.jit(lambda x: x, out_shardings=sharding)(value) if isinstance(sharding, jax.sharding.Sharding) else value
        for value, sharding in zip(values, shardings or [None] * len(values), strict=True)
    ]


def checkpoint_options(equation: Equation) -> dict[str, Any]:
    return {name: equation.params[name] for name in ("prevent_cse", "policy")}


def scan_options(equation: Equation) -> dict[str, Any]:
    return {name: equation.params[name] for name in ("length", "reverse", "unroll")}


def ask_policy(policy: Callable[..., Any], equation: Equation) -> Any:
    """What a checkpoint policy says of an equation's result."""
    return policy(equation.primitive, *(atom.aval for atom in equation.invars), **equation.params)
