"""FP8 for the products that Linen modules write themselves: the model's `apply` is traced and converted."""

import contextvars
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
from flax import linen as nn
from flax import traverse_util

from jax_te.conversion import calls, run
from jax_te.conversion.origins import is_matrix
from jax_te.conversion.states import EXCLUDED, WeightStates
from jax_te.conversion.survey import CONVOLUTION, WeightProduct
from jax_te.linen.context import Conversion
from jax_te.linen.state import (
    COLLECTION,
    STATE_NAME,
    LayerState,
    Path,
    States,
    Variables,
    needs_stored_state,
    stacks_of,
)
from jax_te.recipes import Recipe
from jax_te.scaling.scope import autocast
from jax_te.scaling.state import ScalingState

Dense = nn.Dense | nn.DenseGeneral
Apply = Callable[..., object]  # takes the parameters, and then the model's arguments
_seen: contextvars.ContextVar[dict[Path, nn.Module] | None] = contextvars.ContextVar("seen", default=None)


def note(module: nn.Module) -> None:
    """Remember a module that is running, for `where`."""
    if (seen := _seen.get()) is not None and module.scope is not None:
        seen[module.path] = module


def obstacle_of(layer: nn.Module) -> str | None:
    if not isinstance(layer, Dense):
        return None
    is_plain = layer.dot_general in (None, jax.lax.dot_general) and layer.dot_general_cls is None
    return None if is_plain else "it has a dot_general of its own"


def may_multiply(module: nn.Module) -> bool:
    """Whether a module has weight matrices and code that is not known to leave them to a dense layer."""
    is_known = type(module).__module__.startswith(("flax.", "jax_te.")) and not isinstance(module, nn.Einsum)
    if is_known or isinstance(module, Dense):
        return False
    return any(map(_is_matrix, module.variables.get("params", {}).values()))


def warn_if_bound(model: nn.Module) -> None:
    states = traverse_util.flatten_dict(model.variables.get(COLLECTION, {}))
    if names := ["/".join(path[:-1]) for path, state in states.items() if getattr(state, "is_traced", False)]:
        warnings.warn(
            f"After `bind`, the products that modules write themselves stay in high precision, such as {names[0]}'s. "
            "Call `apply` on the converted model.",
            stacklevel=5,
        )


def _is_matrix(param: object) -> bool:
    return is_matrix(getattr(nn.meta.unbox(param), "shape", ()))


