"""The table of kernels: for each, the implementations that some GPU has, and how a call chooses among them.

Every kernel also has a reference in plain JAX, which runs wherever no implementation can.
"""

import contextlib
import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import Generic, TypeVar

import jax

from jax_te.backend import devices
from jax_te.backend.labels import label
from jax_te.kernels import scale_levels
from jax_te.kernels.bf16 import limits as bf16_limits
from jax_te.kernels.blackwell import limits as blackwell_limits
from jax_te.kernels.hopper import limits as hopper_limits

Result = TypeVar("Result")
REFERENCE = "reference"


@dataclasses.dataclass(frozen=True)
class Implementation:
    """One way to run a kernel on a GPU.

    Attributes:
      name: What `implementation` calls it.
      gpus: The GPUs that run it, in words.
      capabilities: Their compute capabilities.
      function: Its path under `jax_te.kernels`. It is imported on first use, because Pallas is slow to load.
      limit: Takes the kernel's arguments, and says why the function does not cover them, or returns None.
      is_meant_for: Takes the same, and says whether the function is better than the reference. None means always.
      can_be_cut: Whether XLA can shard the function by itself.
    """

    name: str
    gpus: str
    capabilities: tuple[devices.Capability, ...]
    function: str
    limit: Callable[..., str | None]
    is_meant_for: Callable[..., bool] | None = None
    can_be_cut: bool = False

    def __call__(self, *operands: object, **options: object) -> object:
        module, _, name = self.function.rpartition(".")
        return getattr(importlib.import_module(f"jax_te.kernels.{module}"), name)(*operands, **options)


def _hopper(function: str, limit: Callable[..., str | None]) -> Implementation:
    return Implementation("hopper", "a Hopper GPU", (devices.HOPPER,), f"hopper.{function}", limit)


def _block_scaled(function: str) -> tuple[Implementation, Implementation]:
    """A product with scales along its contraction: on Blackwell's units for that, or else on BF16 units."""
    blackwell = Implementation(
        "blackwell",
        "a Blackwell GPU",
        devices.BLACKWELL,
        f"blackwell.{function}",
        blackwell_limits.matmul,
        scale_levels.needs_inner_scales,
    )
    bf16 = Implementation(
        "bf16",
        "a GPU with BF16 units",
        devices.WITH_BF16_UNITS,
        f"bf16.{function}",
        bf16_limits.matmul,
        scale_levels.needs_inner_scales,
        can_be_cut=True,
    )
    return blackwell, bf16


# The first implementation that can run is taken. A kernel's family is the first word of its name.
TABLE: dict[str, tuple[Implementation, ...]] = {
    "cast": (_hopper("cast.forward", hopper_limits.cast),),
    "cast_gradient": (_hopper("cast.backward", hopper_limits.cast_gradient),),
    "cast_widened": (_hopper("widened_cast.forward", hopper_limits.cast_widened),),
    "cast_widened_gradient": (_hopper("widened_cast.backward", hopper_limits.cast_widened_gradient),),
    "cast_packed": (_hopper("unpack.to_e4m3", hopper_limits.cast_packed),),
    "cast_transposed": (_hopper("transpose.transposed", hopper_limits.cast_transposed),),
    "cast_heads_gradient": (_hopper("heads.backward", hopper_limits.cast_heads_gradient),),
    "cast_low_rank": (_hopper("low_rank_cast.forward", hopper_limits.cast_low_rank),),
    "cast_low_rank_gradient": (_hopper("low_rank_cast.backward", hopper_limits.cast_low_rank_gradient),),
    "cast_groups": (_hopper("grouped_cast.quantize", hopper_limits.cast_groups),),
    "cast_expert_rows": (_hopper("grouped_cast.quantize", hopper_limits.cast_expert_rows),),
    "cast_expert_rows_gradient": (_hopper("grouped_cast.quantize_gradient", hopper_limits.cast_expert_rows_gradient),),
    "norm_gradient": (_hopper("norm.backward", hopper_limits.norm_gradient),),
    "matmul": (_hopper("matmul.matmul", hopper_limits.matmul), *_block_scaled("matmul.matmul")),
    "matmul_activation": (_hopper("matmul_activation.forward", hopper_limits.matmul_activation),),
    "matmul_activation_gradient": (_hopper("matmul_activation.backward", hopper_limits.matmul_activation_gradient),),
    "matmul_dropout": (_hopper("matmul.with_dropout", hopper_limits.matmul_dropout),),
    "matmul_heads": (_hopper("heads.forward", hopper_limits.matmul_heads),),
    "matmul_by_rows": (
        _hopper("grouped_matmul.by_rows", hopper_limits.matmul_by_rows),
        *_block_scaled("matmul.by_rows"),
    ),
    "matmul_by_groups": (
        _hopper("grouped_matmul.by_groups", hopper_limits.matmul_by_groups),
        *_block_scaled("matmul.by_groups"),
    ),
    "matmul_in_place": (_hopper("matmul_in_place.add_product", hopper_limits.matmul_in_place),),
    "matmul_low_rank": (_hopper("matmul.with_low_rank", hopper_limits.matmul_low_rank),),
    "matmul_few_rows": (_hopper("few_rows.product", hopper_limits.matmul_few_rows),),
    "softmax": (_hopper("softmax.logsumexp_and_label", hopper_limits.softmax),),
    "softmax_gradient": (_hopper("softmax_gradient.with_gradient", hopper_limits.softmax_gradient),),
    "attention": (_hopper("attention.forward", hopper_limits.nothing),),
    "attention_gradient": (_hopper("attention_gradient.backward", hopper_limits.nothing),),
    "attention_cached": (_hopper("cached_attention.attend", hopper_limits.attention_cached),),
}
# Attention's third way, cuDNN, takes other operands than the rest, so `attention/core.py` chooses it beforehand.
_OTHER_NAMES = {"attention": ("cudnn",)}


