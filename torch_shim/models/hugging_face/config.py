"""From a `LanguageModelConfig` to a config.json. One is right if reading it gives the same computation."""

from collections.abc import Sequence

from jax_te.nnx.models.config import LanguageModelConfig, computation
from torch_shim.errors import CheckpointError, abridged
from torch_shim.models.families import all_families, family_of
from torch_shim.models.families.common.family import Family
from torch_shim.models.families.common.multimodal import Multimodal
from torch_shim.models.families.common.settings import Json
from torch_shim.models.hugging_face.tokenizer_files import TOKEN_SETTINGS

_CARRIED = (*TOKEN_SETTINGS, "dtype", "torch_dtype", "quantization_config")


def settings_for(config: LanguageModelConfig, earlier: Json) -> Json:
    """The config.json of this model. `earlier` is the one that it was loaded with, if any, and changes least."""
    families = [family for family in all_families().values() if not isinstance(family, Multimodal)]
    no_tokens = dict.fromkeys(TOKEN_SETTINGS)  # or transformers would assume those of the family's first model
    if not earlier:
        return _first_fitting(config, families) | no_tokens
    family = family_of(earlier)
    edited = _edited(earlier, family, config)
    if edited is not None:
        return edited
    settings = _first_fitting(config, [family, *families])
    if settings["model_type"] != family.model_type:
        settings |= no_tokens
    return settings | {name: earlier[name] for name in _CARRIED if name in earlier}


def _edited(earlier: Json, family: Family, config: LanguageModelConfig) -> Json | None:
    """`earlier` with the settings in which the model has changed, or None if that does not describe the model."""
    old = family.settings_of(family.config_of(earlier))
    new = family.settings_of(config)
    edited = family.with_changes(earlier, {name: value for name, value in new.items() if value != old.get(name)})
    reached = _read_back(family, edited)
    if reached and computation(reached) == computation(config) and family.settings_of(reached) == new:
        return edited
    return None


def _first_fitting(config: LanguageModelConfig, families: Sequence[Family]) -> Json:
    """The config.json of the first of these families that can be this model."""
    wanted = computation(config)
    misses: dict[str, list[str]] = {}
    for family in families:
        settings = family.settings_of(config)
        reached = _read_back(family, settings)
        if reached is None:
            continue
        computed = computation(reached)
        differences = [f"{name}={value!r}" for name, value in wanted.items() if computed.get(name) != value]
        misses[family.model_type] = differences + family.obstacles(config)
        if not misses[family.model_type]:
            return {"architectures": [family.architecture], "model_type": family.model_type, **settings}
    nearest = min(misses, key=lambda model_type: len(misses[model_type]))
    raise CheckpointError(
        f"No family that jax-te knows in transformers can be this model. The nearest, {nearest}, cannot have "
        f'{abridged(misses[nearest], 10)}. Save it with tenn.save, or with format="megatron".'
    )


def _read_back(family: Family, settings: Json) -> LanguageModelConfig | None:
    """None if the settings are no valid model of this family."""
    try:
        return family.config_of(settings)
    except (ValueError, NotImplementedError):
        return None
