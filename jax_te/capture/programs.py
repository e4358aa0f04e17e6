"""The compiled programs of one callable, and the choice among them."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.extend.core

from jax_te.backend import packing, tracing
from jax_te.backend.packing import Group
from jax_te.capture.arguments import Form, ParsedCall

_aval_and_sharding = operator.attrgetter("aval", "sharding")


class CacheInfo(NamedTuple):
    """What `cache_info()` of a captured callable returns. Capture itself counts as neither hit nor miss.

    Attributes:
      hits: The calls that found a compiled program.
      misses: The calls that found none.
      programs: How many programs are held.

    Example:
      >>> import jax.numpy as jnp, jax_te as te
      >>> double = te.make_graphed_callables(lambda x: 2 * x, (jnp.zeros(2),))
      >>> _ = double(jnp.ones(2)), double(jnp.ones(3))  # a new shape needs a new program
      >>> double.cache_info()
      CacheInfo(hits=1, misses=1, programs=2)
    """

    hits: int
    misses: int
    programs: int


class RecompilationError(RuntimeError):
    """A callable that was captured with `recompile=False` has no program for a call.

    Example:
      >>> import jax.numpy as jnp, jax_te as te
      >>> double = te.make_graphed_callables(lambda x: 2 * x, (jnp.zeros(2),), recompile=False)
      >>> try:
      ...     double(jnp.ones(3))
      ... except te.RecompilationError as error:
      ...     print("args[0] is float32[3], not float32[2]" in str(error))
      True
    """


@dataclasses.dataclass(frozen=True, eq=False)
class _Program:
    form: Form
    settings: Hashable
    types: list[Any]
    compiled: jax.stages.Compiled
    packs: dict[Group, Any]  # the sharding of each

    def misplaced(self, inputs: Sequence[Any]) -> list[int]:
        """The inputs that are committed to other devices than this program takes them from."""

        def fits(leaf: Any, wanted: Any) -> bool:
            movable = wanted is None or not isinstance(leaf, jax.Array) or not leaf.committed
            return movable or leaf.sharding.is_equivalent_to(wanted, leaf.ndim)

        of_rows = {index: sharding for group, sharding in self.packs.items() for index in group}
        shardings = [of_rows.get(i, each) for i, each in enumerate(self.form.join(*self.compiled.input_shardings[0]))]
        pairs = zip(inputs, shardings, strict=True)
        return [index for index, pair in enumerate(pairs) if not jax.tree.all(jax.tree.map(fits, *pair))]


class Programs:
    """`fn(bound objects, args, kwargs)`, compiled once for each form, setting, set of shapes and placement.

    These are executables, not `jit`'s cache, which would also compile again, uncounted, for arrays that a checkpoint
    reader has committed to the very same device.
    """

    def __init__(self, fn: Callable[..., Any], name: str, compiler_options: Mapping[str, Any] | None) -> None:
        def program(form: Form, groups: tuple[Group, ...], donated: list[Any], kept: list[Any]) -> Any:
            return form.run(fn, groups, donated, kept)

        program.__name__ = self._name = name
        jit = functools.partial(jax.jit, program, static_argnums=(0, 1))
        # A donated buffer that is only overwritten is kept too: new addresses make XLA record its CUDA graphs again.
        self._standalone = jit(donate_argnums=2, keep_unused=True, compiler_options=dict(compiler_options or {}))
        self._nested = jit()
        self._programs: list[_Program] = []
        self._recent: list[tuple[Any, _Program]] = []  # the signatures of the latest calls, newest first
        self.hits = self.misses = 0
        self.may_compile = True

    def info(self) -> CacheInfo:
        return CacheInfo(self.hits, self.misses, len(self._programs))

    def lower(self, call: ParsedCall) -> jax.stages.Lowered:
        return self._lower(call.unpacked(), may_pack=True)[0]

    def _lower(self, call: ParsedCall, may_pack: bool) -> tuple[jax.stages.Lowered, dict[Group, Any]]:
        form, inputs = call.form, call.inputs
        if may_pack and call.binding and (stacks := packing.plan(call.binding.packable, inputs, form.is_donated)):
            with contextlib.suppress(packing.CannotPackError):
                return self._standalone.lower(form, tuple(stacks), *form.split(packing.packed(inputs, stacks))), stacks
        return self._standalone.lower(form, (), *form.split(inputs)), {}

    def run(self, call: ParsedCall) -> Any:
        if tracing.is_tracing() or jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            self._check_shapes(call)
            return self._nested(call.form, (), *call.form.split(call.unpacked().inputs))
        program = self.find(call)
        return program.compiled(*call.form.split(call.inputs_for(program.packs)))

    def find(self, call: ParsedCall) -> _Program:
        signature, settings = _signature(call), tracing.settings()
        # Searched, not hashed: entries that are the very same objects compare quickest.
        program = next((p for known, p in self._recent if p.settings == settings and known == signature), None)
        if program is None:  # packing decides neither hits nor messages
            call = call.unpacked()
            program = next((p for p in self._programs if not _differences(p, call)), None)
        if program is None:
            program = self._compile(call)
        else:
            self.hits += 1
        others = [(known, p) for known, p in self._recent if p is not program or known[0] != signature[0]]
        self._recent = [(signature, program), *others]
        return program

    def _compile(self, call: ParsedCall) -> _Program:
        self.misses += 1
        if not self.may_compile:
            raise self._refusal(min((_differences(program, call) for program in self._programs), key=len))
        lowered, stacks = self._lower(call, may_pack=True)
        compiled = lowered.compile()
        if (packs := _pack_shardings(call.form, compiled, stacks)) is None:
            compiled, packs = self._lower(call, may_pack=False)[0].compile(), {}
        for group, sharding in packs.items():
            packing.stacker(len(group), stacks[group].shape[1:], sharding)  # compiles now, not in the first call
        # The settings come last, because a module that the trace imports may add to them.
        self._programs.append(_Program(call.form, tracing.settings(), _types(call.inputs), compiled, packs))
        return self._programs[-1]

    def _check_shapes(self, call: ParsedCall) -> None:
        """A transformation adds to the objects' state, so only the other arguments can be compared."""
        if self.may_compile:
            return
        start = len(call.inputs) - call.form.array_count
        found = _types(call.inputs[start:])
        captured = [p.types[len(p.types) - p.form.array_count :] for p in self._programs]
        if found not in captured:
            raise self._refusal([f"the arguments are {found}, not {captured[0]}"])

    def _refusal(self, reasons: Sequence[str]) -> RecompilationError:
        more = f"; and {len(reasons) - 3} more" if len(reasons) > 3 else ""
        return RecompilationError(
            f"{self._name} was captured with recompile=False, and this call needs another program: "
            f"{'; '.join(reasons[:3])}{more}. Capture it for this call too, or allow recompile=True."
        )