@dataclasses.dataclass(frozen=True)
class Kernel(Generic[Result]):
    """One row of the table, with its reference. Call it with arrays by position and static options by keyword.

    The reference of a kernel that `is_fusion` runs the parts one after another, each by its own kernel.
    """

    name: str
    reference: Callable[..., Result]
    is_fusion: bool = False

    def __call__(self, *operands: object, **options: object) -> Result:
        target = devices.target_of(operands)
        choice = self._choose(target, operands, options)
        if isinstance(choice, Implementation):
            run = devices.by_platform if choice.can_be_cut else devices.on_target
            return run(target, choice, self.reference, **options)(*operands)
        wanted = wanted_implementation(self.name, target)
        if wanted is not None and wanted != REFERENCE and not self.is_fusion:
            raise refusal(self.name, wanted, choice)
        with label(reason=choice):
            return self.reference(*operands, **options)

    def seeded(self, seed: jax.Array | None) -> "Kernel[Result]":
        """This cast, with a seed for its reference. Its implementations round to the nearest value, so take none."""
        if seed is None:
            return self
        return dataclasses.replace(self, reference=functools.partial(self.reference, seed=seed))

    def obstacle(self, *operands: object, **options: object) -> str | None:
        """Why a call would run the reference, or None if it would run an implementation."""
        choice = self._choose(devices.target_of(operands), operands, options)
        return choice if isinstance(choice, str) else None

    def _choose(
        self, target: devices.Target, operands: tuple[object, ...], options: dict[str, object]
    ) -> Implementation | str:
        """The implementation to run, or else the reason why there is none."""
        wanted = wanted_implementation(self.name, target)
        if wanted == REFERENCE:
            return "te.implementation asks for the reference"
        candidates = [each for each in TABLE[self.name] if wanted in (None, each.name)]
        if wanted is None:
            candidates = [
                each for each in candidates if not each.is_meant_for or each.is_meant_for(*operands, **options)
            ]
        if not candidates:
            return f"te.implementation asks for {wanted}"
        reason = f"not {candidates[-1].gpus}"  # the last candidate runs on the most GPUs
        for candidate in candidates:
            if target.compute_capability not in candidate.capabilities:
                continue
            is_uncut = target.is_left_to_xla and not candidate.can_be_cut
            limit = devices.LEFT_TO_XLA if is_uncut else candidate.limit(*operands, **options)
            if limit is None:
                return candidate
            reason = limit
        return reason


def has_implementation(kernel: str, target: devices.Target) -> bool:
    """Whether this kernel has an implementation that may run on the target, for some arguments."""
    wanted = wanted_implementation(kernel, target)
    here = [each for each in TABLE[kernel] if target.compute_capability in each.capabilities]
    return any(wanted in (None, each.name) and (each.can_be_cut or not target.is_left_to_xla) for each in here)


def wanted_implementation(kernel: str, target: devices.Target) -> str | None:
    """The name that `implementation` has set for this kernel's family, if any."""
    return dict(target.implementations).get(_family(kernel))


def refusal(kernel: str, wanted: str, reason: str) -> ValueError:
    return ValueError(
        f"The {wanted} implementation of {kernel} was asked for, but it cannot run here: {reason}. "
        "Leave it out of te.implementation, which then takes the best one that can."
    )


def _family(kernel: str) -> str:
    return kernel.partition("_")[0]


def implementation(name: str | None = None, /, **families: str) -> contextlib.AbstractContextManager[None]:
    """Choose how the kernels inside a `with` block run, to compare two implementations or to find a fault.

    By default each call takes the best implementation that its GPU and its shapes allow. One that you ask for and that
    cannot run raises an error. A backward pass keeps the choice of its forward pass.

    Args:
      name: For all kernels: "hopper", or "reference" for plain JAX, with cuBLASLt for products.
      **families: The same for one of "cast", "norm", "matmul", "softmax" and "attention". "matmul" also has
        "blackwell" and "bf16", and "attention" also has "cudnn".

    Returns:
      A context manager, which also works as a decorator.

    Example:
      >>> import jax.numpy as jnp, jax_te as te
      >>> state, x = te.ScalingState.create(te.Float8CurrentScaling()), jnp.ones((64, 64))
      >>> with te.implementation(matmul="reference"):
      ...     (product,) = te.explain(lambda x: te.einsum("bi,io->bo", x, x, state), x).products
      >>> product.reason
      'te.implementation asks for the reference'
    """
    known: dict[str, set[str]] = {}
    for kernel, implementations in TABLE.items():
        names = known.setdefault(_family(kernel), {REFERENCE, *_OTHER_NAMES.get(kernel, ())})
        names.update(each.name for each in implementations)
    wanted = families if name is None else dict.fromkeys(known, name) | families
    for family, chosen in wanted.items():
        if family not in known:
            raise TypeError(f"There is no family of kernels named {family!r}; choose from {', '.join(known)}.")
        if chosen not in known[family]:
            raise ValueError(f"{family} has no implementation {chosen!r}; choose from {sorted(known[family])}.")
    return devices.preferring(tuple(sorted(wanted.items())))
