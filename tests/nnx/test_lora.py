"""Adapters over frozen kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
import torch_shim
from tests.helpers import assert_close, assert_same_bits, equations, relative_error
from tests.nnx.models.tiny import tiny
from tests.torch_shim.models.folders import tensors_in

CURRENT = te.Float8CurrentScaling()
X = np.random.default_rng(0).normal(size=(2, 8, 16)).astype(np.float32)


class Converted(nnx.Module):
    def __init__(self, rngs):
        self.attention = nnx.MultiHeadAttention(2, 16, decode=False, rngs=rngs)
        self.batched = nnx.LinearGeneral(16, 16, batch_axis={0: 2}, rngs=rngs)
        self.einsum = nnx.Einsum("...i,hio->...oh", (2, 16, 8), rngs=rngs)
        self.first, self.tied = nnx.Linear(16, 16, rngs=rngs), nnx.Linear(16, 16, rngs=rngs)
        self.tied.kernel = self.first.kernel
        self.stack = nnx.vmap(lambda key: nnx.Linear(16, 16, rngs=nnx.Rngs(key)))(jax.random.split(rngs(), 2))
        tenn.convert(self, CURRENT, verbose=False)

    def __call__(self, x):
        x = self.tied(self.first(self.einsum(self.batched(x + self.attention(x))).reshape(x.shape)))
        return nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.stack)


class Ours(nnx.Module):
    def __init__(self, rngs):
        options = {"recipe": CURRENT, "rngs": rngs}
        self.layer = tenn.TransformerLayer(16, 32, 2, hidden_dropout=0, attention_dropout=0, **options)
        self.experts = tenn.GroupedLinear(2, 16, 16, **options)

    def __call__(self, x):
        return self.experts(self.layer(x), [10, 6])


@nnx.jit
def exact(model):
    with te.autocast(enabled=False):
        return model(X)


def adapted(kind, **options):
    model = kind(nnx.Rngs(0))
    tenn.add_lora(model, 2, alpha=3, rngs=nnx.Rngs(1), **options)
    return model


@pytest.mark.parametrize("kind", [Converted, Ours])
def test_adapters_train_save_and_merge(kind, tmp_path):
    model = adapted(kind)
    assert_close(start := exact(model), exact(kind(nnx.Rngs(0))), 1e-5)
    optimizer = nnx.Optimizer(model, optax.adam(0.03), wrt=nnx.LoRAParam)

    @nnx.jit
    def step(model, optimizer):
        loss, grads = tenn.value_and_grad(lambda model: jnp.mean((model(X) - 1) ** 2), wrt=nnx.LoRAParam)(model)
        optimizer.update(model, grads)
        return loss

    losses = [step(model, optimizer) for _ in range(8)]
    assert losses[-1] < 0.9 * losses[0] and all(x.any() for x in jax.tree.leaves(nnx.state(model, nnx.LoRAParam)))
    tenn.save(tmp_path / "run", 8, model)
    tenn.restore(tmp_path / "run", restored := nnx.eval_shape(lambda: adapted(kind)))
    assert_same_bits(tuned := exact(restored), exact(model))
    with pytest.raises(torch_shim.CheckpointError, match="merge_lora"):
        torch_shim.save_checkpoint(model, tmp_path / "tuned.safetensors")
    tenn.merge_lora(model)
    assert relative_error(tuned, start) > 0.1 and relative_error(exact(model), tuned) < 1e-5
    assert jax.tree.structure(nnx.state(model)) == jax.tree.structure(nnx.state(kind(nnx.Rngs(0))))


@pytest.mark.parametrize(("dtype", "declared"), [("float32", "bfloat16"), ("bfloat16", "float32")])
def test_the_merge_adds_to_the_original_values_in_their_own_type(dtype, declared):
    layer = tenn.Linear(16, 16, use_bias=False, param_dtype=declared, recipe=CURRENT, rngs=nnx.Rngs(0))
    original = jnp.asarray(np.where(np.eye(16), -0.0, X.reshape(16, 16)), dtype)
    layer.kernel.set_value(original)
    tenn.add_lora(layer, 2, rngs=nnx.Rngs(1))
    assert sum(array.nbytes for array in jax.tree.leaves(nnx.state(layer, nnx.Not(nnx.LoRAParam)))) == original.nbytes
    tenn.merge_lora(layer)
    assert_same_bits(layer.kernel[...], original)

    tenn.add_lora(layer, 2, alpha=1, rngs=nnx.Rngs(1))
    layer.scaling.adapter.lora_a.set_value(jnp.ones((16, 2)))
    layer.scaling.adapter.lora_b.set_value(jnp.full((2, 16), 0.25))
    tenn.merge_lora(layer)
    assert_same_bits(layer.kernel[...], (np.float32(original) + 0.25).astype(original.dtype))


def test_an_fp8_base_keeps_its_bytes_and_scales():
    layer = tenn.Linear(16, 16, recipe=te.Float8BlockScaling(), rngs=nnx.Rngs(0))
    tenn.freeze_weights(layer)
    base = layer.kernel.get_value()
    tenn.set_recipe(layer, CURRENT)  # which would choose other scales
    tenn.add_lora(layer, 2, rngs=nnx.Rngs(1))
    kept = layer.kernel.get_value()
    assert_same_bits([kept.data, kept.scale_inv], [base.data, base.scale_inv])
    tenn.merge_lora(layer)
    assert_same_bits(layer.kernel[...], np.float32(base.data) * np.asarray(base.scale_inv))


def test_a_model_that_was_published_in_fp8_is_saved_unchanged_after_an_untrained_adapter(tmp_path):
    torch_shim.save_model(tiny(hidden_size=128, ffn_hidden_size=128, num_attention_heads=1), tmp_path / "a", fp8=True)
    model = torch_shim.load_model(tmp_path / "a", recipe=CURRENT)
    tenn.add_lora(model, 2, rngs=nnx.Rngs(1))
    tenn.merge_lora(model)
    torch_shim.save_model(model, tmp_path / "b")
    assert_same_bits(tensors_in(tmp_path / "b"), tensors_in(tmp_path / "a"))


@pytest.mark.parametrize("storage", ["fp8", "nvfp4"])
def test_a_run_whose_base_is_stored_rounded_restores_after_add_lora_alone(storage, tmp_path):
    def build(is_rounded):
        layer = tenn.Linear(16, 8, recipe=CURRENT, rngs=nnx.Rngs(int(is_rounded)))
        if is_rounded:
            tenn.freeze_weights(layer, storage=storage)
        tenn.add_lora(layer, 2, rngs=nnx.Rngs(int(is_rounded)))
        return layer

    tenn.save(tmp_path, 1, saved := build(is_rounded=True))
    tenn.restore(tmp_path, restored := build(is_rounded=False))
    assert_same_bits(nnx.state(restored), nnx.state(saved))


def test_a_run_that_stores_both_layouts_restores_into_one(tmp_path):
    saved, restored = (tenn.Linear(16, 8, recipe=CURRENT, rngs=nnx.Rngs(seed)) for seed in (0, 1))
    tenn.freeze_weights(saved, keep_transposed=True)
    tenn.freeze_weights(restored)
    tenn.save(tmp_path, 1, saved)
    tenn.restore(tmp_path, restored)
    assert restored.kernel[...].transposed_data is None
    assert_same_bits(restored.kernel[...].data, saved.kernel[...].data)


@pytest.mark.parametrize("recipe", [CURRENT, te.Float8BlockScaling()], ids=repr)
def test_a_weight_that_is_kept_transposed_is_never_transposed(recipe):
    def run(keep):
        layer = tenn.convert(nnx.Linear(16, 24, rngs=nnx.Rngs(0)), recipe, verbose=False)
        tenn.freeze_weights(layer, keep_transposed=keep)
        gradient = jax.value_and_grad(lambda layer, x: jnp.square(layer(x)).sum(), 1)
        moved = [e for e in equations(jax.make_jaxpr(gradient)(layer, X).jaxpr) if e.primitive.name == "transpose"]
        return jax.jit(gradient)(layer, X), [e for e in moved if e.invars[0].aval.dtype == jnp.float8_e4m3fn]

    (result, transpositions), (expected, without) = run(True), run(False)
    assert_same_bits(result, expected)
    assert without and not transpositions


@pytest.mark.devices(2)
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_adapters_on_a_sharded_kernel(axis_type):
    def build():
        layer = tenn.Linear(16, 8, recipe=CURRENT, kernel_metadata={"out_sharding": ("model", None)}, rngs=nnx.Rngs(0))
        tenn.freeze_weights(layer, keep_transposed=True)
        tenn.add_lora(layer, 2, rngs=nnx.Rngs(1))
        return layer

    with jax.set_mesh(jax.make_mesh((2,), ("model",), (axis_type,), devices=jax.devices()[:2])):
        layer = build()
        specs = nnx.get_partition_spec(nnx.state(nnx.eval_shape(build)))
        assert specs["kernel"].get_value().transposed_data == jax.P(None, "model")
        x = jax.device_put(X, jax.P(None, None, "model"))
        grads = nnx.jit(tenn.value_and_grad(lambda layer, x: layer(x).sum(), wrt=nnx.LoRAParam))(layer, x)[1]
        hidden = X.reshape(16, 16) @ np.asarray(layer.scaling.adapter.lora_a[...])
        tenn.merge_lora(layer)
    assert layer.kernel[...].sharding.spec[0] == "model"
    assert_close(np.asarray(grads["scaling"]["adapter"]["lora_b"][...])[:, 0], hidden.sum(0), 1e-5)


def test_mistakes():
    model = adapted(Ours, where=lambda path, layer: path == "experts", freeze_weights=False)
    assert isinstance(model.experts.kernel, nnx.Param)
    with pytest.raises(ValueError, match="experts has an adapter already"):
        tenn.add_lora(model, 2, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"tied to tied\.kernel"):
        adapted(Converted, where=lambda path, layer: path == "first")
    with pytest.raises(ValueError, match=r"Call tenn\.convert"):
        tenn.add_lora(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), 1, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="no adapters"):
        tenn.merge_lora(Ours(nnx.Rngs(0)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_qwix_works_before_the_conversion_and_says_why_not_after_it():
    qwix = pytest.importorskip("qwix")

    def with_lora(model):
        provider = qwix.LoraProvider(module_path=".*", rank=2, alpha=2.0)
        return qwix.apply_lora_to_model(model, provider, X, rngs=nnx.Rngs(0))

    def plain():
        return nnx.Sequential(
            nnx.Linear(16, 32, rngs=nnx.Rngs(0)), nnx.Einsum("bsi,io->bso", (32, 8), rngs=nnx.Rngs(0))
        )

    step = nnx.jit(tenn.value_and_grad(lambda model: jnp.square(model(X)).sum(), wrt=nnx.LoRAParam))
    grads = step(model := tenn.convert(with_lora(plain()), te.DelayedScaling(), verbose=False))[1]
    expected = step(with_lora(plain()))[1]
    assert 1e-3 < relative_error(*(g["layers"][0]["kernel_lora_b"][...] for g in (grads, expected))) < 0.2
    assert model.layers[0].kernel_scaling.scale[0] != 1
    for ours in (tenn.convert(plain(), CURRENT, verbose=False), tenn.Linear(16, 8, recipe=CURRENT, rngs=nnx.Rngs(0))):
        with pytest.warns(UserWarning, match="Qwix cannot see"):
            with_lora(ours)
