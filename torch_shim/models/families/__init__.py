"""The families of transformers that a `LanguageModel` can be.

Each module in this folder is one family, and defines it as `FAMILY`. Nothing else lists them, so a new family is a
new file. `common/` has the parts that families share.
"""

import functools
import importlib
import pkgutil
from collections.abc import Collection, Mapping
from typing import NamedTuple

from jax_te.nnx.models.config import LanguageModelConfig
from torch_shim.formats.files import Saved
from torch_shim.models.families.common.family import Family
from torch_shim.models.families.common.keys import Layout, Place
from torch_shim.models.families.common.settings import refusal


@functools.cache
def all_families() -> dict[str, Family]:
    """By `model_type`, in the order in which a save tries them."""
    names = [module.name for module in pkgutil.iter_modules(__path__) if not module.ispkg]
    found: list[Family] = [importlib.import_module(f"{__name__}.{name}").FAMILY for name in names]
    found.sort(key=lambda family: (family.is_last_resort, family.model_type))
    return {family.model_type: family for family in found}


def family_of(settings: Mapping[str, Saved]) -> Family:
    """The family that the contents of a config.json name, by their `model_type` or else by their architecture."""
    families = all_families()
    families = families | {name: family for family in families.values() for name in family.other_model_types}
    architectures = settings.get("architectures") or []
    named = [name for name, family in families.items() if family.architecture in architectures]
    model_type = settings.get("model_type") or next(iter(named), None)
    if not isinstance(model_type, str) or model_type not in families:
        raise ValueError(
            f"LanguageModel does not know the architecture with model_type={model_type!r} and "
            f"architectures={architectures}. It knows {', '.join(families)}. For another, write the model in Flax and "
            "use torch_shim.load_checkpoint."
        )
    family = families[model_type]
    own = {family.architecture.lower(), family.headless_architecture.lower()}  # the first Llamas were spelt LLaMA
    if architectures and not own & {name.lower() for name in architectures}:
        raise refusal("architectures", architectures, f"Of this family it is {family.architecture}.")
    return family


def config_of(settings: Mapping[str, Saved]) -> LanguageModelConfig:
    """The config that the contents of a config.json describe."""
    if not isinstance(settings, Mapping):
        raise TypeError(
            f"Pass the contents of a config.json, or a config's to_dict(); got a {type(settings).__name__}."
        )
    return family_of(settings).config_of(settings)


class Spelling(NamedTuple):
    """How a folder names its tensors.

    Attributes:
      family: Its `model_type`.
      is_bare: The keys lack the family's prefix, as those of a model without a head do.
      fused_experts: One tensor holds all experts, as in the modules of transformers 5. Files mostly have one for each.
      is_renamed: The keys start as those of transformers' modules do, where its files start otherwise.
    """

    family: str
    is_bare: bool = False
    fused_experts: bool = False
    is_renamed: bool = False

    @classmethod
    def of(cls, family: Family, keys: Collection[str]) -> "Spelling":
        is_usual = any(key.startswith(family.prefix) for key in keys)
        is_renamed = not is_usual and any(key.startswith(family.in_modules(family.prefix)) for key in keys)
        fused_experts = any(key.endswith(".experts.down_proj") for key in keys)
        return cls(family.model_type, not is_usual and not is_renamed, fused_experts, is_renamed)

    @property
    def head(self) -> str:
        """The key of the head's weight."""
        return self.spelt(all_families()[self.family].head)

    def spelt(self, key: str) -> str:
        """One of the family's usual keys, or the start of one, as this folder has it."""
        return all_families()[self.family].in_modules(key) if self.is_renamed else key

    def layout(self, config: LanguageModelConfig) -> Layout:
        """The place of each of this model's tensors, in the order of the torch module's parameters."""
        family = all_families()[self.family]
        places = family.fused_places if self.fused_experts and family.fused_places else family.places
        prefix = "" if self.is_bare else self.spelt(family.prefix)
        layout = {prefix + key: place for key, place in places(config)}
        if not config.tie_embeddings:
            layout[self.head] = Place("head.embedding", (config.vocab_size, config.hidden_size))
        return layout
