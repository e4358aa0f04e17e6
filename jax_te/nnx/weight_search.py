"""Finding the weight matrices of an NNX model, and the stacks that they form, from its variables alone."""

from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp
from flax import nnx

from jax_te.conversion.origins import is_matrix
from jax_te.nnx.hooks import FlaxLinear
from jax_te.nnx.scaling import Path, Scaling, scaling_of, stack_of

CONTAINERS = (nnx.List, nnx.Dict)
_NORMS = (nnx.LayerNorm, nnx.RMSNorm, nnx.BatchNorm, nnx.GroupNorm, nnx.InstanceNorm)  # vectors, even when stacked
_MOST_LAYERS = 256  # a longer axis is taken for one of features


def own_matrices(module: nnx.Module) -> dict[Path, nnx.Param]:
    """The parameters of the module itself, or in its lists and dicts, that may be a product's weight."""
    if isinstance(module, (*_NORMS, *CONTAINERS)):
        return {}
    params = (found for name, value in vars(module).items() for found in _params((name,), value))
    return {path: param for path, param in params if _may_be_weight(module, path[0], param)}


def _may_be_weight(module: nnx.Module, attribute: object, param: nnx.Param) -> bool:
    if isinstance(param, nnx.LoRAParam) and not isinstance(module, nnx.LoRA):
        return False
    if is_ours(module):
        return attribute == "kernel"
    if attribute == "kernel" and isinstance(module, FlaxLinear | nnx.Conv | nnx.ConvTranspose):
        return True
    return attribute != "bias" and is_matrix(getattr(param.get_value(), "shape", ()))


def is_ours(module: object) -> bool:
    return type(module).__module__.startswith("jax_te.")


def _params(path: Path, node: object) -> Iterator[tuple[Path, nnx.Param]]:
    if isinstance(node, nnx.Param):
        yield path, node
    elif isinstance(node, Mapping | list | tuple | nnx.List):
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from _params((*path, key), child)


def obstacle_of(module: nnx.Module) -> str | None:
    """Why none of a module's weights is converted."""
    if isinstance(module, nnx.Conv | nnx.ConvTranspose):
        return "it is a convolution"
    if isinstance(module, nnx.LoRA):
        return "it is a LoRA adapter"
    if not isinstance(module, FlaxLinear) or scaling_of(module) is not None:
        return None
    hook = module.einsum_op if isinstance(module, nnx.Einsum) else module.dot_general
    if hook not in (None, jax.lax.dot_general, jnp.einsum) or getattr(module, "dot_general_cls", None) is not None:
        return "it has a dot_general or einsum_op of its own"
    return None


def stack_axes(modules: list[nnx.Module], weight: nnx.Param) -> tuple[int, ...]:
    """The axes along which a weight is probably a stack, given the `modules` from the root down to its owner.

    No call has been seen yet. A module counts as a stack if all of its parameters agree in one axis, and Flax's own
    layers in it, whose shapes are known, are stacks too. Any other weight of three axes may be a stack of experts.
    A guess of too many axes costs only a little memory.
    """
    guess: tuple[int, ...] = ()
    for module in modules:
        shapes = [leaf.shape for leaf in jax.tree.leaves(nnx.state(module, nnx.Param, graph=True))]
        layers = [layer for _, layer in nnx.iter_modules(module) if _shows_its_stack(layer)]
        if layers:
            axes = min((stack_of(layer).axes for layer in layers), key=len)
            if axes and _agree(shapes, axes[0]) and len(axes) < weight.ndim:
                guess = max(guess, axes, key=len)
        elif not guess and max(map(len, shapes)) > 2:
            guess = next(((a,) for a in (0, 1) if _agree(shapes, a) and weight.shape[a] <= _MOST_LAYERS), ())
    return guess or ((0,) if weight.ndim > 2 and weight.shape[0] <= _MOST_LAYERS else ())


def _shows_its_stack(layer: nnx.Module) -> bool:
    has_kernel = isinstance(getattr(layer, "kernel", None), nnx.Variable)
    return has_kernel and (isinstance(layer, FlaxLinear) or isinstance(getattr(layer, "scaling", None), Scaling))


def _agree(shapes: list[tuple[int, ...]], axis: int) -> bool:
    return all(len(shape) > max(axis, 0) for shape in shapes) and len({shape[axis] for shape in shapes}) == 1
