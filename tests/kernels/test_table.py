"""The table of kernels, and choosing from it with `te.implementation`."""

import importlib

import jax
import jax.numpy as jnp
import pytest

import jax_te as te
import jax_te.nnx as tenn
from jax_te.backend import devices
from jax_te.kernels.table import TABLE
from tests.helpers import equations

X = jnp.ones((128, 128), jnp.bfloat16)
STATE = te.ScalingState.create(te.Float8CurrentScaling(fp8_format=te.Format.E4M3))


def product(x, weight):
    return te.einsum("bi,io->bo", x, weight, STATE).astype(jnp.float32).sum()


def primitives(fn, *args):
    with devices.assume_gpu():
        return [equation.primitive.name for equation in equations(jax.make_jaxpr(fn)(*args).jaxpr)]


def has_kernels(names):
    return bool({"pallas_call", "core_map", "mpmd_map"} & set(names))


@pytest.mark.parametrize("kernel", TABLE)
def test_each_row_names_functions_that_exist(kernel):
    for implementation in TABLE[kernel]:
        module, _, name = implementation.function.rpartition(".")
        assert callable(getattr(importlib.import_module(f"jax_te.kernels.{module}"), name))


def test_the_default_takes_kernels_for_all_three_products():
    names = primitives(jax.grad(product, (0, 1)), X, X)
    assert has_kernels(names) and "dot_general" not in names


def test_a_backward_pass_keeps_the_choice_of_its_forward_pass():
    def only_forward_in_the_scope(x, weight):
        with te.implementation("reference"):
            return product(x, weight)

    names = primitives(jax.grad(only_forward_in_the_scope, (0, 1)), X, X)
    assert names.count("dot_general") == 3 and not has_kernels(names)


def test_one_family_can_be_chosen_alone():
    names = primitives(te.implementation(matmul="reference")(product), X, X)
    assert names.count("dot_general") == 1 and has_kernels(names)


def test_a_jitted_function_is_traced_again_for_another_choice():
    jitted = jax.jit(product)
    assert "dot_general" not in primitives(jitted, X, X)
    with te.implementation("reference"):
        assert "dot_general" in primitives(jitted, X, X)


def test_an_implementation_that_cannot_run_is_refused_with_the_reason():
    with te.implementation(matmul="hopper"):
        with devices.compiling_for(devices.Target()), pytest.raises(ValueError, match="not a Hopper GPU"):
            product(X, X)
        with pytest.raises(ValueError, match="narrower than 64"):
            primitives(product, X, X[:, :32])


@pytest.mark.parametrize(("name", "primitive"), [("cudnn", "dot_product_attention_fwd"), ("reference", "dot_general")])
def test_attention_takes_the_path_that_is_asked_for(name, primitive):
    heads = X.reshape(128, 1, 2, 64)

    def attend(heads):
        return tenn.DotProductAttention(2, 64)(heads, heads, heads)

    assert primitive in primitives(te.implementation(attention=name)(attend), heads)
    ours = primitives(te.implementation(attention="hopper")(attend), heads)
    assert has_kernels(ours) and "dot_product_attention_fwd" not in ours
    with pytest.raises(ValueError, match="takes bfloat16 and float16"):
        primitives(te.implementation(attention="hopper")(attend), heads.astype(jnp.float32))


def test_unknown_names_are_refused():
    with pytest.raises(ValueError, match="no implementation 'cudnn'"):
        te.implementation(matmul="cudnn")
    with pytest.raises(TypeError, match="no family of kernels named 'gemm'"):
        te.implementation(gemm="reference")
