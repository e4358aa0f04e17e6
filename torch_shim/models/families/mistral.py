"""Mistral: Llama without biases, and with one sliding window."""

from jax_te.nnx.models.config import LanguageModelConfig
from torch_shim.models.families.common import llama_like, windows
from torch_shim.models.families.common.family import Family
from torch_shim.models.families.common.settings import Fields, Json, Settings

DEFAULTS = llama_like.DEFAULTS | {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}


def read(given: Settings) -> Fields:
    """transformers takes a Mistral that has `layer_types` for a Ministral."""
    size = given.optional_integer("sliding_window")
    return {**llama_like.read(given), "sliding_window": windows.by_layer(given, size)}


def write(config: LanguageModelConfig) -> Json:
    return {**llama_like.write(config, DEFAULTS), "sliding_window": windows.size_of(config)}


FAMILY = Family(
    model_type="mistral",
    architecture="MistralForCausalLM",
    headless_architecture="MistralModel",
    defaults=DEFAULTS,
    read=read,
    write=write,
    places=llama_like.places,
)
