"""FP8 for the products that Linen modules write themselves: the model's `apply` is traced and converted."""

import contextlib
import contextvars
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from flax import linen as nn
from flax import traverse_util
from flax.core import copy, pop
from flax.core.scope import in_filter

from jax_te.conversion import calls, methods
from jax_te.conversion.origins import is_matrix
from jax_te.conversion.rewriter import Rewriter
from jax_te.conversion.states import EXCLUDED, WeightStates
from jax_te.conversion.survey import Site
from jax_te.linen.state import (
    COLLECTION,
    LayerState,
    Path,
    StatesWithOwnProducts,
    find_states,
    needs_stored_state,
    stacks_of,
    with_states,
)
from jax_te.recipes import Recipe
from jax_te.scaling.scope import autocast, current_scope
from jax_te.scaling.state import ScalingState

_seen: contextvars.ContextVar[dict[Path, nn.Module] | None] = contextvars.ContextVar("seen", default=None)


@dataclasses.dataclass(frozen=True)
class Conversion:
    """The arguments of `convert`, and during a call where the converted model stands among its parents."""

    recipe: Recipe | None
    where: Callable[[str, nn.Module], bool] | None
    ends: tuple[int, int]
    overwrites: bool
    depth: int = 0
    is_outermost: bool = False  # and called through `init` or `apply`


def note(module: nn.Module) -> None:
    """Remember a module that is running, for `where`."""
    if (seen := _seen.get()) is not None and module.scope is not None:
        seen[module.path] = module


def obstacle_of(layer: Any) -> str | None:
    is_dense = isinstance(layer, nn.Dense | nn.DenseGeneral)
    if is_dense and (layer.dot_general not in (None, jax.lax.dot_general) or layer.dot_general_cls is not None):
        return "it has a dot_general of its own"
    return None


def may_multiply(module: nn.Module) -> bool:
    """Whether a module has weight matrices and code that is not known to leave them to a dense layer."""
    if type(module).__module__.startswith(("flax.", "jax_te.")) and not isinstance(module, nn.Einsum):
        return False
    params = nn.meta.unbox(module.variables.get("params", {}))
    return not isinstance(module, nn.Dense | nn.DenseGeneral) and any(map(_is_matrix, params.values()))


def warn_if_bound(model: nn.Module) -> None:
    states = traverse_util.flatten_dict(model.variables.get(COLLECTION, {}))
    if names := ["/".join(path[:-1]) for path, state in states.items() if getattr(state, "stack", None) is not None]:
        warnings.warn(
            f"After `bind`, the products that modules write themselves stay in high precision, such as {names[0]}'s. "
            "Call `apply` on the converted model.",
            stacklevel=5,
        )


def _is_matrix(value: Any) -> bool:
    return is_matrix(getattr(value, "shape", ()))


class _Weights:
    """The weight matrices among a model's variables, and the states of their products."""

    def __init__(self, variables: Any, conversion: Conversion) -> None:
        self.conversion, self.modules = conversion, dict[Path, nn.Module]()
        stored = traverse_util.flatten_dict(variables.get(COLLECTION, {}))
        self.stored = find_states(variables) if stored else {}
        self.own = {path: state for path, state in self.stored.items() if state.stack is not None}
        self.stacks = stacks_of(variables, self.stored)
        params = traverse_util.flatten_dict(variables.get("params", {}))
        self.paths = {".".join(path): path for path, v in params.items() if _is_matrix(nn.meta.unbox(v))}
        # The model's own transforms never meet the state of traced weights.
        others = {path: state for path, state in self.stored.items() if path not in self.own}
        self.variables = with_states(pop(variables, COLLECTION)[0], others) if self.own else variables

    @property
    def needs_trace(self) -> bool:
        return any((*path[:-1], "scaling") not in self.stored for path in self.paths.values())

    def trace(self, apply: Callable[..., Any], args: Sequence[Any]) -> calls.TracedCall:
        def call(params: Any, *args: Any) -> Any:
            return apply(copy(self.variables, {"params": params}), *args)

        with self._noting():
            return calls.trace(call, (self.variables["params"], *args), {}, self.paths)

    @contextlib.contextmanager
    def _noting(self) -> Iterator[None]:
        token = _seen.set(self.modules)
        try:
            yield
        finally:
            _seen.reset(token)

    def states(self, sites: list[Site], fresh: Callable[[str], Any]) -> dict[str, Any]:
        """For each weight that these products take, its state, or why it has none."""
        states: dict[str, Any] = {}
        for site in sites:
            for name in site.weight.paths if site.weight else ():
                path = self.paths[name]
                hook = (*path[:-1], "scaling") if path[-1] == "kernel" else None
                if site.equation.primitive.name == "conv_general_dilated":
                    states.setdefault(name, "it is a convolution")
                elif (key := hook if hook in self.stored else (*path, "scaling")) in self.stored:
                    states[name] = self.stacks[key].to_front(self.stored[key].read())
                elif name not in states:
                    states[name] = self._obstacle(path[:-1]) or fresh(name)
        return states

    def _obstacle(self, owner: Path) -> str | None:
        """A transform such as `nn.jit` may hide a module, and then the nearest one around it answers."""
        layer = next(self.modules[owner[:n]] for n in range(len(owner), -1, -1) if owner[:n] in self.modules)
        if type(layer).__module__.startswith("jax_te."):
            if any(self.conversion.ends):
                raise ValueError("keep_first and keep_last cannot reach jax_te's own layers. Build the ends apart.")
            return "it is a layer of jax_te without a recipe"
        try:
            if self.conversion.where is not None and not self.conversion.where(".".join(owner), layer):
                return EXCLUDED
        except AttributeError as error:  # one that expects dense layers alone
            warnings.warn(f"{'.'.join(owner)} stays in high precision, because `where` raised: {error}", stacklevel=2)
            return EXCLUDED
        return obstacle_of(layer)


