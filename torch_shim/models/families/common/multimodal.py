"""A family whose folders hold a text model beside other parts, with its settings in a section of their own."""

from collections.abc import Mapping

from jax_te.nnx.models.config import LanguageModelConfig
from torch_shim.formats.files import Saved
from torch_shim.models.families.common.family import Family
from torch_shim.models.families.common.settings import Json, Settings, refuse_unhonoured

_TEXT = "text_config"
_TIED = "tie_word_embeddings"  # the head belongs to the whole model, so the outer setting has the last word


class Multimodal(Family):
    """`defaults`, `read` and `write` are those of the text model. Only a model from such a folder is saved as one."""

    def given(self, stated: Mapping[str, Saved]) -> Settings:
        outer = Settings(stated)
        refuse_unhonoured(outer, ())
        paths = outer.section(_TEXT).paths
        text = Settings(super().given(stated.get(_TEXT) or {}).values, paths)
        if text.text("model_type") != self.defaults["model_type"]:
            raise text.refusal("model_type", f"Of this family it is {self.defaults['model_type']}.", dispensable=False)
        return text | Settings({_TIED: stated.get(_TIED)})

    def settings_of(self, config: LanguageModelConfig) -> Json:
        text = {"model_type": self.defaults["model_type"], **super().settings_of(config)}
        return {_TEXT: text, _TIED: config.tie_embeddings}

    def with_changes(self, stated: Json, changes: Json) -> Json:
        """Any change to the text model replaces its whole section, but for its special tokens."""
        if _TEXT not in changes:
            return stated | changes
        tokens = {name: value for name, value in (stated.get(_TEXT) or {}).items() if name.endswith("_token_id")}
        return stated | changes | {_TEXT: tokens | changes[_TEXT]}
