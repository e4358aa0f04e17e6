"""TE's layers as Linen modules. Each call builds the NNX layer around the Linen module's variables."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx

from jax_te import nnx as tenn
from jax_te.linen.context import recipe_for
from jax_te.linen.state import Path, get_nested, layer_state, precision_for, put_nested
from jax_te.nnx.arguments import UNSUPPORTED
from jax_te.nnx.scaling import ProbeVariable, Scaling, find_scalings, scaling_of, single_shape, stacks_of
from jax_te.scaling.state import ScalingState

Place = tuple[str, Path]  # of a Linen variable: its collection and its path


class _Lent(NamedTuple):
    """A Linen state that an NNX layer holds for one call, and the function that stores its calibration."""

    scaling: Scaling
    state: ScalingState
    record: Callable[[ScalingState], None]


class _Layer(nn.Module):
    """`jax_te.nnx.{name}` as a Linen module. Its parameters have the same paths.

    Args:
      *args, **kwargs: As for `jax_te.nnx.{name}`, but without `rngs`.

    Returns:
      The call takes and returns what the NNX layer's call does.

    Example:
      >>> import jax, jax.numpy as jnp, jax_te.linen as tel
      >>> layer, x = tel.{name}({sizes}), jnp.ones((8, 2, 16))
      >>> init = lambda key: layer.init_with_output(key, {inputs})
      >>> y, variables = jax.eval_shape(init, jax.random.key(0))
      >>> y.shape, sorted(variables)
      {result}
    """

    _twin: ClassVar[type[nnx.Module]]
    _arguments: ClassVar[tuple[str, ...]]

    @nn.compact
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Takes the arguments of the NNX layer's call."""
        build = functools.partial(self._build, args[0] if args else kwargs.get("x"))
        layer = nnx.eval_shape(lambda: build(jax.random.key(0)))
        variables = _variables(layer)
        if self.is_initializing() and any(get_nested(self, *place) is None for place in variables):
            for place, variable in _variables(build(self.make_rng("params"))).items():
                put_nested(self, *place, variable.get_value())
        values = {place: self._stored(*place, variable) for place, variable in variables.items()}
        for place, variable in variables.items():
            variable.set_raw_value(values[place])
        lent_states = self._lend_states(layer)
        self._set_modes(layer)

        with precision_for(self):
            output = layer(*args, **kwargs)  # type: ignore[operator]

        for lent in lent_states:
            if (after := lent.scaling.read()).scale is not lent.state.scale:
                lent.record(after)
        for place, variable in variables.items():
            if variable.get_raw_value() is not values[place] and not self.is_initializing():
                put_nested(self, *place, variable.get_raw_value())
        return output

    @nn.nowrap
    def _lend_states(self, layer: nnx.Module) -> list[_Lent]:
        stacks = stacks_of(layer)
        kernel_shapes = {id(scaling_of(part)): single_shape(part) for _, part in nnx.iter_modules(layer)}
        lent = []
        for path, scaling in find_scalings(layer):
            recipe = scaling.recipe or recipe_for(self, *_names(path[:-1]))
            experts = stacks[id(scaling)].shape
            state, record = layer_state(self, _names(path), recipe, kernel_shapes[id(scaling)], experts)
            scaling.write(state)
            scaling.probe = nnx.data(None if state.probe is None else ProbeVariable(state.probe))
            lent.append(_Lent(scaling, state, record))
        return lent

    @nn.nowrap
    def _set_modes(self, layer: nnx.Module) -> None:
        for _, part in nnx.iter_modules(layer):
            if isinstance(part, tenn.ops.Dropout):
                part.deterministic = getattr(self, "deterministic", False)
                part.rngs = nnx.static(lambda: self.make_rng("dropout"))  # type: ignore[assignment]
            elif isinstance(part, tenn.GroupBatchNorm) and self.is_initializing():
                part.use_running_average = True  # `init` needs no mesh, and leaves the statistics at their start

    @nn.nowrap
    def _build(self, x: Any, key: jax.Array) -> nnx.Module:
        rngs = {"rngs": nnx.Rngs(key)} if "rngs" in inspect.signature(self._twin.__init__).parameters else {}
        arguments = {name: getattr(self, name) for name in self._arguments}
        if arguments.get("out_features", 0) is None:  # one size is the output's, as for nn.Dense
            arguments["in_features"], arguments["out_features"] = None, arguments["in_features"]
        if arguments.get("in_features", 0) is None:
            arguments["in_features"] = jnp.shape(x)[-1]
        te_only = {name: v for name in UNSUPPORTED.keys() - arguments if (v := getattr(self, name, None)) is not None}
        return self._twin(**arguments, **te_only, **rngs)

    @nn.nowrap
    def _stored(self, collection: str, path: Path, variable: nnx.Variable) -> jax.Array:
        value, expected = nn.meta.unbox((get_nested(self, collection, path), variable.get_raw_value()))
        if value is None or jnp.shape(value) != expected.shape:
            found = "is missing" if value is None else f"has the shape {jnp.shape(value)}"
            name = "/".join((collection, *self.path, *path))
            raise ValueError(f"{type(self).__name__} needs {name} of shape {expected.shape}, but it {found}.")
        return jnp.asarray(value)


