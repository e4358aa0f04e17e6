"""The settings of a config.json, read by their types, and the refusal of those that cannot be honoured."""

from collections.abc import Collection, Mapping

from jax_te.nnx.models.config import LanguageModelConfig
from torch_shim.formats.files import Saved

Fields = dict[str, object]  # arguments of `LanguageModelConfig`
Json = dict[str, Saved]  # the contents of a config.json

# Each activation of transformers: ours, and ours with a gate. Of several names, the first is written.
_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), ("silu", "swiglu")),
    **dict.fromkeys(("gelu", "gelu_python"), ("exact_gelu", "exact_geglu")),
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu_accurate"), ("gelu", "geglu")),
    "quick_gelu": ("qgelu", "qgeglu"),
    "relu": ("relu", "reglu"),
    "relu2": ("srelu", "sreglu"),
}
# Settings that ask for another computation unless they are empty, zero or false.
_NOT_HONOURED = [
    "add_cross_attention",
    "alibi",
    "attention_chunk_size",
    "attention_multiplier",
    "attn_logit_softcapping",
    "clip_qkv",
    "configuration_files",
    "dual_chunk_attention_config",
    "embedding_multiplier",
    "final_logit_softcapping",
    "is_encoder_decoder",
    "logit_scale",
    "logits_scaling",
    "n_shared_experts",
    "no_rope_layers",
    "per_layer_config",
    "pruned_heads",
    "residual_multiplier",
    "rope_interleaved",
    "router_jitter_noise",
    "scale_attn_by_inverse_layer_idx",
    "shared_expert_intermediate_size",
    "use_bidirectional_attention",
    "use_mrope",
]
_OWN_CODE = "The model has code of its own, which may compute anything."
_FP8_METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors", "modelopt")
MXFP4 = "mxfp4"  # a family that is published with this method lists it among the settings that it honours


class UnsupportedSetting(ValueError):
    """A config.json asks for something that a `LanguageModel` does not do.

    Attributes:
      dispensable: The setting's dotted name, if the weights still make a model without it.
    """

    def __init__(self, message: str, dispensable: str | None = None) -> None:
        super().__init__(message)
        self.dispensable = dispensable


def refusal(name: str, value: object, hint: str = "", *, dispensable: bool = True) -> UnsupportedSetting:
    message = f"LanguageModel does not support {name}={value!r} in config.json. {hint}".strip()
    return UnsupportedSetting(message, name if dispensable else None)


class Settings:
    """A config.json, or one of its sections. A setting that is null counts as absent.

    Args:
      paths: The dotted name in the file of each setting that is not at its top.
    """

    def __init__(self, values: Mapping[str, Saved], paths: Mapping[str, str] | None = None) -> None:
        self.values = {name: value for name, value in values.items() if value is not None}
        self.paths = dict(paths or {})

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def __or__(self, other: "Settings") -> "Settings":
        return Settings(self.values | other.values, self.paths | other.paths)

    def integer(self, name: str) -> int:
        return self._typed(name, (int,), "an integer")

    def optional_integer(self, name: str) -> int | None:
        return self.integer(name) if name in self else None

    def number(self, name: str, default: float | None = None) -> float:
        return self._typed(name, (int, float), "a number", default)

    def positive(self, name: str) -> float:
        if self.number(name) <= 0:
            raise self.refusal(name, "It must be positive.", dispensable=False)
        return self.number(name)

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self._typed(name, (bool, int), "true or false", default))  # a quoted "false" would count as true

    def text(self, name: str, default: str | None = None) -> str:
        return self._typed(name, (str,), "a string", default)

    def sequence(self, name: str) -> list[Saved]:
        return list(self._typed(name, (list, tuple), "a list", []))

    def section(self, name: str) -> "Settings":
        values = self._typed(name, (dict,), "a dictionary", {})
        return Settings(values, {key: f"{self._path(name)}.{key}" for key in values})

    def refusal(self, name: str, hint: str = "", *, dispensable: bool = True) -> UnsupportedSetting:
        return refusal(self._path(name), self.values.get(name), hint, dispensable=dispensable)

    def refuse_others(self, known: Collection[str]) -> None:
        if unknown := sorted(self.values.keys() - set(known)):
            raise self.refusal(unknown[0])

    def _path(self, name: str) -> str:
        return self.paths.get(name, name)

    def _typed(self, name: str, types: tuple[type, ...], kind: str, default: object = None) -> Saved:
        if name not in self and default is None:
            raise ValueError(f"This config.json lacks {name}.")
        value = self.values.get(name, default)
        if type(value) not in types:
            raise ValueError(f"{self._path(name)} in config.json must be {kind}; got {value!r}.")
        return value


def has_own_code(settings: Mapping[str, Saved]) -> bool:
    return "AutoModelForCausalLM" in (settings.get("auto_map") or ())


def refuse_other_code(given: Settings, built_in: str) -> None:
    """For a family whose published folders name code that transformers has `built_in` by now."""
    if has_own_code(given.values):
        code = given.section("auto_map").text("AutoModelForCausalLM")
        if code.rpartition("--")[2] != built_in:  # a repository's name may come first
            raise given.refusal("auto_map", _OWN_CODE)


def refuse_unhonoured(given: Settings, honoured: Collection[str]) -> None:
    """Raise if a setting would change the result and the family does not read it."""
    for name in _NOT_HONOURED:
        if given.values.get(name) and name not in honoured:
            raise given.refusal(name)
    if given.values.get("is_causal") is False:
        raise given.refusal("is_causal")
    if has_own_code(given.values) and "auto_map" not in honoured:
        raise given.refusal("auto_map", _OWN_CODE)
    quantization = given.section("quantization_config").values
    method = quantization.get("quant_method")
    if quantization and method not in _FP8_METHODS and not (method == MXFP4 and MXFP4 in honoured):
        raise refusal("quantization_config.quant_method", method, "It reads only FP8.", dispensable=False)
    if quantization.get("transform_config"):
        raise given.section("quantization_config").refusal("transform_config")


def read_activation(given: Settings, name: str, *, gated: bool) -> str:
    if given.text(name) not in _ACTIVATIONS:
        raise given.refusal(name, f"It has {', '.join(_ACTIVATIONS)}.", dispensable=False)
    return _ACTIVATIONS[given.text(name)][gated]


def write_activation(config: LanguageModelConfig) -> str:
    """For one that transformers lacks, any name will do: reading it back shows the difference."""
    return next((theirs for theirs, ours in _ACTIVATIONS.items() if config.activation in ours), "silu")
