"""Optax's Muon for a model whose kernels are stacks of matrices, or several matrices side by side."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from jax_te.nnx.layers.experts import Router
from jax_te.nnx.layers.grouped_linear import GroupedLinear
from jax_te.nnx.layers.linear import Linear
from jax_te.nnx.projections import widths_by_layer
from jax_te.nnx.scaling import dotted, stack_of
from jax_te.nnx.weights import selected_layers

Widths = Mapping[str, Sequence[int]]  # of the matrices in each kernel, by the kernel's dotted path
_MATRIX = optax.contrib.MuonDimensionNumbers(reduction_axis=-2, output_axis=-1)


def muon(model: nnx.Module, learning_rate: optax.ScalarOrSchedule, **options: Any) -> optax.GradientTransformation:
    """`optax.contrib.muon`, with each layer's, expert's and projection's matrix orthogonalized by itself.

    By itself, Optax takes every array of two axes for a matrix. In a `LanguageModel` those are the embeddings and the
    stacked norms, and none of the kernels. Here the kernels of jax-te's layers and routers get Muon, with Q, K and V,
    and gate and up, taken apart. Embeddings, the head, norms, biases and all other parameters get AdamW.

    Args:
      model: The module that the optimizer is for. It may be abstract.
      learning_rate, **options: As for `optax.contrib.muon`, such as `consistent_rms` or `adam_learning_rate`.

    Returns:
      An Optax transformation, for `nnx.Optimizer`.

    Example:
      >>> import jax, jax_te.nnx as tenn
      >>> from flax import nnx
      >>> model = tenn.LayerNormMLP(4, 8, activation="swiglu", rngs=nnx.Rngs(0))
      >>> optimizer = nnx.Optimizer(model, tenn.muon(model, 1e-3, consistent_rms=0.2), wrt=nnx.Param)
      >>> [leaf.shape for leaf in jax.tree.leaves(optimizer) if leaf.ndim == 2]  # the momenta of gate, up and down
      [(4, 8), (4, 8), (8, 4)]
    """
    if not isinstance(model, nnx.Module):
        raise TypeError(f"muon takes the model and then a learning rate; got a {type(model).__name__}.")
    widths = _widths_of_matrices(model)

    def dimension_numbers(pieces: Mapping[str, object]) -> dict[str, object]:
        return {name: _MATRIX if name.rpartition(":")[0] in widths else None for name in pieces}

    inner = optax.contrib.muon(learning_rate, muon_weight_dimension_numbers=dimension_numbers, **options)

    def init(params: optax.Params) -> optax.OptState:
        if not widths.keys() & _by_name(params).keys():
            raise ValueError(
                "None of these parameters is a kernel of the model that tenn.muon got. Give nnx.Optimizer the same "
                "model, and a wrt= that includes its kernels."
            )
        return jax.tree.map(_unless_masked, inner.init(_apart(params, widths)), is_leaf=_is_variable)

    def update(
        gradients: optax.Updates, state: optax.OptState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, optax.OptState]:
        updates, state = inner.update(_apart(gradients, widths), state, _apart(params, widths))
        return _together(updates, gradients, widths), state

    return optax.GradientTransformation(init, update)  # type: ignore[arg-type]


def _widths_of_matrices(model: nnx.Module) -> Widths:
    widths = {f"{layer}.kernel".lstrip("."): each for layer, each in widths_by_layer(model).items()}
    for name, layer in selected_layers(model, None).items():
        if not isinstance(layer, Linear | GroupedLinear | nnx.Linear) or not stack_of(layer).is_leading:
            raise NotImplementedError(
                f"The last two axes of {name}'s kernel may not be its matrix. For this model, call optax.contrib.muon "
                "with muon_weight_dimension_numbers of your own."
            )
    for path, module in nnx.iter_modules(model):
        if isinstance(module, Router):
            widths[dotted((*path, "kernel"))] = [module.out_features]
    return widths


def _is_variable(node: object) -> bool:
    return isinstance(node, nnx.Variable)


def _unless_masked(node: object) -> object:
    """Optax marks what the other optimizer has with an empty node. `nnx.eval_shape` fails on a variable around one."""
    return node if jax.tree.leaves(node) else optax.MaskedNode()


def _by_name(tree: optax.Params | None) -> dict[str, Any]:
    """A parameter stays a variable if it comes as one, so that the state made from it keeps its sharding."""
    leaves = jax.tree.leaves_with_path(tree, is_leaf=_is_variable)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def _apart(tree: optax.Params | None, widths: Widths) -> dict[str, Any]:
    """The parameters by their names, and each matrix of a kernel as "NAME:INDEX"."""
    pieces = {}
    for name, leaf in _by_name(tree).items():
        if name not in widths:
            pieces[name] = leaf
        start = 0
        for index, width in enumerate(widths.get(name, ())):
            columns = functools.partial(jax.lax.slice_in_dim, start_index=start, limit_index=start + width, axis=-1)
            pieces[f"{name}:{index}"] = jax.tree.map(columns, leaf)
            start += width
    return pieces


def _together(pieces: Any, like: optax.Params, widths: Widths) -> optax.Updates:
    """The inverse of `_apart`."""

    def joined(name: str) -> object:
        if name not in widths:
            return pieces[name]
        matrices = [pieces[f"{name}:{index}"] for index in range(len(widths[name]))]
        return jax.tree.map(lambda *arrays: jnp.concatenate(arrays, axis=-1), *matrices)

    return jax.tree.unflatten(jax.tree.structure(like, is_leaf=_is_variable), map(joined, _by_name(like)))
