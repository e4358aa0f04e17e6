"""RoPE's settings in a config.json."""

import math

from jax_te.nnx.models.config import LanguageModelConfig
from jax_te.nnx.models.rope_scaling import RopeScaling, yarn_growth
from torch_shim.models.families.common import windows
from torch_shim.models.families.common.settings import Fields, Json, Settings

_LONGEST = "max_position_embeddings"
_ORIGINAL = "original_max_position_embeddings"
_SHARE = "partial_rotary_factor"
_COMMON_KEYS = ("rope_type", "type", "rope_theta", "factor", _SHARE, _ORIGINAL)
_KEYS_BY_TYPE = {
    "default": (),
    "linear": (),
    "llama3": ("low_freq_factor", "high_freq_factor"),
    "yarn": ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate", "finetuned"),
    "longrope": ("attention_factor", "short_factor", "long_factor"),
}


def read(given: Settings, *, may_be_partial: bool = False) -> Fields:
    return read_section(given, section_of(given), may_be_partial=may_be_partial)


def section_of(given: Settings) -> Settings:
    """transformers 5 keeps all in `rope_parameters`. Before, the base was at the top and the rest in `rope_scaling`."""
    return given.section("rope_scaling" if given.values.get("rope_scaling") else "rope_parameters")


def read_section(given: Settings, section: Settings, *, may_be_partial: bool) -> Fields:
    scaling = read_scaling(given, section)
    if not may_be_partial:
        refuse_partial(given, section)
    return {
        "rotary_base": (given | section).number("rope_theta"),
        "rotary_percent": (given | section).number(_SHARE, 1.0) or 1.0,
        "rope_scaling": scaling,
    }


def write(config: LanguageModelConfig) -> Json:
    """In the older spelling, which transformers 4 and 5 both read."""
    return {"rope_theta": float(config.rotary_base), "rope_scaling": write_scaling(config.rope_scaling)}


def read_by_type(given: Settings, full_base: float, sliding_base: float) -> Fields:
    """transformers 5 has a section for each type of layer. Before, `rope_scaling` was that of the full layers.

    The two bases serve where the sections have none.
    """
    by_type = given.section("rope_parameters")
    by_type.refuse_others((windows.FULL, windows.SLIDING))
    full = by_type.section(windows.FULL) | given.section("rope_scaling")
    sliding = by_type.section(windows.SLIDING)
    refuse_partial(given, full)
    refuse_partial(given, sliding)
    return {
        "rotary_base": full.number("rope_theta", full_base),
        "rope_scaling": read_scaling(given, full),
        "sliding_rotary_base": sliding.number("rope_theta", sliding_base),
        "sliding_rope_scaling": read_scaling(given, sliding),
    }


def refuse_partial(given: Settings, section: Settings) -> None:
    if (given | section).number(_SHARE, 1.0) not in (0, 1):
        raise (given | section).refusal(_SHARE, "In this family transformers turns every channel whatever this says.")


def type_key(section: Settings) -> str:
    return "rope_type" if "rope_type" in section else "type"


def read_scaling(given: Settings, section: Settings) -> RopeScaling | None:
    kind = section.text(type_key(section), "default")
    if kind not in _KEYS_BY_TYPE:
        raise section.refusal(type_key(section), f"It has {', '.join(_KEYS_BY_TYPE)}.")
    section.refuse_others((*_COMMON_KEYS, *_KEYS_BY_TYPE[kind]))
    if kind == "default":
        return None
    if kind == "linear":
        return RopeScaling(kind, section.number("factor"))
    original = given.optional_integer(_ORIGINAL) or section.optional_integer(_ORIGINAL) or given.integer(_LONGEST)
    if kind in ("yarn", "longrope"):
        factor = section.number("factor") if "factor" in section else given.integer(_LONGEST) / original
        return _yarn(section, factor, original) if kind == "yarn" else _longrope(section, factor, original)
    slow_turns = section.number("low_freq_factor")
    return RopeScaling(kind, section.number("factor"), original, slow_turns, section.number("high_freq_factor"))


def write_scaling(scaling: RopeScaling | None) -> Json | None:
    if scaling is None:
        return None
    assert scaling.fast_turns is not None
    section: Json = {"rope_type": scaling.kind, "factor": float(scaling.factor)}
    if scaling.kind == "llama3":
        section |= {"low_freq_factor": float(scaling.slow_turns), "high_freq_factor": float(scaling.fast_turns)}
    if scaling.kind == "yarn":
        section |= {"beta_slow": float(scaling.slow_turns), "beta_fast": float(scaling.fast_turns)}
    if scaling.kind == "longrope":
        section["short_factor"] = list(map(float, scaling.short_factors))
        section["long_factor"] = list(map(float, scaling.long_factors))
    if scaling.attention_factor is not None:
        section["attention_factor"] = float(scaling.attention_factor)
    if scaling.original_max_positions is not None:
        section[_ORIGINAL] = scaling.original_max_positions
    if not scaling.truncate:
        section["truncate"] = False
    return section


def yarn_shares(config: LanguageModelConfig, scaling: RopeScaling) -> tuple[float, float]:
    """DeepSeek's `mscale` and `mscale_all_dim`. The second's factor on all channels is part of the scores' scale."""
    growth = yarn_growth(scaling.factor)
    of_all = math.sqrt(abs(config.score_scale) * math.sqrt(config.head_size))
    return round((of_all * scaling.magnitude - 1) / growth, 12), round((of_all - 1) / growth, 12)


def _longrope(section: Settings, factor: float, original: int) -> RopeScaling:
    return RopeScaling(
        "longrope",
        factor,
        original,
        attention_factor=section.number("attention_factor") if "attention_factor" in section else None,
        short_factors=tuple(section.sequence("short_factor")),
        long_factors=tuple(section.sequence("long_factor")),
    )


def _yarn(section: Settings, factor: float, original: int) -> RopeScaling:
    magnitude = None
    above = section.number("mscale", 0.0)
    below = section.number("mscale_all_dim", 0.0)
    if "attention_factor" in section:
        magnitude = section.number("attention_factor")
    elif above and below:
        magnitude = (1 + above * yarn_growth(factor)) / (1 + below * yarn_growth(factor))
    return RopeScaling(
        "yarn",
        factor,
        original,
        slow_turns=section.number("beta_slow", 0.0) or 1.0,
        fast_turns=section.number("beta_fast", 0.0) or 32.0,
        attention_factor=magnitude,
        truncate=section.flag("truncate", True),
    )
