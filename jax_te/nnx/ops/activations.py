"""TE's activations. A gated one splits its last axis into halves `[a | b]` and returns `activation(a) * b`."""

from collections.abc import Mapping, Sequence

from jax_te.fuser.basic_operations import Deinterleave, ExactGelu, SiTUGate
from jax_te.kernels.steps import Activation, BoundStep, Step
from jax_te.nnx.arguments import check_choice, check_sizes
from jax_te.nnx.ops.operation import ParameterFree


class ActivationOperation(ParameterFree):
    _name: str
    glu_interleave_size: int | None = None

    def _step(self) -> Step:
        return Activation(self._name)

    def steps(self) -> Sequence[BoundStep]:
        if self.glu_interleave_size is None:
            return [BoundStep(self._step())]
        return [BoundStep(Deinterleave(self.glu_interleave_size)), BoundStep(self._step())]


class _Interleavable(ActivationOperation):
    def __init__(self, *, glu_interleave_size: int | None = None, **unsupported: object) -> None:
        super().__init__(**unsupported)
        if glu_interleave_size is not None:
            check_sizes(glu_interleave_size=glu_interleave_size)
        self.glu_interleave_size = glu_interleave_size


class GELU(ActivationOperation):
    """GELU in its tanh form.

    Args:
      **unsupported: As for `tenn.Linear`.

    Returns:
      The call returns an array like its input.

    Example:
      >>> import jax, jax.numpy as jnp
      >>> from jax_te.nnx import ops
      >>> print(jax.device_get(jax.jit(ops.GELU())(jnp.array([-1.0, 2.0]))).round(3))
      [-0.159  1.955]
    """

    _name = "gelu"


class QGELU(ActivationOperation):
    """Quick GELU: `x * sigmoid(1.702 x)`.

    Args:
      **unsupported: As for `tenn.Linear`.

    Returns:
      The call returns an array like its input.

    Example:
      >>> import jax, jax.numpy as jnp
      >>> from jax_te.nnx import ops
      >>> print(jax.device_get(jax.jit(ops.QGELU())(jnp.array([-1.0, 2.0]))).round(3))
      [-0.154  1.936]
    """

    _name = "qgelu"


class ReLU(ActivationOperation):
    """`max(x, 0)`.

    Args:
      **unsupported: As for `tenn.Linear`.

    Returns:
      The call returns an array like its input.

    Example:
      >>> import jax, jax.numpy as jnp
      >>> from jax_te.nnx import ops
      >>> print(jax.device_get(jax.jit(ops.ReLU())(jnp.array([-1.0, 2.0]))).round(3))
      [0. 2.]
    """

    _name = "relu"


class SReLU(ActivationOperation):
    """Squared ReLU: `max(x, 0) ** 2`.

    Args:
      **unsupported: As for `tenn.Linear`.

    Returns:
      The call returns an array like its input.

    Example:
      >>> import jax, jax.numpy as jnp
      >>> from jax_te.nnx import ops
      >>> print(jax.device_get(jax.jit(ops.SReLU())(jnp.array([-1.0, 2.0]))).round(3))
      [0. 4.]
    """

    _name = "srelu"


class SiLU(ActivationOperation):
    """`x * sigmoid(x)`.

    Args:
      **unsupported: As for `tenn.Linear`.

    Returns:
      The call returns an array like its input.

    Example:
      >>> import jax, jax.numpy as jnp
      >>> from jax_te.nnx import ops
      >>> print(jax.device_get(jax.jit(ops.SiLU())(jnp.array([-1.0, 2.0]))).round(3))
      [-0.269  1.762]
    """

    _name = "silu"


class GLU(ActivationOperation):
    """`sigmoid(a) * b`. PyTorch's own GLU gates with the second half instead.

    Args:
      **unsupported: As for `tenn.Linear`.

    Returns:
      The call takes `[a | b]`, two halves along the last axis, and returns an array as wide as one of them.

    Example:
      >>> import jax, jax.numpy as jnp
      >>> from jax_te.nnx import ops
      >>> print(jax.device_get(jax.jit(ops.GLU())(jnp.array([2.0, 3.0]))).round(3))
      [2.642]
    """

    _name = "glu"


class GEGLU(ActivationOperation):
    """`GELU(a) * b`.

    Args:
      **unsupported: As for `tenn.Linear`.

    Returns:
      The call takes `[a | b]`, two halves along the last axis, and returns an array as wide as one of them.

    Example:
      >>> import jax, jax.numpy as jnp
      >>> from jax_te.nnx import ops
      >>> print(jax.device_get(jax.jit(ops.GEGLU())(jnp.array([2.0, 3.0]))).round(3))
      [5.864]
    """

    _name = "geglu"


class QGEGLU(ActivationOperation):
    """`QGELU(a) * b`.

    Args:
      **unsupported: As for `tenn.Linear`.

    Returns:
      The call takes `[a | b]`, two halves along the last axis, and returns an array as wide as one of them.

    Example:
      >>> import jax, jax.numpy as jnp
      >>> from jax_te.nnx import ops
      >>> print(jax.device_get(jax.jit(ops.QGEGLU())(jnp.array([2.0, 3.0]))).round(3))
      [5.807]
    """

    _name = "qgeglu"