def with_own_states(variables: Any, apply: Callable[..., Any], args: Sequence[Any], conversion: Conversion) -> Any:
    """What `init` made, and a state for each weight that a trial of `apply` multiplies by in a module's own code."""
    weights = _Weights({name: variables[name] for name in ("params", COLLECTION) if name in variables}, conversion)
    if not weights.needs_trace:
        return variables
    with autocast(enabled=False):
        try:
            call = weights.trace(apply, args)
        except Exception:  # `apply` will say so, or say that the states are missing
            return variables
        new = ScalingState(None)
        found = weights.states(methods.weight_products(call), lambda _: new)
        states = WeightStates({name: new for name, state in found.items() if state is new})
        jax.eval_shape(lambda inputs: Rewriter(states).run(call.program, inputs, call.origins), call.inputs)
    made, recipe = dict(weights.stored), conversion.recipe
    for name, stack in states.shapes.items():
        state = ScalingState.create(recipe, stack)
        made[*weights.paths[name], "scaling"] = LayerState(
            state.scale, state.amax_history, None, recipe, recipe, 2, with_params=False, stack=stack
        )
    return with_states(variables, made, StatesWithOwnProducts() if states.shapes else None)


def with_own_products(base_apply: Callable[..., Any], conversion: Conversion) -> Callable[..., Any]:
    @functools.wraps(base_apply)
    def apply(self: nn.Module, /, variables: Any, *args: Any, mutable: Any = False, **kwargs: Any) -> Any:
        bound = functools.partial(base_apply, self, mutable=mutable, **kwargs)
        if not isinstance(variables, Mapping) or not (weights := _Weights(variables, conversion)).needs_trace:
            return bound(variables, *args)
        recipe = next((state.recipe for state in weights.stored.values()), conversion.recipe)
        made: list[Rewriter] = []

        def rewriter_for(sites: list[Site]) -> Rewriter:
            states = weights.states(sites, functools.partial(_without_stored_state, recipe))
            made.append(Rewriter(WeightStates(states, current_scope().calibrating, is_guess=True), conversion.ends))
            return made[0]

        name, trace = f"{type(self).__name__}.apply", functools.partial(weights.trace, bound, args)
        result = methods.run_method(name, trace, rewriter_for, lambda: bound(weights.variables, *args))
        if made and any(conversion.ends) and kwargs.get("method") is None:
            methods.check_ends(made[0], name)
        recorded = {(*weights.paths[n], "scaling"): s for each in made for n, s in each.states.recorded().items()}
        own = {path: old.holding(recorded[path]) if path in recorded else old for path, old in weights.own.items()}
        if not own or not in_filter(mutable, COLLECTION):
            if recorded.keys() & own.keys():
                raise ValueError(f"Calibration updates the FP8 state: call apply(..., mutable={COLLECTION!r}).")
            return result
        output, updates = result
        states = traverse_util.flatten_dict(updates.get(COLLECTION, {})) | own
        return output, with_states(updates, states, like=variables[COLLECTION])

    return apply


def _without_stored_state(recipe: Recipe | None, name: str) -> ScalingState:
    if needs_stored_state(recipe):
        raise ValueError(
            f"Under match_te=True, {name} needs its FP8 state. Give `apply` the {COLLECTION!r} collection of an `init` "
            "that runs this product. jax_te.linen.load_fp8_state fills that from an earlier run."
        )
    return ScalingState.create(recipe)
