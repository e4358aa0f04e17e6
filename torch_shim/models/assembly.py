"""A `LanguageModel`'s stacked, sharded arrays as lazy tensors by name, and back. Names are those of `ModelSource`."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import cast

import jax
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils
from jax.sharding import Sharding

from jax_te.nnx.layers.experts import ExpertBias
from jax_te.nnx.models.config import all_stacks
from jax_te.nnx.models.language_model import LanguageModel
from jax_te.nnx.scaling import Scaling, dotted, find_scalings, follow
from jax_te.nnx.weights import FrozenWeight, Storage, freezable_layers
from jax_te.quantization.packed import PackedTensor
from jax_te.quantization.tensor import QuantizedTensor
from jax_te.scaling.state import ScalingState
from torch_shim.checkpoints.loading.fill import from_devices, placed
from torch_shim.checkpoints.loading.load_adam import VariablePath
from torch_shim.checkpoints.loading.plan import Destination, LoadPlan
from torch_shim.errors import MismatchError
from torch_shim.formats.tensors import Shape, Tensor, stack
from torch_shim.formats.weights import Fp8Weight
from torch_shim.models.frozen import plan_frozen
from torch_shim.models.source import ModelOrigin, ModelSource

HEAD_PRODUCT = "head"  # the one product outside the stacks


class ModelMismatchError(MismatchError):
    """`load_model` has no `rename=` to advise."""

    def __str__(self) -> str:
        problems = super().__str__().splitlines()[1:-1]
        return "\n".join(["The checkpoint's weights do not fit its own settings, so nothing was loaded:", *problems])


def names_of(model: LanguageModel, path: VariablePath) -> list[str]:
    """The name of a path outside the stacks, or its name in each layer of its stack."""
    if not _is_stacked(path):
        return [dotted(path)]
    return [dotted(("layers", layer, *path[2:])) for layer in all_stacks(model.config)[int(path[1])]]


def tensor_for(model: LanguageModel, path: VariablePath, tensors: Mapping[str, Tensor]) -> Tensor:
    """The named tensors that make up the array at `path`, as one of its shape."""
    parts = [tensors[name] for name in names_of(model, path)]
    return stack(parts) if _is_stacked(path) else parts[0]


def parameter_paths(model: LanguageModel) -> set[VariablePath]:
    return set(_arrays(_parameters(model)))


def parameter_shapes(model: LanguageModel) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {}
    for path, array in _arrays(_parameters(model)).items():
        shape = array.shape[1:] if _is_stacked(path) else array.shape
        shapes |= dict.fromkeys(names_of(model, path), tuple(shape))
    return shapes


def misfits(model: LanguageModel, weights: Mapping[str, Tensor]) -> list[str]:
    """Why these are not the model's parameters."""
    shapes = parameter_shapes(model)
    problems = [f"missing: {name}" for name in shapes if name not in weights]
    problems += [f"surplus: {name}" for name in weights if name not in shapes]
    for name, shape in shapes.items():
        if name in weights and weights[name].shape != shape:
            problems.append(f"{name} has shape {weights[name].shape}, and the model needs {shape}")
    return problems


def plan_parameters(plan: LoadPlan, model: LanguageModel, source: ModelSource, storage: Storage | None) -> None:
    """Fill an abstract model's parameters, each sharded as its annotation says. `storage` freezes the FP8 layers."""
    weights = source.weights
    if problems := misfits(model, weights):
        plan.problems += problems
        return
    frozen = {} if storage is None else freezable_layers(model, None, storage)
    for path in _arrays(_parameters(model)):
        if storage is not None and path[-1] == "kernel" and (layer := frozen.get(dotted(path[:-1]))) is not None:
            plan_frozen(plan, layer, storage, source, names_of(model, path), _on_mesh)
            continue
        variable = follow(model, path)
        sharding = _on_mesh(*variable.get_metadata("out_sharding", ()))
        plan.fill(Destination(variable, variable.dtype, sharding), tensor_for(model, path, weights))


