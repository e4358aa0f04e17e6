"""The scopes that set how products run: `autocast`, `keep_casts`, `independent_rows` and `decoding`."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping

import jax

from jax_te.backend.labels import label
from jax_te.backend.tracing import ScopeSetting
from jax_te.recipes import Recipe, check_recipe


@dataclasses.dataclass(frozen=True)
class Scope:
    enabled: bool = True
    recipe: Recipe | None = None
    calibrating: bool = False

    def recipe_for(self, own: Recipe | None) -> Recipe | None:
        """The recipe that a layer runs, or calibrates, in this scope; None for plain high precision."""
        return (self.recipe or own) if self.enabled or self.calibrating else None


_scope = jax.make_user_context(Scope())  # part of jit's cache key, unlike a ContextVar
_keeps_casts = jax.make_user_context(False)
_rows_are_independent = jax.make_user_context(False)
_is_decoding = jax.make_user_context(False)
_numbered: list[Scope] = []  # a label holds only text, so it names a scope by its place here


def current_scope() -> Scope:
    return _scope.value


@contextlib.contextmanager
def _entered(scope: Scope) -> Iterator[None]:
    """The label lets `convert`, which sees a program only after it was traced, find the scopes inside it."""
    if scope not in _numbered:
        _numbered.append(scope)
    with _scope(scope), label(autocast=_numbered.index(scope)):
        yield


def labelled_scope(fields: Mapping[str, str]) -> contextlib.AbstractContextManager[None]:
    """The scope in which an operation with these labels was traced, to enter again."""
    return _scope(_numbered[int(fields["autocast"])]) if "autocast" in fields else contextlib.nullcontext()


def autocast(
    enabled: bool = True, recipe: Recipe | None = None, calibrating: bool = False
) -> contextlib.AbstractContextManager[None]:
    """Set the precision of the FP8 layers that are called inside a `with` block.

    Scopes nest, and the innermost alone counts. A jitted function is traced again under each new setting, and a
    backward pass keeps the setting of its forward pass.

    Args:
      enabled: False runs every layer in high precision and leaves its state alone.
      recipe: The recipe for every layer. None gives each layer its own.
      calibrating: Compute in high precision, whatever `enabled` says, and set delayed scales from what passes through.

    Returns:
      A context manager, which also works as a decorator.

    Example:
      >>> import jax, jax.numpy as jnp, jax_te as te
      >>> state = te.ScalingState.create(te.Float8CurrentScaling())
      >>> forward = jax.jit(lambda x: te.einsum("bi,io->bo", x, jnp.eye(2), state))
      >>> with te.autocast(enabled=False):  # FP8 would round 0.3 to 0.286
      ...     print(jax.device_get(forward(jnp.array([[1.0, 0.3]]))).round(3))
      [[1.  0.3]]
    """
    for name, flag in (("enabled", enabled), ("calibrating", calibrating)):
        if not isinstance(flag, bool):
            raise TypeError(f"autocast's {name} must be True or False, not {flag!r}. Pass a recipe as recipe=....")
    check_recipe(recipe)
    return ScopeSetting(_entered, Scope(enabled, recipe, calibrating))


def keep_casts(enabled: bool = True) -> contextlib.AbstractContextManager[None]:
    """Spend memory for speed: the layers that are called inside keep all their FP8 operands for the backward pass.

    By default, under delayed scaling, that pass casts large weights and activations again. Under block scaling it
    does so only for the tokens of experts. The results are the same.

    Args:
      enabled: False brings back the default.

    Returns:
      A context manager, which also works as a decorator.

    Example:
      >>> import jax, jax.numpy as jnp, jax_te as te, jax_te.nnx as tenn
      >>> from flax import nnx
      >>> layer, x = nnx.eval_shape(lambda: tenn.Linear(4096, 4096, rngs=nnx.Rngs(0))), jnp.ones((8, 4096))
      >>> with te.keep_casts():
      ...     kept = jax.eval_shape(lambda layer: jax.vjp(layer, x)[1], layer)
      >>> [leaf.shape for leaf in jax.tree.leaves(kept) if leaf.dtype == jnp.float8_e4m3fn]
      [(4096, 4096)]
    """
    if not isinstance(enabled, bool):
        raise TypeError(f"keep_casts takes True or False, not {enabled!r}. As a decorator, it is @te.keep_casts().")
    return ScopeSetting(_keeps_casts, enabled)


def keeps_casts() -> bool:
    return _keeps_casts.value


def independent_rows() -> ScopeSetting:
    """Inside, a row of a product's result depends on no other row of its input, whatever `autocast` says."""
    return ScopeSetting(_rows_are_independent, True)


def rows_are_independent() -> bool:
    return _rows_are_independent.value


def decoding() -> ScopeSetting:
    """Inside, nothing is differentiated and no cache overflows, so the kernels for a step of generation may run."""
    return ScopeSetting(_is_decoding, True)


def is_decoding() -> bool:
    return _is_decoding.value
