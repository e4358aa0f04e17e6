"""The container of operations."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from flax import nnx

from jax_te.backend.tabulation import untabulated
from jax_te.nnx.ops.operation import Composite, Output

Layer = Callable[..., Output]  # a module or a function


class Sequential(Composite):
    """Runs modules in order, and fuses each run of operations among them. `plan()` shows how.

    Call it as `model(x, *extra_inputs)`, with one extra input for each `AddExtraInput`.

    Args:
      *modules: Operations. Any other module or function may sit between them, but nothing is fused across it.

    Returns:
      The call returns `y`, or `(y, *extra_outputs)` if there are `MakeExtraOutput`s.

    Example:
      >>> import jax, jax.numpy as jnp
      >>> from flax import nnx
      >>> from jax_te.nnx import ops
      >>> model = ops.Sequential(ops.LayerNorm(4), ops.Linear(4, 8, rngs=nnx.Rngs(0)), ops.SwiGLU())
      >>> jax.eval_shape(lambda model, x: model(x), model, jnp.ones((3, 4))).shape
      (3, 4)
      >>> model.plan().forward
      ('LayerNorm + quantize', 'Linear + bias', 'SwiGLU')
    """

    def __init__(self, *modules: Layer) -> None:
        self.layers = nnx.List[Layer]()
        self.extend(modules)

    @untabulated
    def operations(self) -> Sequence[Layer]:
        return list(self.layers)

    def append(self, module: Layer) -> "Sequential":
        if isinstance(module, type):
            raise TypeError(f"Sequential takes instances, not classes; write {module.__name__}(...).")
        if not callable(module):
            raise TypeError(
                f"Sequential takes modules and functions, each as an argument; got {type(module).__name__}."
            )
        self.layers.append(module)
        return self

    def extend(self, modules: Iterable[Layer]) -> "Sequential":
        for module in list(modules):
            self.append(module)
        return self

    def __len__(self) -> int:
        return len(self.layers)

    def __iter__(self) -> Iterator[Layer]:
        return iter(self.operations())

    def __getitem__(self, index: int | slice) -> Layer:
        """One module, or a `Sequential` that shares a slice of them."""
        if isinstance(index, slice):
            return Sequential(*self.operations()[index])
        return self.operations()[index]
