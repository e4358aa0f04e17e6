"""The compiled programs of one callable, and the choice among them."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.extend.core

from jax_te.backend import jit_cache
from jax_te.graph.calls import Call, Form

with jax.core.eval_context():  # in case this module is first imported inside a trace
    _TOP_LEVEL = jax.extend.core.get_opaque_trace_state()


class CacheInfo(NamedTuple):
    """Calls that found a program, calls that did not, and the programs held. Capture itself counts as neither."""

    hits: int
    misses: int
    programs: int


class RecompilationError(RuntimeError):
    """A callable that was captured with `recompile=False` has no program for a call."""


@dataclasses.dataclass(frozen=True, eq=False)
class _Program:
    form: Form
    settings: Hashable
    types: list[Any]
    compiled: jax.stages.Compiled
    served: collections.deque = dataclasses.field(default_factory=lambda: collections.deque(maxlen=8))

    def recognizes(self, signature: Any) -> bool:
        """Whether a recent call had this signature. The newest copy is kept: identical entries compare fastest."""
        for index, known in enumerate(self.served):
            if known == signature:
                self.served[index] = signature
                return True
        return False

    def misplaced(self, inputs: Sequence[Any]) -> list[int]:
        """The inputs that are committed to other devices than this program takes them from."""

        def fits(wanted: Any, leaf: Any) -> bool:
            movable = wanted is None or not isinstance(leaf, jax.Array) or not leaf.committed
            return movable or leaf.sharding.is_equivalent_to(wanted, leaf.ndim)

        donated, kept = self.compiled.input_shardings[0]
        return [
            index
            for index, wanted in zip(self.form.donated + self.form.kept, (*donated, *kept), strict=True)
            if not jax.tree.all(jax.tree.map(lambda leaf, wanted: fits(wanted, leaf), inputs[index], wanted))
        ]


class Programs:
    """`fn(bound objects, args, kwargs)`, compiled once for each form, setting, set of shapes and placement.

    These are executables, not `jit`'s cache, which would also compile again, uncounted, for arrays that a checkpoint
    reader has committed to the very same device.
    """

    def __init__(self, fn: Callable[..., Any], name: str, compiler_options: Mapping[str, Any] | None) -> None:
        def program(form: Form, donated: list[Any], kept: list[Any]) -> Any:
            return form.run(fn, donated, kept)

        program.__name__ = self._name = name
        jit = functools.partial(jax.jit, program, static_argnums=0)
        # A donated buffer that is only overwritten is kept too: new addresses make XLA record its CUDA graphs again.
        self._standalone = jit(donate_argnums=1, keep_unused=True, compiler_options=dict(compiler_options or {}))
        self._nested = jit()
        self._programs: list[_Program] = []
        self.hits = self.misses = 0
        self.may_compile = True

    def info(self) -> CacheInfo:
        return CacheInfo(self.hits, self.misses, len(self._programs))

    def lower(self, call: Call) -> jax.stages.Lowered:
        return self._standalone.lower(call.form, *call.form.split(call.inputs))

    def run(self, call: Call) -> Any:
        if is_tracing() or jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            self._check_shapes(call)
            return self._nested(call.form, *call.form.split(call.inputs))
        return self.find(call)(*call.form.split(call.inputs))

    def find(self, call: Call) -> jax.stages.Compiled:
        settings, signature = jit_cache.settings(), _signature(call.inputs)
        alike = [p for p in self._programs if p.form is call.form and p.settings == settings]
        program = next((p for p in alike if p.recognizes(signature)), None)
        if program is None:
            program = next((p for p in alike if not _differences(p, call, settings)), None)
            if program is None:
                return self._compile(call, settings)
            program.served.appendleft(signature)
        self.hits += 1
        return program.compiled

    def _compile(self, call: Call, settings: Hashable) -> jax.stages.Compiled:
        self.misses += 1
        if not self.may_compile:
            raise self._refusal(min((_differences(program, call, settings) for program in self._programs), key=len))
        compiled = self.lower(call).compile()
        self._programs.append(_Program(call.form, settings, _types(call.inputs), compiled))
        return compiled

    def _check_shapes(self, call: Call) -> None:
        """A transformation adds to the objects' state, so only the other arguments can be compared."""
        if self.may_compile:
            return
        found, captured = _types(call.arrays), [p.types[len(p.form.structure.owners) :] for p in self._programs]
        if found not in captured:
            raise self._refusal([f"the arguments are {found}, not {captured[0]}"])

    def _refusal(self, reasons: Sequence[str]) -> RecompilationError:
        more = f"; and {len(reasons) - 3} more" if len(reasons) > 3 else ""
        return RecompilationError(
            f"{self._name} was captured with recompile=False, and this call needs another program: "
            f"{'; '.join(reasons[:3])}{more}. Capture it for this call too, or allow recompile=True."
        )


def is_tracing() -> bool:
    """Whether calls go to a transformation such as `grad` or `jit`, which cannot run an executable."""
    return jax.extend.core.get_opaque_trace_state() != _TOP_LEVEL


def _signature(inputs: Sequence[Any]) -> Any:
    """A quick description of the inputs. It tells apart more than a program does."""
    leaves, tree = jax.tree.flatten(inputs)
    leaves.reverse()  # what changes from call to call comes last
    avals = [leaf.aval if hasattr(leaf, "aval") else jax.typeof(leaf) for leaf in leaves]
    return avals, [getattr(leaf, "sharding", None) for leaf in leaves], tree


def _types(inputs: Sequence[Any]) -> list[Any]:
    def describe(leaf: Any) -> str:
        aval = jax.typeof(leaf)
        text = f"{'weak ' * aval.weak_type}{aval.dtype}{list(aval.shape)}"
        return text + (f" split as {aval.sharding.spec}" if any(aval.sharding.spec) else "")

    return jax.tree.map(describe, list(inputs))


def _differences(program: _Program, call: Call, settings: Hashable) -> list[str]:
    """Why the program cannot serve the call."""
    reasons = []
    if program.settings != settings:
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
