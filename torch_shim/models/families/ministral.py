"""Ministral: Mistral, with the window in some layers only."""

from jax_te.nnx.models.config import LanguageModelConfig
from torch_shim.models.families import mistral
from torch_shim.models.families.common import llama_like, windows
from torch_shim.models.families.common.family import Family
from torch_shim.models.families.common.settings import Json


def write(config: LanguageModelConfig) -> Json:
    return {**mistral.write(config), "layer_types": windows.layer_types(config)}


FAMILY = Family(
    model_type="ministral",
    architecture="MinistralForCausalLM",
    headless_architecture="MinistralModel",
    defaults=mistral.DEFAULTS,
    read=mistral.read,
    write=write,
    places=llama_like.places,
    is_last_resort=True,  # more programs read Mistral
)
