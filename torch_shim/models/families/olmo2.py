"""OLMo 2: norms after attention and the MLP and none before them, and norms across all heads of queries and keys."""

from jax_te.nnx.models.config import LanguageModelConfig
from torch_shim.models.families.common import keys, llama_like, windows
from torch_shim.models.families.common.family import Family
from torch_shim.models.families.common.keys import Places
from torch_shim.models.families.common.settings import Fields, Json, Settings

DEFAULTS = llama_like.DEFAULTS | {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}
NORMS: Fields = {"pre_norms": False, "post_norms": True, "qk_norm": True, "qk_norm_across_heads": True}


def read(given: Settings) -> Fields:
    windows.refuse(given)
    return {**llama_like.read(given), **llama_like.read_attention_bias(given), **NORMS}


def write(config: LanguageModelConfig) -> Json:
    return {**llama_like.write(config, DEFAULTS), "attention_bias": config.qkv_bias}


def places(config: LanguageModelConfig) -> Places:
    return llama_like.decoder(config, lambda index: _layer(config))


def _layer(config: LanguageModelConfig) -> Places:
    yield from llama_like.attention(config)
    yield from llama_like.mlp(config)
    yield from keys.norm(config, "post_attention_layernorm", "post_attention_norm")
    yield from keys.norm(config, "post_feedforward_layernorm", "post_mlp_norm")


FAMILY = Family(
    model_type="olmo2",
    architecture="Olmo2ForCausalLM",
    headless_architecture="Olmo2Model",
    defaults=DEFAULTS,
    read=read,
    write=write,
    places=places,
)