def _pack_shardings(form: Form, compiled: Any, groups: Collection[Group]) -> dict[Group, Any] | None:
    """Where the program takes its packs from, or None if XLA has chosen to split one."""
    if not groups:
        return {}
    taken, given = form.join(*compiled.input_shardings[0]), compiled.output_shardings
    packs = {group: packing.replicated(taken[group[0]]) for group in groups}
    returned = [packing.replicated(s) for place, s in zip(given.indices, given.values, strict=True) if place in packs]
    return None if None in (*packs.values(), *returned) else packs


def _signature(call: ParsedCall) -> Any:
    """A quick description of the inputs. It tells apart more than a program does."""
    leaves, tree = jax.tree.flatten(call.inputs)
    try:
        return call.groups, call.form, list(map(_aval_and_sharding, leaves)), tree
    except AttributeError:  # NumPy's arrays and Python's numbers
        return call.groups, call.form, [(jax.typeof(leaf), getattr(leaf, "sharding", None)) for leaf in leaves], tree


def _types(inputs: Sequence[Any]) -> list[Any]:
    def describe(leaf: Any) -> str:
        aval = jax.typeof(leaf)
        text = f"{'weak ' if aval.weak_type else ''}{aval.dtype}{list(aval.shape)}"
        return text + (f" split as {aval.sharding.spec}" if any(aval.sharding.spec) else "")

    return jax.tree.map(describe, list(inputs))


def _differences(program: _Program, call: ParsedCall) -> list[str]:
    """Why the program cannot serve the call."""
    reasons = []
    if program.settings != tracing.settings():
        reasons.append("a scope differs, such as autocast, attention_precision, the mesh or an option of JAX")
    if program.form.structure is not call.form.structure:
        reasons.append("a module's structure or attributes differ, such as its recipe, history length or training mode")
    elif program.form is not call.form:
        reasons.append("the arguments' structure or a static argument differs")
    else:
        pairs = zip(call.form.names, _types(call.inputs), program.types, strict=True)
        changed = [f"{name} is {new}, not {old}" for name, new, old in pairs if new != old]
        reasons += changed or [f"{call.form.names[i]} is placed otherwise" for i in program.misplaced(call.inputs)]
    return reasons
