"""Granite: Llama with factors on the embedding, on attention's scores, on each residual branch and on the logits."""

from jax_te.nnx.models.config import LanguageModelConfig
from torch_shim.models.families import llama
from torch_shim.models.families.common import llama_like
from torch_shim.models.families.common.family import Family
from torch_shim.models.families.common.settings import Fields, Json, Settings

FACTORS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")


def read(given: Settings) -> Fields:
    return {
        **llama.read(given),
        "embedding_scale": given.number("embedding_multiplier"),
        "softmax_scale": given.number("attention_multiplier"),
        "residual_scale": given.number("residual_multiplier"),
        "logit_scale": 1 / given.positive("logits_scaling"),
    }


def write(config: LanguageModelConfig) -> Json:
    return {
        **llama.write(config),
        "embedding_multiplier": float(config.embedding_scale),
        "attention_multiplier": config.score_scale,
        "residual_multiplier": float(config.residual_scale),
        "logits_scaling": 1 / (config.logit_scale or 1),
    }


FAMILY = Family(
    model_type="granite",
    architecture="GraniteForCausalLM",
    headless_architecture="GraniteModel",
    defaults=llama.DEFAULTS | dict.fromkeys(FACTORS, 1.0),
    honours=FACTORS,
    read=read,
    write=write,
    places=llama_like.places,
    is_last_resort=True,  # more programs read Llama
)
