"""The compiled programs of one callable, and the choice among them."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import jax
from jax.sharding import Sharding

from jax_te.backend import packing, tracing
from jax_te.backend.array_types import types_and_shardings
from jax_te.backend.packing import Group
from jax_te.capture.arguments import Donation, Form, ParsedCall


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


class _Lowering(NamedTuple):
    lowered: jax.stages.Lowered
    donation: Donation
    stacks: dict[Group, jax.ShapeDtypeStruct]  # the type of each pack


@dataclasses.dataclass(frozen=True, eq=False)
class _Program:
    """A compiled program, and what a call must have to use it.

    Attributes:
      settings: The scopes and options of its trace.
      types: For each input, a text for each of its arrays.
      packs: The sharding of each group of inputs that it takes as one array.
    """

    form: Form
    settings: Hashable
    types: list[object]
    compiled: jax.stages.Compiled
    donation: Donation
    packs: dict[Group, Sharding]

    def __call__(self, call: ParsedCall) -> object:
        return self.compiled(*self.donation.split(call.inputs_for(self.packs)))

    def misplaced(self, inputs: Sequence[object]) -> list[int]:
        """The inputs that are committed to other devices than this program takes them from."""

        def fits(leaf: object, wanted: Sharding | None) -> bool:
            if wanted is None or not isinstance(leaf, jax.Array) or not leaf.committed:
                return True
            return leaf.sharding.is_equivalent_to(wanted, leaf.ndim)

        of_rows = {index: sharding for group, sharding in self.packs.items() for index in group}
        taken = self.donation.join(*self.compiled.input_shardings[0])
        shardings = [of_rows.get(index, sharding) for index, sharding in enumerate(taken)]
        pairs = zip(inputs, shardings, strict=True)
        return [index for index, pair in enumerate(pairs) if not jax.tree.all(jax.tree.map(fits, *pair))]


class _Signature(NamedTuple):
    """A quick description of a call. It tells apart more than a program does."""

    groups: tuple[Group, ...]
    form: Form
    arrays: list[Hashable]
    tree: jax.tree_util.PyTreeDef

    @classmethod
    def of(cls, call: ParsedCall) -> "_Signature":
        leaves, tree = jax.tree.flatten(call.inputs)
        return cls(call.groups, call.form, types_and_shardings(leaves), tree)


class Programs:
    """`fn(bound objects, args, kwargs)`, compiled once for each form, setting, set of shapes and placement.

    These are executables, not `jit`'s cache, which would also compile again, uncounted, for arrays that a checkpoint
    reader has committed to the very same device.
    """

    def __init__(self, fn: Callable[..., object], name: str, compiler_options: Mapping[str, object] | None) -> None:
        def body(form: Form, groups: tuple[Group, ...], inputs: list[object]) -> object:
            return form.run(fn, groups, inputs)

        def program(form: Form, groups: tuple[Group, ...], donation: Donation, *inputs: list[object]) -> object:
            return self._body(form, groups, donation.join(*inputs))

        self._name = body.__name__ = program.__name__ = name
        # Two jits, because what to donate is known only after a trace. The outer one reuses the inner one's trace.
        self._body = jax.jit(body, static_argnums=(0, 1))
        self._standalone = jax.jit(
            program,
            static_argnums=(0, 1, 2),
            donate_argnums=3,
            keep_unused=True,  # a buffer that is only overwritten: new addresses make XLA record its CUDA graphs again
            compiler_options=dict(compiler_options or {}),
        )
        self._programs: list[_Program] = []
        self._recent: list[tuple[_Signature, _Program]] = []  # of the latest calls, newest first
        self.hits = self.misses = 0
        self.may_compile = True

    def info(self) -> CacheInfo:
        return CacheInfo(self.hits, self.misses, len(self._programs))

    def lower(self, call: ParsedCall) -> jax.stages.Lowered:
        return self._lower(call.unpacked()).lowered

    def _lower(self, call: ParsedCall) -> _Lowering:
        if call.binding and (stacks := packing.plan(call.binding.packable, call.inputs, call.form.may_donate)):
            with contextlib.suppress(packing.CannotPackError):
                return self._lower_with(call, stacks)
        return self._lower_with(call, {})

    def _lower_with(self, call: ParsedCall, stacks: dict[Group, jax.ShapeDtypeStruct]) -> _Lowering:
        inputs = packing.packed(call.inputs, stacks)
        donation = call.form.donation(self._body.eval_shape(call.form, tuple(stacks), inputs))
        lowered = self._standalone.lower(call.form, tuple(stacks), donation, *donation.split(inputs))
        return _Lowering(lowered, donation, stacks)

    def run(self, call: ParsedCall) -> object:
        if tracing.is_tracing() or jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            self._check_shapes(call)
            return self._body(call.form, (), call.unpacked().inputs)
        return self.find(call)(call)

    def find(self, call: ParsedCall) -> _Program:
        signature = _Signature.of(call)
        settings = tracing.settings()
        # Searched, not hashed: entries that are the very same objects compare quickest.
        program = next((p for known, p in self._recent if p.settings == settings and known == signature), None)
        if program is None:  # packing decides neither hits nor messages
            call = call.unpacked()
            program = next((p for p in self._programs if not _differences(p, call)), None)
        if program is None:
            program = self._compile(call)
        else:
            self.hits += 1
        others = [(known, p) for known, p in self._recent if p is not program or known.groups != signature.groups]
        self._recent = [(signature, program), *others]
        return program

    def _compile(self, call: ParsedCall) -> _Program:
        self.misses += 1
        if not self.may_compile:
            raise self._refusal(min((_differences(program, call) for program in self._programs), key=len))
        lowering = self._lower(call)
        compiled = lowering.lowered.compile()
        packs = _pack_shardings(lowering, compiled)
        if packs is None:
            packs = {}
            lowering = self._lower_with(call, {})
            compiled = lowering.lowered.compile()
        for group, sharding in packs.items():
            packing.stacker(len(group), lowering.stacks[group].shape[1:], sharding)  # compiles now, not in a call
        settings = tracing.settings()  # only now, because a module that the trace imports may add to them
        self._programs.append(_Program(call.form, settings, _types(call.inputs), compiled, lowering.donation, packs))
        return self._programs[-1]

    def _check_shapes(self, call: ParsedCall) -> None:
        """A transformation adds to the objects' state, so only the other arguments can be compared."""
        if self.may_compile:
            return
        found = _types(call.inputs[call.form.value_count :])
        captured = [program.types[program.form.value_count :] for program in self._programs]
        if found not in captured:
            raise self._refusal([f"the arguments are {found}, not {captured[0]}"])

    def _refusal(self, reasons: Sequence[str]) -> RecompilationError:
        more = f"; and {len(reasons) - 3} more" if len(reasons) > 3 else ""
        return RecompilationError(
            f"{self._name} was captured with recompile=False, and this call needs another program: "
            f"{'; '.join(reasons[:3])}{more}. Capture it for this call too, or allow recompile=True."
        )


def _pack_shardings(lowering: _Lowering, compiled: jax.stages.Compiled) -> dict[Group, Sharding] | None:
    """Where the program takes its packs from, or None if XLA has chosen to split one."""
    if not lowering.stacks:
        return {}
    taken = lowering.donation.join(*compiled.input_shardings[0])
    given = compiled.output_shardings
    packs = {group: packing.replicated(taken[group[0]]) for group in lowering.stacks}
    returned = [packing.replicated(s) for place, s in zip(given.indices, given.values, strict=True) if place in packs]
    return None if None in (*packs.values(), *returned) else packs


def _types(inputs: Sequence[object]) -> list[object]:
    def describe(leaf: object) -> str:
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
