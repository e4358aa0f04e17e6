"""The static settings of the attention kernels. `attention.py` describes their operands."""

import dataclasses

import jax

from jax_te.backend import cudnn

Arrays = dict[str, jax.Array]
WIDEST_HEAD = 256


@dataclasses.dataclass(frozen=True)
class AttentionSettings(cudnn.Settings):
    """cuDNN's settings, and those that only our kernel has.

    A weight of zero does not hide a NaN or an infinity. With `isolates`, one reaches only the pairs that it is part of.
    """

    softcap: float = 0.0
    dropout_rate: float = 0.0
    isolates: bool = False

    def gradient_names(self, operands: Arrays) -> tuple[str, ...]:
        """The operands that `backward` gives gradients for, in its order."""
        scoring = ["bias"] if self.bias_gradient else []
        return "q", "k", "v", *scoring, *(name for name in ("slopes", "sinks") if name in operands)
