"""`explain`: what a compiled program really runs."""

import dataclasses
import math
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jax_te.backend import hlo
from jax_te.backend.labels import read_label, read_shape
from jax_te.conversion import calls
from jax_te.conversion.coverage import Coverage, WeightInfo, coverage_of

Labels = dict[str, str]  # what `read_label` finds in an instruction's name
_BLOCK_SCALED = "cuDNN block-scaled"
_FP8_BACKENDS = ("cuBLASLt", "Mosaic GPU", "Triton", "cuDNN", _BLOCK_SCALED)
_COLLECTIVES = ("all-gather", "reduce-scatter", "all-reduce", "all-to-all", "ragged-all-to-all", "collective-permute")


@dataclasses.dataclass(frozen=True)
class ProductInfo:
    """One matrix product in an `Explanation`.

    Attributes:
      role: "fprop", "dgrad" or "wgrad" in an FP8 layer, "attention", or "other".
      shape: `(M, N, K)`, after a batch size if there is one.
      operands: The types in which the compiled program multiplies.
      backend: What runs it. "emulation" takes FP8 values through a wider unit, that of `operands`.
      wants_fp8: Whether its recipe asked for FP8.
      reason: Why it is not on the tuned path, if it is not.
      count: How often it runs in one call. Each turn of a scan counts, and a loop of unknown length counts once.

    Example:
      >>> import jax.numpy as jnp, jax_te as te
      >>> (product,) = te.explain(jnp.matmul, jnp.ones((16, 64)), jnp.ones((64, 32))).products
      >>> product.role, product.shape, product.is_fp8
      ('other', (16, 32, 64), False)
    """

    role: str
    shape: tuple[int, ...]
    operands: tuple[str, ...]
    backend: str
    wants_fp8: bool
    reason: str = ""
    count: int = 1

    @property
    def is_fp8(self) -> bool:
        """Whether it runs on FP8 units, or on those for four bits."""
        return self.backend in _FP8_BACKENDS and all(dtype.startswith(("float8", "float4")) for dtype in self.operands)


@dataclasses.dataclass(frozen=True)
class KernelInfo:
    """One kind of pass around the products in an `Explanation`, such as quantization or attention.

    Attributes:
      name: What the pass does.
      backend: What runs it, such as "Mosaic GPU" or "XLA".
      reason: Why it took that back end.

    Example:
      >>> import jax.numpy as jnp, jax_te as te, jax_te.nnx as tenn
      >>> q = jnp.ones((4, 1, 2, 8))  # cuDNN takes no float32
      >>> (kernel,) = te.explain(tenn.DotProductAttention(2, 8), q, q, q).kernels
      >>> kernel.name, kernel.backend
      ('attention', 'math')
    """

    name: str
    backend: str
    reason: str = ""


@dataclasses.dataclass(frozen=True)
class CollectiveInfo:
    """One array that devices exchange, in an `Explanation`. XLA may send several in one operation.

    Attributes:
      kind: "all-gather", "reduce-scatter", "all-reduce", "all-to-all", "ragged-all-to-all" or "collective-permute".
      dtype, shape, bytes: Of the array on one device: after an all-gather, and before any of the others.
      count: How often it is exchanged in one call, each turn of a scan included.

    Example:
      >>> import jax, jax.numpy as jnp, jax_te as te
      >>> with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("data",))):
      ...     x = jax.device_put(jnp.ones((jax.device_count(), 4)), jax.P("data"))
      ...     found = te.explain(lambda x: x.sum(0), x).collectives
      >>> all((each.kind, each.bytes) == ("all-reduce", 16) for each in found)
      True
    """

    kind: str
    dtype: str
    shape: tuple[int, ...]
    bytes: int
    count: int = 1


