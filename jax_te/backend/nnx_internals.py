"""What Flax NNX does not export, and its classes' own ways."""

import functools
import types
from collections.abc import Mapping

from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype as default_promotion

__all__ = ["default_promotion", "is_object", "same_named_subclass"]


def is_object(node: object) -> bool:
    """Whether it is a module, another NNX object or a variable."""
    return _is_object_type(type(node))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)  # Flax's metaclasses make the test slow, and a call makes it for every array
def _is_object_type(cls: type) -> bool:
    return issubclass(cls, (nnx.Pytree, nnx.Variable))


def same_named_subclass(base: type, body: Mapping[str, object]) -> type:
    """A subclass with these attributes that has the name of `base`, and is a pytree if that is one."""
    options = {"pytree": getattr(base, "_pytree__is_pytree", True)}
    attributes = {"__module__": base.__module__, "__doc__": base.__doc__, **body}
    return types.new_class(base.__name__, (base,), options, lambda namespace: namespace.update(attributes))
