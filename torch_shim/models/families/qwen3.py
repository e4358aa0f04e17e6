"""Qwen3: Qwen2 with norms on queries and keys, and with biases only if its settings ask for them."""

from jax_te.nnx.models.config import LanguageModelConfig
from torch_shim.models.families import qwen2
from torch_shim.models.families.common import llama_like
from torch_shim.models.families.common.family import Family
from torch_shim.models.families.common.settings import Fields, Json, Settings


def read(given: Settings) -> Fields:
    return {**qwen2.read(given), **llama_like.read_attention_bias(given), "qk_norm": True}


def write(config: LanguageModelConfig) -> Json:
    return {**qwen2.write(config), "attention_bias": config.qkv_bias}


FAMILY = Family(
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    headless_architecture="Qwen3Model",
    defaults=qwen2.DEFAULTS | {"head_dim": 128},
    read=read,
    write=write,
    places=llama_like.places,
)
