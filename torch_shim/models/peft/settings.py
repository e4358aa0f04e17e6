"""adapter_config.json: what it says of each module, what we refuse in it, and how one is written."""

import collections
import dataclasses
import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from jax_te.nnx.projections import is_named
from torch_shim.errors import CheckpointError, parsing
from torch_shim.formats.files import Saved, read_json
from torch_shim.models.peft.modules import Module

_DEFAULTS = {"r": 8, "lora_alpha": 8}  # PEFT's
_HONOURED = (
    *("peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "init_lora_weights", "bias"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
)
# These do not change what a stored adapter computes, or do so only together with a setting that is refused.
_WITHOUT_EFFECT = (
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("lora_dropout", "fan_in_fan_out", "ensure_weight_tying", "runtime_config", "qalora_group_size"),
    *("megatron_config", "megatron_core", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
    "loftq_config",
)
_FEATURES = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "BD-LoRA",
    "alora_invocation_tokens": "Activated LoRA",
    "lora_bias": "A bias in an adapter",
    "bias": "Training the base's biases",
    "modules_to_save": "Training whole modules",
    "trainable_token_indices": "Training rows of the embedding",
    "layer_replication": "Repeating layers",
}
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal", "nora")  # most others also change the base


class Size(NamedTuple):
    rank: int
    alpha: float


@dataclasses.dataclass(frozen=True)
class AdapterSettings:
    """The contents of an adapter_config.json that `read_settings` has accepted."""

    file: Path
    values: Mapping[str, Saved]

    @property
    def use_rslora(self) -> bool:
        return bool(self.values.get("use_rslora"))

    def size_of(self, module: str) -> Size:
        rank = self._by_pattern("rank_pattern", "r", module)
        alpha = self._by_pattern("alpha_pattern", "lora_alpha", module)
        if type(rank) is not int or rank < 1 or type(alpha) not in (int, float) or not math.isfinite(alpha):
            raise CheckpointError(
                f"{self.file} gives {module} a rank of {rank!r} and an alpha of {alpha!r}. They must be a positive "
                "integer and a number."
            )
        return Size(rank, float(alpha))

    def _by_pattern(self, patterns: str, default: str, module: str) -> Saved:
        """The first pattern counts that matches the module's name, or its end after a dot."""
        with parsing(self.file):
            for pattern, value in (self.values.get(patterns) or {}).items():
                if self._matches(rf"(.*\.)?({pattern})", module):
                    return value
        return self.values.get(default, _DEFAULTS[default])

    def targets_parameter(self, name: str) -> bool:
        with parsing(self.file):
            return is_named(name, self.values.get("target_parameters") or ())

    def targets_module(self, name: str) -> bool:
        """Whether PEFT would give this module an adapter. Without any targets, it takes its own for the family."""
        targets = self.values.get("target_modules")
        with parsing(self.file):
            if self._selects(self.values.get("exclude_modules") or (), name):
                return False
            if targets is None or str(targets).lower() == "all-linear":
                return True
            is_exact = isinstance(targets, str) or name in targets
            return self._selects(targets, name) and (is_exact or self._is_in_a_chosen_layer(name))

    def _is_in_a_chosen_layer(self, name: str) -> bool:
        layers = self.values.get("layers_to_transform")
        if layers is None or layers == []:
            return True
        number = next(int(key) for key in name.split(".") if key.isdigit())
        return number in (layers if isinstance(layers, list) else [layers])

    def _selects(self, names: str | Collection[str], name: str) -> bool:
        """A string is a regular expression."""
        return self._matches(names, name) if isinstance(names, str) else is_named(name, names)

    def _matches(self, pattern: str, name: str) -> bool:
        try:
            return re.fullmatch(pattern, name) is not None
        except re.error as error:
            raise CheckpointError(f"{self.file} has a pattern that is no regular expression: {error}.") from error


def read_settings(file: Path, ignore: Collection[str]) -> AdapterSettings:
    """Any setting that is switched on, and is not known to be harmless, is refused by its name."""
    values = {name: value for name, value in read_json(file).items() if name not in ignore}
    if values.get("peft_type") != "LORA":
        raise CheckpointError(f"{file} has peft_type={values.get('peft_type')!r}. Only 'LORA' is supported.")
    if (start := values.get("init_lora_weights")) not in _PLAIN_STARTS:
        raise CheckpointError(
            f"{file} has init_lora_weights={start!r}, which is not supported: such a start changes the base's weights, "
            "or how the adapter trains. Save it as plain LoRA with PEFT's path_initial_model_for_weight_conversion, or "
            "merge it with merge_and_unload."
        )
    switched_on = [name for name, value in values.items() if value and name not in (*_HONOURED, *_WITHOUT_EFFECT)]
    if values.get("bias") not in (None, "none"):
        switched_on.append("bias")
    if switched_on:
        name = switched_on[0]
        raise CheckpointError(
            f"{file} has {name}={values[name]!r}. {_FEATURES.get(name, 'That')} is not supported. Merge the adapter "
            f"with PEFT's merge_and_unload. If the setting has no effect on this model, add {name!r} to ignore=."
        )
    return AdapterSettings(file, values)


def settings_for(
    sizes: Mapping[str, Size], modules: Mapping[str, Module], use_rslora: bool, base_model: str | None
) -> dict[str, Saved]:
    """The adapter_config.json for adapters of these `sizes`, on some of a model's `modules`."""
    usual = collections.Counter(sizes.values()).most_common(1)[0][0]
    linears = {name: True for name in sizes if modules[name].experts is None}
    of_experts = [name for name in sizes if name not in linears]
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "inference_mode": True,
        "r": usual.rank,
        "lora_alpha": _plain(usual.alpha),
        "rank_pattern": _shortened(
            {name: size.rank for name, size in sizes.items() if size.rank != usual.rank}, modules
        ),
        "alpha_pattern": _shortened(
            {name: _plain(size.alpha) for name, size in sizes.items() if size.alpha != usual.alpha}, modules
        ),
        "use_rslora": use_rslora,
        "target_modules": list(_shortened(linears, modules)),
        "fan_in_fan_out": any(modules[name].is_conv1d for name in sizes),
        "lora_dropout": 0.0,
        "bias": "none",
    }
    if of_experts:
        settings["target_parameters"] = of_experts
    return settings


def _shortened(values: Mapping[str, Saved], modules: Collection[str]) -> dict[str, Saved]:
    """The same mapping, with one short name, such as "q_proj", where all modules of that name have one value."""
    if not all(name.split(".")[2].isdigit() for name in modules):
        return dict(values)  # the layers lie inside a larger model, whose vision tower may have the same short names
    by_short_name = collections.defaultdict(set)
    for name in modules:
        by_short_name[name.rpartition(".")[2]].add(values.get(name))
    shortened = {}
    for name, value in values.items():
        short_name = name.rpartition(".")[2]
        shortened[short_name if by_short_name[short_name] == {value} else name] = value
    return shortened


def _plain(alpha: float) -> float:
    """Some readers of these files take only an integer."""
    return int(alpha) if alpha.is_integer() else alpha
