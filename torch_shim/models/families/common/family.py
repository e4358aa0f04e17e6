"""What a family says about itself."""

import dataclasses
from collections.abc import Callable, Collection, Mapping

from jax_te.nnx.models.config import LanguageModelConfig
from torch_shim.formats.files import Saved
from torch_shim.models.families.common.keys import HEAD, Places
from torch_shim.models.families.common.settings import Fields, Json, Settings, refuse_unhonoured


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Family:
    """One `model_type` of transformers.

    `write` need not ask whether the family can be a model. A save reads the result back, and compares the two configs.

    Attributes:
      other_model_types: Those of models that are this one under another name, which transformers does not know.
      architecture, headless_architecture: Its classes in transformers, with a language model's head and without.
      defaults: What transformers assumes for each setting that a config.json leaves out.
      read: From the settings to the fields of a `LanguageModelConfig`.
      write: From a config to the settings. Both leave out the vocabulary's size, tying and the initializer's range.
      places: The key and the place of each tensor but the head's, in the order of the torch module's parameters.
      fused_places: The same where one tensor holds all experts, for a family that has experts.
      prefix: What comes before those keys.
      head: The key of the head's weight.
      other_parts: The starts of the keys of what a `LanguageModel` does not run, such as a vision tower. A save
        writes those weights back as they were.
      synonyms: Other names of settings, each with the name that `read` uses.
      honours: The settings that `read` handles, among those that other families refuse.
      obstacles: The fields of a config that transformers would refuse, though the settings can express them.
      is_last_resort: A save prefers any other family that computes the same.
      has_fp8_form: Whether transformers can run its layers from FP8 weights.
      renamed_modules: Parts of keys that transformers' modules spell differently from its files.
    """

    model_type: str
    other_model_types: Collection[str] = ()
    architecture: str
    headless_architecture: str
    defaults: Mapping[str, Saved]
    read: Callable[[Settings], Fields]
    write: Callable[[LanguageModelConfig], Json]
    places: Callable[[LanguageModelConfig], Places]
    fused_places: Callable[[LanguageModelConfig], Places] | None = None
    prefix: str = "model."
    head: str = HEAD
    other_parts: Callable[[Settings], tuple[str, ...]] = lambda given: ()
    synonyms: Mapping[str, str] = dataclasses.field(default_factory=dict)
    honours: Collection[str] = ()
    obstacles: Callable[[LanguageModelConfig], list[str]] = lambda config: []
    is_last_resort: bool = False
    has_fp8_form: bool = True
    renamed_modules: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def given(self, stated: Mapping[str, Saved]) -> Settings:
        """The settings that `read` takes, from the contents of a config.json."""
        return Settings({**self.defaults, **{self.synonyms.get(name, name): stated[name] for name in stated}})

    def in_modules(self, key: str) -> str:
        """A key of transformers' files, as its modules spell it."""
        for in_files, in_modules in self.renamed_modules.items():
            key = key.replace(in_files, in_modules)
        return key

    def config_of(self, stated: Mapping[str, Saved]) -> LanguageModelConfig:
        given = self.given(stated)
        refuse_unhonoured(given, self.honours)
        return LanguageModelConfig(
            vocab_size=given.integer("vocab_size"),
            tie_embeddings=given.flag("tie_word_embeddings"),
            init_std=given.number("initializer_range", 0.02),
            **self.read(given),  # type: ignore[arg-type]
        )

    def settings_of(self, config: LanguageModelConfig) -> Json:
        return {
            "vocab_size": config.vocab_size,
            "tie_word_embeddings": config.tie_embeddings,
            "initializer_range": float(config.init_std),
            **self.write(config),
        }

    def with_changes(self, stated: Json, changes: Json) -> Json:
        """A config.json, with some of the settings that `settings_of` gives."""
        return stated | changes