class TracedWeights:
    """The weight matrices among a model's parameters, by their dotted names, for one call."""

    def __init__(self, variables: Variables, states: States, conversion: Conversion) -> None:
        self._variables = variables
        self._states = states
        self._conversion = conversion
        self._modules: dict[Path, nn.Module] = {}  # those that ran in the trace
        self._recipes: dict[Path, Recipe | None] = {}  # those that `where` gave to the owners of weights
        params = traverse_util.flatten_dict(variables.get("params", {}))
        self._paths = {".".join(path): path for path, param in params.items() if _is_matrix(param)}
        self._needs_trace = any((*path[:-1], STATE_NAME) not in states for path in self._paths.values())

    def new_states(self, apply: Apply, args: Sequence[object]) -> States:
        """A state for each weight that a trial of `apply` multiplies by in a module's own code."""
        if not self._needs_trace:
            return {}
        try:
            with autocast(enabled=False):
                call = self._trace(apply, args)
        except Exception:  # a real call of `apply` will say so
            return {}
        reasons = self._reasons(run.weight_products(call, self._is_forced))
        selected = [name for name, reason in reasons.items() if reason is None and not self._place(name)]
        made = {}
        for name, stack in run.state_shapes(call, selected, set(filter(self._is_forced, selected))).items():
            recipe = self._recipe_of(name)
            state = ScalingState.create(recipe, stack)
            made[*self._paths[name], STATE_NAME] = LayerState(
                state.scale, state.amax_history, None, recipe, recipe, False, (None, None), stack
            )
        return made

    def run(self, name: str, apply: Apply, args: Sequence[object], is_main: bool) -> tuple[Any, States]:
        """The result of `apply`, and the states that it has calibrated. The ends of a stack bind the main method."""
        as_written = functools.partial(apply, self._variables.get("params"), *args)
        fuses = run.fuses_layers(args)
        if not self._needs_trace:
            trace = functools.partial(
                calls.trace, apply, (self._variables.get("params"), *args), {}, (), defers_layers=True
            )
            return run.run_layers(trace, as_written, args, fuses) if self._paths else as_written(), {}
        ends = self._conversion.ends
        trace = functools.partial(self._trace, apply, args)
        outcome = run.run_method(name, trace, self._states_for, self._is_forced, ends, as_written, fuses)
        if is_main:
            run.check_ends(outcome.log, ends, name)
        calibrated = {(*self._paths[weight], STATE_NAME): state for weight, state in outcome.calibrated.items()}
        changed = {path: old.holding(calibrated[path]) for path, old in self._states.items() if path in calibrated}
        return outcome.result, changed

    def _trace(self, apply: Apply, args: Sequence[object]) -> calls.TracedCall:
        token = _seen.set(self._modules)
        try:
            return calls.trace(apply, (self._variables["params"], *args), {}, self._paths, defers_layers=True)
        finally:
            _seen.reset(token)

    def _states_for(self, products: Sequence[WeightProduct]) -> WeightStates:
        stacks = stacks_of(self._variables, self._states)
        states: dict[str, ScalingState | str] = {}
        for name, reason in self._reasons(products).items():
            if reason:
                states[name] = reason
            elif place := self._place(name):
                states[name] = stacks[place].to_front(self._states[place].read())
            else:
                states[name] = self._for_one_call(name)
        return WeightStates(states, set(filter(self._is_forced, states)), of_a_model=True)

    def _is_forced(self, name: str) -> bool:
        owner = self._paths[name][:-1]
        try:
            return self._conversion.choice(".".join(owner), self._module_at(owner)).is_forced
        except AttributeError:  # `_obstacle` warns of such a `where`
            return False

    def _module_at(self, path: Path) -> nn.Module:
        """A transform such as `nn.jit` may hide a module, and then the nearest one around it answers."""
        outward = (path[:length] for length in range(len(path), -1, -1))
        return next(self._modules[each] for each in outward if each in self._modules)

    def _place(self, name: str) -> Path | None:
        """The path of the weight's stored state: that of its dense layer, or else its own."""
        path = self._paths[name]
        places = [(*path[:-1], STATE_NAME)] if path[-1] == "kernel" else []
        return next((place for place in (*places, (*path, STATE_NAME)) if place in self._states), None)

    def _for_one_call(self, name: str) -> ScalingState:
        """A fresh state, for a weight that has none stored. Its casts measure their tensors."""
        recipe = self._recipe_of(name)
        # `set_recipe` may have changed the recipe of the other weights that started with this one.
        recipe = next((state.recipe for state in self._states.values() if state.initial_recipe == recipe), recipe)
        if needs_stored_state(recipe):
            raise ValueError(
                f"Under match_te=True, {name} needs its FP8 state. Give `apply` the {COLLECTION!r} collection of an "
                "`init` that runs this product. jax_te.linen.load_fp8_state fills that from an earlier run."
            )
        return ScalingState.create(recipe)

    def _recipe_of(self, name: str) -> Recipe | None:
        """That of a weight for which `_obstacle` has found none."""
        return self._recipes[self._paths[name][:-1]]

    def _reasons(self, products: Sequence[WeightProduct]) -> dict[str, str | None]:
        """For each weight that these products take, why it stays in high precision, or None."""
        reasons: dict[str, str | None] = {}
        for product in products:
            for name in product.weight.paths:
                if product.site.kind == "conv_general_dilated":
                    reasons.setdefault(name, CONVOLUTION)
                elif self._place(name):
                    reasons[name] = None
                elif name not in reasons:
                    reasons[name] = self._obstacle(self._paths[name][:-1])
        return reasons

    def _obstacle(self, owner: Path) -> str | None:
        layer = self._module_at(owner)
        if type(layer).__module__.startswith("jax_te."):
            if any(self._conversion.ends):
                raise ValueError("keep_first and keep_last cannot reach jax_te's own layers. Build the ends apart.")
            return "it is a layer of jax_te without a recipe"
        try:
            choice = self._conversion.choice(".".join(owner), layer)
        except AttributeError as error:  # one that expects dense layers alone
            warnings.warn(f"{'.'.join(owner)} stays in high precision, because `where` raised: {error}", stacklevel=2)
            return EXCLUDED
        self._recipes[owner] = choice.recipe
        return obstacle_of(layer) if choice.is_selected else EXCLUDED
