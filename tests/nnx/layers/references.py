"""The layers written out as plain formulas over a dictionary of parameters, and helpers to compare with them."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_te.nnx as tenn


def normal(seed, *shape, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def build(make):
    """`make(rngs)`, with a value that matters in every parameter, and nothing compiled on the way."""
    graph, params, rest = nnx.split(nnx.eval_shape(lambda: make(nnx.Rngs(0))), nnx.Param, ...)
    rng = np.random.default_rng(0)

    def parameter(path, leaf):
        values = rng.normal(size=leaf.shape) * (leaf.shape[0] ** -0.5 if leaf.ndim == 2 else 0.3)
        return jnp.asarray((values + ("'scale'" in jax.tree_util.keystr(path))).astype(leaf.dtype))

    def fresh(path, leaf):
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.key(rng.integers(1 << 30))
        return jnp.asarray(np.full(leaf.shape, "'scale'" in jax.tree_util.keystr(path), leaf.dtype))

    return nnx.merge(graph, jax.tree.map_with_path(parameter, params), jax.tree.map_with_path(fresh, rest))


def parameters(model):
    return nnx.to_pure_dict(nnx.state(model, nnx.Param))


def _loss(outputs):
    leaves = jax.tree.leaves(outputs)
    return sum((y.astype(jnp.float32) * normal(100 + i, *y.shape)).sum() for i, y in enumerate(leaves)), outputs


def step(model, call, *inputs):
    """One training step of a copy of `model`: outputs, parameter gradients, input gradients, and new FP8 state."""
    model = nnx.clone(model)
    differentiate = tenn.value_and_grad(lambda model, inputs: _loss(call(model, *inputs)), True, argnums=(0, 1))
    (_, outputs), (gradients, input_gradients) = differentiate(model, inputs)
    return outputs, nnx.to_pure_dict(gradients), input_gradients, nnx.to_pure_dict(nnx.state(model, tenn.Fp8State))


def reference_step(params, formula, *inputs):
    differentiate = jax.grad(lambda params, inputs: _loss(formula(params, *inputs)), (0, 1), has_aux=True)
    gradients, outputs = differentiate(params, inputs)
    return outputs, *gradients


def _gated(activation):
    return lambda x: activation(x[..., : x.shape[-1] // 2]) * x[..., x.shape[-1] // 2 :]


def _quick_gelu(x):
    return x * jax.nn.sigmoid(1.702 * x)


def _squared_relu(x):
    return jax.nn.relu(x) ** 2


def clamped_swiglu(x, limit=7.0, alpha=1.702, glu_linear_offset=1.0):
    a, b = jnp.split(x, 2, -1)
    a = jnp.minimum(a, limit)
    return a * jax.nn.sigmoid(alpha * a) * (jnp.clip(b, -limit, limit) + glu_linear_offset)


ACTIVATIONS = {
    "gelu": jax.nn.gelu,
    "qgelu": _quick_gelu,
    "relu": jax.nn.relu,
    "srelu": _squared_relu,
    "silu": jax.nn.silu,
    "glu": _gated(jax.nn.sigmoid),
    "geglu": _gated(jax.nn.gelu),
    "qgeglu": _gated(_quick_gelu),
    "reglu": _gated(jax.nn.relu),
    "sreglu": _gated(_squared_relu),
    "swiglu": _gated(jax.nn.silu),
    "clamped_swiglu": clamped_swiglu,
}


def linear(p, x):
    return x @ p["kernel"] + p.get("bias", 0)


def norm(p, x, eps=1e-5, zero_centered=False):
    """LayerNorm if there is a bias, otherwise RMSNorm."""
    axes = tuple(range(-p["scale"].ndim, 0))
    if "bias" in p:
        x = x - x.mean(axes, keepdims=True)
    return x / jnp.sqrt((x**2).mean(axes, keepdims=True) + eps) * (p["scale"] + zero_centered) + p.get("bias", 0)


def rope(x, dim, interleaved):
    """Each pair of channels of `[batch, length, heads, channels]` as a complex number."""
    first = np.arange(0, dim, 2) if interleaved else np.arange(dim // 2)
    second = first + (1 if interleaved else dim // 2)
    turn = np.exp(1j * np.arange(x.shape[1])[:, None, None] / 10000 ** (np.arange(dim // 2) * 2 / dim))
    z = (x[..., first] + 1j * x[..., second]) * turn.astype(np.complex64)
    return x.at[..., first].set(z.real).at[..., second].set(z.imag)


def attention(p, projected, source, o, visible, rope_dim=None):
    """From the output of the first projection on, batch first. `o` holds the constructor's options."""
    heads, channels = o["num_attention_heads"], p["proj"]["kernel"].shape[0] // o["num_attention_heads"]
    packed = projected if source is None else linear(p["key_value"], source)
    q = projected[..., : heads * channels].reshape(*projected.shape[:2], heads, channels)
    groups = o.get("num_gqa_groups", heads)
    k, v = jnp.unstack(packed[..., -2 * groups * channels :].reshape(*packed.shape[:2], 2, groups, channels), axis=2)

    def prepare(x, name):
        def head_norm(x):
            kind, eps = o.get("qk_norm_type"), o.get("qk_norm_eps", 1e-6)
            if kind == "L2Normalization":
                return x / jnp.sqrt((x**2).sum(-1, keepdims=True) + eps)
            return norm(p[name], x, eps) if kind else x

        def turn(x):
            return rope(x, rope_dim, o.get("rotary_pos_interleaved")) if rope_dim else x

        return turn(head_norm(x)) if o.get("qk_norm_before_rope") else head_norm(turn(x))

    out = jax.nn.dot_product_attention(prepare(q, "q_norm"), prepare(k, "k_norm"), v, mask=visible)
    return linear(p["proj"], out.reshape(*out.shape[:2], -1))


def transformer_layer(p, x, source, o, visible, cross_visible=None, rope_dim=None):
    def normed(p, x):
        return norm(p, x, o.get("layernorm_epsilon", 1e-5), o.get("zero_centered_gamma", False))

    def attend(p, first, x, source, visible):
        h = normed(p[first]["layer_norm"], x) if "layernorm" in first else x
        return h, attention(p, linear(p[first], h), source, o, visible, rope_dim)

    def mlp(p, x):
        h = normed(p["layer_norm"], x)
        activation = ACTIVATIONS[o.get("activation", "gelu")]
        return h, linear(p["fc2"], activation(linear(p["fc1"], h), **o.get("activation_params", {})))

    def add(x, h, y):
        return y + (h if o.get("apply_residual_connection_post_layernorm") else x)

    h, y = attend(p["self_attention"], "qkv" if o.get("output_layernorm") else "layernorm_qkv", x, None, visible)
    if o.get("parallel_attention_mlp"):
        return x + y + mlp(p["layernorm_mlp"], x)[1]
    x = add(x, h, y)
    if source is not None:
        x = add(x, *attend(p["inter_attention"], "layernorm_query", x, source, cross_visible))
    x = add(x, *mlp(p["layernorm_mlp"], x))
    return normed(p["layernorm"], x) if o.get("output_layernorm") else x
