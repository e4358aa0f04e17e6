"""Gemma 3's text model: Gemma 2 with norms on queries and keys, and mostly sliding layers, with a RoPE of their own."""

from jax_te.nnx.models.config import LanguageModelConfig
from torch_shim.models.families import gemma2
from torch_shim.models.families.common import llama_like, rope, windows
from torch_shim.models.families.common.family import Family
from torch_shim.models.families.common.settings import Fields, Json, Settings

DEFAULTS = gemma2.COMMON_DEFAULTS | {
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "sliding_window_pattern": 6,
}


def read(given: Settings) -> Fields:
    given.positive("sliding_window_pattern")
    return {
        **gemma2.read_common(given, period=given.integer("sliding_window_pattern")),
        **rope.read_by_type(given, given.number("rope_theta", 1e6), given.number("rope_local_base_freq", 1e4)),
        "qk_norm": True,
    }


def write(config: LanguageModelConfig) -> Json:
    return {**gemma2.write_common(config, DEFAULTS), **_write_ropes(config)}


def _write_ropes(config: LanguageModelConfig) -> Json:
    sliding = config.rope_for(window=1)
    settings = {**rope.write(config), "rope_local_base_freq": float(sliding.base)}
    if sliding.scaling is not None:  # only transformers 5 can say that
        full = {"rope_type": "default"}
        settings["rope_parameters"] = {windows.FULL: full, windows.SLIDING: rope.write_scaling(sliding.scaling)}
    return settings


FAMILY = Family(
    model_type="gemma3_text",
    architecture="Gemma3ForCausalLM",
    headless_architecture="Gemma3TextModel",
    defaults=DEFAULTS,
    honours=["final_logit_softcapping"],
    read=read,
    write=write,
    places=gemma2.places,
    obstacles=llama_like.uneven_heads,
)