def _names(path: tuple[object, ...]) -> Path:
    return tuple(map(str, path))


def _variables(layer: nnx.Module) -> dict[Place, nnx.Variable]:
    """The layer's parameters and statistics, by Linen collection and path."""
    return {
        ("params" if isinstance(node, nnx.Param) else "batch_stats", _names(path)): node
        for path, node in nnx.iter_graph(layer)
        if isinstance(node, nnx.Param | nnx.BatchStat)
    }


def _wrap(twin: type[nnx.Module], sizes: str, result: str, inputs: str = "x") -> Any:
    """A Linen class with a field for each argument of `twin`, which is how Linen's transforms copy a module.

    The other arguments fill in the example of `_Layer`'s docstring.
    """
    parameters = list(inspect.signature(twin.__init__).parameters.values())[1:]
    defaults = {p.name: p.default for p in parameters if p.kind != p.VAR_KEYWORD and p.name not in ("rngs", "name")}
    arguments = tuple(defaults)
    if "out_features" in defaults:
        defaults |= {"in_features": None, "out_features": None}
    if "attention_dropout" in defaults:
        defaults["deterministic"] = False
    if parameters[-1].kind == inspect.Parameter.VAR_KEYWORD:  # TE's arguments, which the twin accepts or refuses
        defaults |= dict.fromkeys(sorted(UNSUPPORTED.keys() - defaults))
    body = {name: dataclasses.field(default=v) for name, v in defaults.items() if v is not inspect.Parameter.empty}
    doc = (_Layer.__doc__ or "").format(name=twin.__name__, sizes=sizes, inputs=inputs, result=result)
    head = {"__annotations__": dict.fromkeys(defaults, Any), "__doc__": doc, "__module__": __name__}
    return type(twin.__name__, (_Layer,), {**head, **body, "_twin": twin, "_arguments": arguments})


DotProductAttention = _wrap(tenn.DotProductAttention, "2, 16", "((1, 8, 32), [])", "x[None], x[None], x[None]")
GroupBatchNorm = _wrap(tenn.GroupBatchNorm, "16", "((8, 2, 16), ['batch_stats', 'params'])")
GroupedLinear = _wrap(tenn.GroupedLinear, "2, 16, 4", "((8, 2, 4), ['fp8', 'params'])", "x, [10, 6]")
LayerNorm = _wrap(tenn.LayerNorm, "16", "((8, 2, 16), ['params'])")
LayerNormLinear = _wrap(tenn.LayerNormLinear, "16, 4", "((8, 2, 4), ['fp8', 'params'])")
LayerNormMLP = _wrap(tenn.LayerNormMLP, "16, 32", "((8, 2, 16), ['fp8', 'params'])")
Linear = _wrap(tenn.Linear, "16, 4", "((8, 2, 4), ['fp8', 'params'])")
MultiheadAttention = _wrap(tenn.MultiheadAttention, "16, 2, deterministic=True", "((8, 2, 16), ['fp8', 'params'])")
RMSNorm = _wrap(tenn.RMSNorm, "16", "((8, 2, 16), ['params'])")
RotaryPositionEmbedding = _wrap(tenn.RotaryPositionEmbedding, "16", "((8, 1, 1, 16), [])", "len(x)")
TransformerLayer = _wrap(tenn.TransformerLayer, "16, 32, 2, deterministic=True", "((8, 2, 16), ['fp8', 'params'])")
