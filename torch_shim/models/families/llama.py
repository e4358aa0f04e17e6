"""Llama 1 to 3, and the many models that call themselves Llama, such as SmolLM2."""

from jax_te.nnx.models.config import LanguageModelConfig
from torch_shim.models.families.common import llama_like, windows
from torch_shim.models.families.common.family import Family
from torch_shim.models.families.common.settings import Fields, Json, Settings

DEFAULTS = llama_like.DEFAULTS | {"max_position_embeddings": 2048}


def read(given: Settings) -> Fields:
    windows.refuse(given)
    return {**llama_like.read(given), **llama_like.read_attention_bias(given), "mlp_bias": given.flag("mlp_bias")}


def write(config: LanguageModelConfig) -> Json:
    return {**llama_like.write(config, DEFAULTS), "attention_bias": config.qkv_bias, "mlp_bias": config.mlp_bias}


FAMILY = Family(
    model_type="llama",
    architecture="LlamaForCausalLM",
    headless_architecture="LlamaModel",
    defaults=DEFAULTS,
    read=read,
    write=write,
    places=llama_like.places,
    obstacles=llama_like.uneven_heads,
)
