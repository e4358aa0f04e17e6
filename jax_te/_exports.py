"""The package's names that need JAX. They are imported together, when one of them is first used."""

import jax_te.diagnostics as diagnostics
from jax_te.attention.function import dot_product_attention
from jax_te.attention.precision import attention_precision
from jax_te.capture.callables import make_graphed_callables
from jax_te.capture.programs import RecompilationError
from jax_te.conversion.function import convert
from jax_te.diagnostics.explanation import explain
from jax_te.kernels.table import implementation
from jax_te.products.dot import dot_general, einsum
from jax_te.products.grouped import ragged_dot
from jax_te.scaling.grad import calibrate, value_and_grad
from jax_te.scaling.scope import autocast, keep_casts
from jax_te.scaling.state import ScalingState, StaleScalesWarning
from jax_te.training.adamw import adamw, convert_adamw_state
from jax_te.training.loss import linear_cross_entropy
