"""Getting along with `nnx.tabulate`, which replaces every public method of a module by a jitted one."""

import types
from collections.abc import Callable
from typing import Any, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., Any])


class _Untabulated:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__, self.__doc__ = function, function.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self.__wrapped__, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)


def untabulated(method: Method) -> Method:
    """Hide a method that takes or returns more than arrays. Only plain functions are replaced."""
    return cast(Method, _Untabulated(method))


def own_call(cls: type) -> Any:
    """The `__call__` of a class, also while `nnx.tabulate` has replaced it."""
    call: Any = cls.__call__
    is_replaced = getattr(call, "__globals__", {}).get("__name__") == "flax.nnx.summary"
    return call.__wrapped__ if is_replaced else call
