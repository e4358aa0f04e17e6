"""Mixtral: Mistral with experts in every layer."""

import itertools

from jax_te.nnx.models.config import LanguageModelConfig, expert_width
from torch_shim.models.families import mistral
from torch_shim.models.families.common import experts, keys, llama_like, windows
from torch_shim.models.families.common.family import Family
from torch_shim.models.families.common.keys import Places
from torch_shim.models.families.common.settings import Fields, Json, Settings

DEFAULTS = mistral.DEFAULTS | {
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "sliding_window": None,
    "num_experts": 8,
    "num_experts_per_tok": 2,
}


def read(given: Settings) -> Fields:
    window = windows.in_all_layers(given, given.optional_integer("sliding_window"))
    return {**llama_like.read(given), **experts.read(given), "sliding_window": window}


def write(config: LanguageModelConfig) -> Json:
    return {
        **mistral.write(config),
        **experts.write(config),
        "num_local_experts": config.num_experts or 1,
        "intermediate_size": expert_width(config),
    }


def places(config: LanguageModelConfig) -> Places:
    return llama_like.decoder(config, lambda index: llama_like.layer(config, _experts(config)))


def fused_places(config: LanguageModelConfig) -> Places:
    def layer(index: int) -> Places:
        return llama_like.layer(config, itertools.chain(experts.router(config), experts.fused(config)))

    return llama_like.decoder(config, layer)


def _experts(config: LanguageModelConfig) -> Places:
    """An expert's `w1` is its gate, `w3` its linear units, and `w2` its second product."""
    yield from experts.router(config, "block_sparse_moe")
    width = expert_width(config)
    for expert in range(config.num_experts):
        key = f"block_sparse_moe.experts.{expert}"
        gate, up = keys.linears({f"{key}.w1": width, f"{key}.w3": width}, keys.FC1, config.hidden_size, False, expert)
        (down,) = keys.linears({f"{key}.w2": config.hidden_size}, keys.FC2, width, False, expert)
        yield from (gate, down, up)


FAMILY = Family(
    model_type="mixtral",
    architecture="MixtralForCausalLM",
    headless_architecture="MixtralModel",
    defaults=DEFAULTS,
    synonyms=experts.SYNONYMS,
    read=read,
    write=write,
    places=places,
    fused_places=fused_places,
    renamed_modules={".block_sparse_moe.": ".mlp."},
)