@dataclasses.dataclass(frozen=True)
class Explanation:
    """What `explain` returns. Print it for a table.

    Attributes:
      products: A `ProductInfo` for each matrix product of the compiled program.
      kernels: A `KernelInfo` for each kind of pass around them.
      fp8_share: The share, from 0 to 1, of the operations of all weight products that have FP8 operands, real or
        emulated. Each turn of a scan counts. The weights are the arrays in the function's first argument.
      high_precision: A `WeightInfo` for each weight behind the rest, the largest share first.
      collectives: A `CollectiveInfo` for each array that devices exchange, the most bytes in all first.

    Example:
      >>> import jax.numpy as jnp, jax_te as te
      >>> explanation = te.explain(jnp.matmul, jnp.ones((16, 64)), jnp.ones((64, 32)))
      >>> print(str(explanation).splitlines()[0])
      0 of 1 products run on FP8 units
    """

    products: tuple[ProductInfo, ...]
    kernels: tuple[KernelInfo, ...]
    fp8_share: float = math.nan
    high_precision: tuple[WeightInfo, ...] = ()
    collectives: tuple[CollectiveInfo, ...] = ()

    def require_fp8(self) -> "Explanation":
        """Raise `RuntimeError` unless every product that should run on FP8 units does, and there is at least one."""
        wanted = [product for product in self.products if product.wants_fp8]
        if not wanted:
            raise RuntimeError(
                "No product of this program asks for FP8. Convert the model, check for an enclosing "
                f"autocast(enabled=False), and make sure that the function returns its results.\n{self}"
            )
        if missed := [product for product in wanted if not product.is_fp8]:
            raise RuntimeError(
                f"{_count(missed)} of {_count(wanted)} FP8 products do not run on FP8 units, which take a GPU of "
                f"compute capability 8.9 or later and a recipe that it supports:\n{_product_table(missed)}"
            )
        return self

    def __str__(self) -> str:
        native = [product for product in self.products if product.is_fp8]
        summary = f"{_count(native)} of {_count(self.products)} products run on FP8 units"
        if emulated := [product for product in self.products if product.backend == "emulation"]:
            summary += f"\n{_count(emulated)} emulate FP8 on wider units"
        parts = [summary, _product_table(self.products)]
        if self.kernels:
            parts.append(aligned(("pass", "back end", "why"), [dataclasses.astuple(kernel) for kernel in self.kernels]))
        if self.collectives:
            rows = [
                (str(c.count), c.kind, c.dtype, " x ".join(map(str, c.shape)), f"{c.bytes:,}") for c in self.collectives
            ]
            parts.append(aligned(("count", "collective", "type", "shape", "bytes"), rows))
        if not math.isnan(self.fp8_share):
            parts.append(str(Coverage(self.fp8_share, self.high_precision)))
        return "\n\n".join(parts)