def plan_scales(plan: LoadPlan, model: LanguageModel, stored: Mapping[str, ScalingState]) -> None:
    """Fill the state of each stack of products, under the model's recipe. What the checkpoint lacks starts unset."""
    for names, scaling in _scaled_products(model):
        is_head = names == [HEAD_PRODUCT]
        experts = scaling.scale.shape[:-1] if is_head else scaling.scale.shape[1:-1]
        states = []
        for name in names:
            state = stored.get(name) or ScalingState(None)
            if state.scale is not None and state.scale.shape[:-1] != experts:
                plan.problems.append(f"{name} has scales for {state.scale.shape[:-1]} products, not {experts}")
            states.append(state if state.recipe == scaling.recipe else state.with_recipe(scaling.recipe, experts))
        plan.on_commit(functools.partial(_write_scales, scaling, states, is_head))


def source_of(model: LanguageModel) -> ModelSource:
    """The model in the form that readers give and writers take."""
    recipe = next((scaling.recipe for _, scaling in find_scalings(model) if scaling.recipe is not None), None)
    origin = model.origin if isinstance(model.origin, ModelOrigin) else None
    return ModelSource(model.config, recipe, named_parameters(model), model.dtype, named_states(model), origin)


def named_parameters(model: LanguageModel, tree: nnx.State | None = None) -> dict[str, Tensor]:
    """The model's parameters, or a `State` of their shape such as Adam's moments. They stay on the devices."""
    named = {}
    for path, array in _arrays(_parameters(model) if tree is None else tree).items():
        if isinstance(array, PackedTensor):
            layers = (functools.partial(_layer_of, array, index, model.dtype) for index in range(array.shape[0]))
            tensor = stack([Tensor.computed(array.shape[1:], model.dtype, layer) for layer in layers])
        elif isinstance(array, QuantizedTensor):
            weight = Fp8Weight(Tensor.of(array.data), Tensor.of(array.scale_inv), array.block, model.dtype)
            tensor = weight.dequantized(model.dtype)
        else:
            tensor = from_devices(array)
        for index, name in enumerate(names_of(model, path)):
            named[name] = tensor.at(index) if _is_stacked(path) else tensor
    return named


def named_states(model: LanguageModel) -> dict[str, ScalingState]:
    named = {}
    for names, scaling in _scaled_products(model):
        state = jax.device_get(scaling.read())
        for index, name in enumerate(names):
            named[name] = state if name == HEAD_PRODUCT else jax.tree.map(lambda array, i=index: array[i], state)
    return named


def wait_for_all() -> None:
    if jax.process_count() > 1:
        with jax.set_mesh(None):
            multihost_utils.sync_global_devices("save_model")


def _layer_of(weight: PackedTensor, index: int, dtype: np.dtype) -> np.ndarray:
    """The values of one layer, so that a stack is never widened whole."""
    layer = jax.tree.map(lambda array: from_devices(array).at(index).read(), weight)
    with jax.set_mesh(None):
        return np.asarray(jax.jit(PackedTensor.dequantize, static_argnums=1)(layer, dtype))


def _is_stacked(path: VariablePath) -> bool:
    return path[0] == "stacks"


def _parameters(model: LanguageModel) -> nnx.State:
    """With the routers' biases, which a checkpoint holds among its weights."""
    return nnx.state(model, nnx.Any(nnx.Param, FrozenWeight, ExpertBias))


def _arrays(state: nnx.State) -> dict[VariablePath, jax.Array | QuantizedTensor]:
    leaves = cast(Iterable[tuple[VariablePath, jax.Array | nnx.Variable]], nnx.to_flat_state(state))
    return {path: leaf.get_value() if isinstance(leaf, nnx.Variable) else leaf for path, leaf in leaves}


def _on_mesh(*axes: str | tuple[str, ...] | None) -> Sharding | None:
    """The sharding over these axes of the current mesh, if one is set."""
    mesh = jax.sharding.get_mesh()
    return None if mesh.empty else jax.NamedSharding(mesh, jax.P(*axes))


def _scaled_products(model: LanguageModel) -> Iterator[tuple[list[str], Scaling]]:
    """Each product that keeps scales, with its name in each layer."""
    for path, scaling in find_scalings(model):
        if scaling.scale is not None:
            yield names_of(model, path[:-1]) if _is_stacked(path) else [HEAD_PRODUCT], scaling


def _write_scales(scaling: Scaling, states: list[ScalingState], is_head: bool) -> None:
    state = states[0] if is_head else jax.tree.map(lambda *layers: np.stack(layers), *states)
    scaling.write(jax.tree.map(lambda array: placed(array, _on_mesh()), state))