class ReGLU(ActivationOperation):
    """`ReLU(a) * b`.

    Args:
      **unsupported: As for `tenn.Linear`.

    Returns:
      The call takes `[a | b]`, two halves along the last axis, and returns an array as wide as one of them.

    Example:
      >>> import jax, jax.numpy as jnp
      >>> from jax_te.nnx import ops
      >>> print(jax.device_get(jax.jit(ops.ReGLU())(jnp.array([2.0, 3.0]))).round(3))
      [6.]
    """

    _name = "reglu"


class SReGLU(ActivationOperation):
    """`SReLU(a) * b`.

    Args:
      **unsupported: As for `tenn.Linear`.

    Returns:
      The call takes `[a | b]`, two halves along the last axis, and returns an array as wide as one of them.

    Example:
      >>> import jax, jax.numpy as jnp
      >>> from jax_te.nnx import ops
      >>> print(jax.device_get(jax.jit(ops.SReGLU())(jnp.array([2.0, 3.0]))).round(3))
      [12.]
    """

    _name = "sreglu"


class SwiGLU(_Interleavable):
    """`SiLU(a) * b`.

    Args:
      glu_interleave_size: If given, `a` and `b` alternate in blocks of this size, instead of being the halves.
      **unsupported: As for `tenn.Linear`.

    Returns:
      The call takes `[a | b]`, two halves along the last axis, and returns an array as wide as one of them.

    Example:
      >>> import jax, jax.numpy as jnp
      >>> from jax_te.nnx import ops
      >>> print(jax.device_get(jax.jit(ops.SwiGLU())(jnp.array([2.0, 3.0]))).round(3))
      [5.285]
    """

    _name = "swiglu"


class ClampedSwiGLU(_Interleavable):
    """`c * sigmoid(alpha * c) * (clip(b, -limit, limit) + glu_linear_offset)`, where `c = min(a, limit)`.

    Args:
      limit, alpha, glu_linear_offset: The constants of that formula.
      **options: As for `SwiGLU`.

    Returns:
      The call takes `[a | b]`, two halves along the last axis, and returns an array as wide as one of them.

    Example:
      >>> import jax, jax.numpy as jnp
      >>> from jax_te.nnx import ops
      >>> print(jax.device_get(jax.jit(ops.ClampedSwiGLU())(jnp.array([2.0, 3.0]))).round(3))
      [7.743]
    """

    _name = "clamped_swiglu"

    def __init__(
        self, *, limit: float = 7.0, alpha: float = 1.702, glu_linear_offset: float = 1.0, **options: int | None
    ) -> None:
        super().__init__(**options)
        self.limit = float(limit)
        self.alpha = float(alpha)
        self.glu_linear_offset = float(glu_linear_offset)

    def _step(self) -> Step:
        return Activation(self._name, self.limit, self.alpha, self.glu_linear_offset)


class SiTUGLU(_Interleavable):
    """`beta1 * tanh(a / beta1) * sigmoid(a) * beta2 * tanh(b / beta2)`.

    Args:
      beta1, beta2: The soft caps of `a` and `b`. Both must be positive.
      **options: As for `SwiGLU`.

    Returns:
      The call takes `[a | b]`, two halves along the last axis, and returns an array as wide as one of them.

    Example:
      >>> import jax, jax.numpy as jnp
      >>> from jax_te.nnx import ops
      >>> print(jax.device_get(jax.jit(ops.SiTUGLU())(jnp.array([2.0, 3.0]))).round(3))
      [4.861]
    """

    _name = "situglu"

    def __init__(self, *, beta1: float = 4.0, beta2: float = 25.0, **options: int | None) -> None:
        super().__init__(**options)
        if not (beta1 > 0 and beta2 > 0):
            raise ValueError(f"beta1 and beta2 must be positive; got {beta1!r} and {beta2!r}.")
        self.beta1 = float(beta1)
        self.beta2 = float(beta2)

    def _step(self) -> Step:
        return SiTUGate(self.beta1, self.beta2)


class _ExactGELU(ActivationOperation):
    """GELU by the error function. TE lacks it, and no kernel runs it."""

    _name = "exact_gelu"

    def _step(self) -> Step:
        return ExactGelu(gated=False)


class _ExactGEGLU(ActivationOperation):
    _name = "exact_geglu"

    def _step(self) -> Step:
        return ExactGelu(gated=True)


_PLAIN = (GELU, QGELU, ReLU, SReLU, SiLU, _ExactGELU)
_GATED = (GLU, GEGLU, QGEGLU, ReGLU, SReGLU, SwiGLU, ClampedSwiGLU, _ExactGEGLU)
_BY_NAME = {kind._name: kind for kind in (*_PLAIN, *_GATED)}


def make_activation(name: str, params: Mapping[str, float] | None) -> ActivationOperation:
    """The operation for a layer's `activation` and `activation_params`."""
    check_choice("activation", name, _BY_NAME)
    return _BY_NAME[name](**(params or {}))  # type: ignore[arg-type]


def input_width(activation: ActivationOperation, output_width: int) -> int:
    return 2 * output_width if isinstance(activation, _GATED) else output_width
