"""What happens to each head of a QKV projection before attention: rotary position embedding, and a norm."""

import dataclasses

import jax
import jax.numpy as jnp

from jax_te.kernels.steps import Norm, Step


def rotate(x: jax.Array, angles: jax.Array | None, interleaved: bool) -> jax.Array:
    """Turn the first `dim` channels of `x`, `[..., heads, channels]`, by `angles`, `[..., dim]`.

    Channel i pairs with i + dim / 2, or 2i with 2i + 1 if `interleaved`.
    """
    if angles is None:
        return x
    dim = angles.shape[-1]
    if dim < x.shape[-1]:
        turned, rest = jnp.split(x, [dim], axis=-1)
        return jnp.concatenate([rotate(turned, angles, interleaved), rest], axis=-1)

    def pairs(array: jax.Array) -> tuple[jax.Array, ...]:
        if interleaved:
            array = array.reshape(*array.shape[:-1], dim // 2, 2)
        wide = jnp.promote_types(x.dtype, jnp.float32)
        return tuple(half.astype(wide) for half in jnp.split(array, 2, axis=-1))

    angles = angles[..., None, :]
    a, b = pairs(x)
    cos_a, cos_b = pairs(jnp.cos(angles))
    sin_a, sin_b = pairs(jnp.sin(angles))
    halves = [(a * cos_a - b * sin_a).astype(x.dtype), (b * cos_b + a * sin_b).astype(x.dtype)]
    return jnp.concatenate(halves, axis=-1).reshape(x.shape)


@dataclasses.dataclass(frozen=True)
class Heads(Step):
    """Maps `[rows, all Q | all K]`; the values pass by it.

    Its parameters are the angles, `[1 or 2, rows, dim]` or None, and then those of `norm`, each `[2, channels]`. Along
    their first axis come the queries' and then the keys'.
    """

    queries: int
    keys: int
    channels: int
    interleaved: bool = False
    norm: Norm | None = None
    norm_first: bool = False

    @property
    def widths(self) -> tuple[int, int, int]:
        """The numbers of columns of Q, K and V."""
        return self.queries * self.channels, self.keys * self.channels, self.keys * self.channels

    @property
    def width(self) -> int:
        return (self.queries + self.keys) * self.channels

    def __call__(self, x: jax.Array, *params: jax.Array) -> jax.Array:
        angles, *norm_params = params
        queries_and_keys = jnp.split(x.reshape(len(x), -1, self.channels), [self.queries], axis=1)
        results = []
        for side, heads in enumerate(queries_and_keys):
            own_angles = None if angles is None else angles[side % len(angles)]
            if not self.norm_first:
                heads = rotate(heads, own_angles, self.interleaved)
            if self.norm:
                heads = self.norm(heads, *(param[side] for param in norm_params))
            if self.norm_first:
                heads = rotate(heads, own_angles, self.interleaved)
            results.append(heads)
        return jnp.concatenate(results, axis=1).reshape(x.shape)
