"""OLMo 3: OLMo 2 with a window in three layers of four, and with RoPE scaled only in the others."""

from jax_te.nnx.models.config import LanguageModelConfig
from torch_shim.models.families import olmo2
from torch_shim.models.families.common import llama_like, rope, windows
from torch_shim.models.families.common.family import Family
from torch_shim.models.families.common.settings import Fields, Json, Settings

BASE = 5e5
DEFAULTS = olmo2.DEFAULTS | {"rope_theta": BASE, "sliding_window": 4096}


def read(given: Settings) -> Fields:
    size = given.optional_integer("sliding_window")
    return {
        **llama_like.read_without_rope(given),
        **llama_like.read_attention_bias(given),
        **_read_ropes(given),
        **olmo2.NORMS,
        "sliding_window": windows.by_layer(given, size, lambda layer: (layer + 1) % 4 != 0),
    }


def write(config: LanguageModelConfig) -> Json:
    return {
        **olmo2.write(config),
        "rope_parameters": {windows.FULL: _section(config, None), windows.SLIDING: _section(config, 1)},
        "sliding_window": windows.size_of(config) or DEFAULTS["sliding_window"],
        "layer_types": windows.layer_types(config),
    }


def _read_ropes(given: Settings) -> Fields:
    base = given.number("rope_theta", BASE)
    if base != BASE and "rope_theta" not in given.section("rope_parameters").section(windows.SLIDING):
        hint = (
            f"Releases of transformers differ in whether the sliding layers take it or {BASE:.0f}. State their base as "
            f"rope_parameters.{windows.SLIDING}.rope_theta."
        )
        raise given.refusal("rope_theta", hint, dispensable=False)
    return rope.read_by_type(given, base, base)


def _section(config: LanguageModelConfig, window: int | None) -> Json:
    base, scaling = config.rope_for(window)
    return {"rope_type": "default", "rope_theta": float(base), **(rope.write_scaling(scaling) or {})}


FAMILY = Family(
    model_type="olmo3",
    architecture="Olmo3ForCausalLM",
    headless_architecture="Olmo3Model",
    defaults=DEFAULTS,
    read=read,
    write=write,
    places=olmo2.places,
)