def explain(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Compile `fn` for these arguments, without running it, and list its products, kernels and collectives.

    The current `autocast` scope applies.

    Args:
      fn: A function, which may be jitted or captured.
      *args, **kwargs: Its arguments. They may be NNX modules, and `jax.ShapeDtypeStruct`s may stand for arrays.

    Returns:
      An `Explanation`. Print it, or call `.require_fp8()` to raise if a product that should be FP8 is not.

    Example:
      >>> import jax.numpy as jnp, jax_te as te, jax_te.nnx as tenn
      >>> from flax import nnx
      >>> layer = tenn.Linear(64, 32, rngs=nnx.Rngs(0))
      >>> explanation = te.explain(lambda layer, x: layer(x), layer, jnp.ones((16, 64)))
      >>> [(product.role, product.shape, product.wants_fp8) for product in explanation.products]
      [('fprop', (16, 32, 64), True)]
    """
    explanation = explain_text(_compiled_text(fn, *args, **kwargs))
    with warnings.catch_warnings(action="ignore"):  # the first trace has given them
        coverage = coverage_of(calls.trace(fn, args, kwargs, for_coverage=True))
    return dataclasses.replace(explanation, fp8_share=coverage.fp8_share, high_precision=coverage.high_precision)


def _compiled_text(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    if hasattr(fn, "lower"):
        return fn.lower(*args, **kwargs).compile().as_text()
    leaves, structure = jax.tree.flatten((args, kwargs))
    traced = {index: leaf for index, leaf in enumerate(leaves) if hasattr(leaf, "shape") and hasattr(leaf, "dtype")}

    def call(traced: dict[int, Any]) -> Any:
        args, kwargs = jax.tree.unflatten(structure, [traced.get(index, leaf) for index, leaf in enumerate(leaves)])
        result = fn(*args, **kwargs)
        # The arguments count as results: a step may do no more than update its model in place.
        return [leaf for leaf in jax.tree.leaves((result, args, kwargs)) if isinstance(leaf, jax.Array)]

    return _compiled_text(jax.jit(call), traced)


def explain_text(text: str) -> Explanation:
    """The explanation of a compiled program's text."""
    instructions = list(hlo.instructions(text))
    labelled = [(each, read_label(each.scopes)) for each in instructions if _collective_kind(each) is None]
    return Explanation(_products(labelled), _kernels(labelled), collectives=_collectives(instructions))


def _identity(labels: Labels) -> tuple[str, ...]:
    """Equal for the instructions of one product or pass, and for those of its like in other layers."""
    return tuple(labels.get(key, "") for key in ("kind", "role", "shape", "steps", "path"))


def _is_mosaic(instruction: hlo.Instruction) -> bool:
    return instruction.target.startswith("mosaic_gpu")


def _products(labelled: Sequence[tuple[hlo.Instruction, Labels]]) -> tuple[ProductInfo, ...]:
    products = []
    ours: dict[tuple[str, ...], Labels] = {}
    repeats: dict[tuple[str, ...], int] = {}
    on_a_matrix_unit = set()
    for instruction, labels in labelled:
        is_ours = labels.get("kind") == "product"
        if is_ours:
            ours.setdefault(_identity(labels), {}).update(labels)
            repeats[_identity(labels)] = max(repeats.get(_identity(labels), 1), instruction.repeats)
        if backend := _product_backend(instruction, is_ours and _is_mosaic(instruction)):
            on_a_matrix_unit.add(_identity(labels))
            products.append(_describe(instruction, backend, labels))
    for identity, labels in ours.items():  # XLA turns some small products into a multiplication and a sum
        if identity not in on_a_matrix_unit and "operands" in labels:
            reason = labels.get("reason", "too small for a matrix unit")
            shape, count = read_shape(labels), repeats[identity]
            products.append(ProductInfo(labels["role"], shape, ("float32",) * 2, "emulation", True, reason, count))
    return tuple(products)


def _kernels(labelled: Sequence[tuple[hlo.Instruction, Labels]]) -> tuple[KernelInfo, ...]:
    kernels: dict[tuple[str, ...], KernelInfo] = {}
    for instruction, labels in labelled:
        kind = labels.get("kind")
        reason = labels.get("reason", "")
        if kind == "attention":
            kernels[*_identity(labels), reason] = KernelInfo("attention", labels["path"], reason)
        elif kind not in (None, "product") and (_is_mosaic(instruction) or "reason" in labels):
            steps = f"({labels['steps']})" if "steps" in labels else None
            name = " ".join(filter(None, (kind, labels.get("role"), steps)))
            backend = "Mosaic GPU" if _is_mosaic(instruction) else "XLA"
            kernels[name, backend, reason] = KernelInfo(name, backend, reason)
    return tuple(kernels.values())


def _collective_kind(instruction: hlo.Instruction) -> str | None:
    kind = instruction.opcode.removesuffix("-start")
    return kind if kind in _COLLECTIVES else None


def _collectives(instructions: Sequence[hlo.Instruction]) -> tuple[CollectiveInfo, ...]:
    counts: Counter[tuple[str, str, tuple[int, ...]]] = Counter()
    for instruction in instructions:
        if kind := _collective_kind(instruction):
            for dtype, shape in instruction.exchanged():
                counts[kind, dtype, shape] += instruction.repeats
    collectives = [
        CollectiveInfo(kind, dtype, shape, math.prod(shape) * np.dtype(dtype).itemsize, count)
        for (kind, dtype, shape), count in counts.items()
    ]
    return tuple(sorted(collectives, key=lambda each: -each.bytes * each.count))


def _product_backend(instruction: hlo.Instruction, is_our_kernel: bool) -> str | None:
    if is_our_kernel:
        return "Mosaic GPU"
    if instruction.target == hlo.BLOCK_SCALED_DOT:
        return _BLOCK_SCALED
    if instruction.target.startswith(("__cublas$gemm", "__cublas$lt")):
        return "cuBLASLt" if "$lt" in instruction.target else "cuBLAS"
    if instruction.opcode not in ("dot", "ragged-dot"):
        return None
    fusion = instruction.fusion.attributes if instruction.fusion else ""
    return "Triton" if "__triton" in fusion else "cuDNN" if "__cudnn" in fusion else "XLA"


def _describe(instruction: hlo.Instruction, backend: str, labels: Labels) -> ProductInfo:
    role = {"product": labels.get("role"), "attention": "attention"}.get(labels.get("kind", "")) or "other"
    if backend == "Mosaic GPU":
        shape = read_shape(labels)
        types = [operand.dtype for operand in instruction.operands]
        narrowest = min(np.dtype(dtype).itemsize for dtype in types)  # the rest are scales, addends and the like
        operands = tuple(dtype for dtype in types if np.dtype(dtype).itemsize == narrowest)[:2]
    else:
        shape, operands = instruction.product_shape(), tuple(operand.dtype for operand in instruction.operands[:2])
    reason = labels.get("reason", "")
    product = ProductInfo(role, shape, operands, backend, "operands" in labels, reason, instruction.repeats)
    return dataclasses.replace(product, backend="emulation") if product.wants_fp8 and not product.is_fp8 else product


def _count(products: Sequence[ProductInfo]) -> int:
    return sum(product.count for product in products)


def _product_table(products: Sequence[ProductInfo]) -> str:
    counts: Counter[tuple[str, ...]] = Counter()
    for p in products:
        counts[p.role, " x ".join(map(str, p.shape)), ", ".join(p.operands), p.backend, p.reason] += p.count
    rows = [(str(count), *columns) for columns, count in counts.items()]
    return aligned(("count", "product", "M x N x K", "operands", "back end", "why"), rows)


def aligned(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows))
