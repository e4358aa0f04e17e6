"""FP8 for Flax NNX."""

from jax_te.nnx import ops
from jax_te.nnx.checkpoints import latest_step, restore, save
from jax_te.nnx.convert import convert
from jax_te.nnx.decay import decay_mask
from jax_te.nnx.grad import calibrate, value_and_grad
from jax_te.nnx.layers.batch_norm import GroupBatchNorm
from jax_te.nnx.layers.cache import KeyValueCache
from jax_te.nnx.layers.dot_product_attention import DotProductAttention
from jax_te.nnx.layers.experts import MixtureOfExperts
from jax_te.nnx.layers.grouped_linear import GroupedLinear
from jax_te.nnx.layers.latent_attention import Latents
from jax_te.nnx.layers.layernorm_linear import LayerNormLinear, LayerNormMLP
from jax_te.nnx.layers.linear import Linear
from jax_te.nnx.layers.multihead_attention import MultiheadAttention
from jax_te.nnx.layers.rope import RotaryPositionEmbedding
from jax_te.nnx.layers.transformer import TransformerLayer
from jax_te.nnx.lora import add_lora, disable_lora, merge_lora
from jax_te.nnx.microbatches import microbatch_value_and_grad
from jax_te.nnx.models.config import LanguageModelConfig
from jax_te.nnx.models.language_model import LanguageModel
from jax_te.nnx.models.rope_scaling import RopeScaling
from jax_te.nnx.muon import muon
from jax_te.nnx.ops.norms import LayerNorm, RMSNorm
from jax_te.nnx.scaling import Fp8State, set_recipe
from jax_te.nnx.weights import FrozenWeight, freeze_weights

__all__ = [
    "DotProductAttention",
    "Fp8State",
    "FrozenWeight",
    "GroupBatchNorm",
    "GroupedLinear",
    "KeyValueCache",
    "LanguageModel",
    "LanguageModelConfig",
    "Latents",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "MixtureOfExperts",
    "MultiheadAttention",
    "RMSNorm",
    "RopeScaling",
    "RotaryPositionEmbedding",
    "TransformerLayer",
    "add_lora",
    "calibrate",
    "convert",
    "decay_mask",
    "disable_lora",
    "freeze_weights",
    "latest_step",
    "merge_lora",
    "microbatch_value_and_grad",
    "muon",
    "ops",
    "restore",
    "save",
    "set_recipe",
    "value_and_grad",
]
