"""Which settings may bear on FP8, judged by their names in lower_snake_case and by their values."""

import re

from torch_shim.errors import shortened

DELAYED_KEYS = ("fp8_margin", "fp8_amax_history_len", "fp8_amax_compute_algo")
RECIPE_KEYS = ("fp8_recipe", *DELAYED_KEYS)
# Megatron-LM's settings that have a value whether FP8 is on or not.
_IDLE_KEYS = {*RECIPE_KEYS, "fp8_interval", "fp8_wgrad", "no_fp8_wgrad", "fp4_recipe"}
_RELATED = re.compile(r"mixed_precision|first_last_layers_bf16|tp_only_amax_red|amax_(history|compute)")
_SWITCH = re.compile(r"((use|enable|with)_)?(fp8|float8)(_enabled?)?")
_LOW_PRECISION = re.compile(r"(?i)fp[48]|float8|e4m3|transformer.?engine.?precision|^transformer-engine")
_SWITCH_IN_TEXT = re.compile(r"""(?i)(?<![/\w])fp8\w*["']?\s*[=:]\s*["']?(hybrid|e4m3|true)\b|precision=fp8""")
_NAMES_A_TYPE = re.compile(r"precision|(?<!kv_cache_)dtype|quant|recipe|converters|(^|\.)_target_$")


def is_related(name: str, value: object) -> bool:
    """Whether a setting can bear on the recipe. A path or a run's name with "fp8" in it does not."""
    return bool(_RELATED.search(name)) or _asks_for_low_precision(name, value)


def is_switch(name: str) -> bool:
    """Whether the name is one that trainers give to their switch for FP8, such as `use_fp8`."""
    return bool(_SWITCH.fullmatch(name))


def check_is_no_switch(name: str, value: object) -> None:
    """Raise if a setting that no known trainer reads may turn FP8 on. `name` may start with its sections."""
    key = name.rpartition(".")[2]
    if key in _IDLE_KEYS or not isinstance(value, bool | int | float | str | list) or not value:
        return
    if _asks_for_low_precision(name, value) or _SWITCH_IN_TEXT.search(str(value)):
        raise ValueError(
            f"{name}={shortened(repr(value))} may turn FP8 on, in a way that is not Megatron-LM's or Accelerate's. "
            f"Write the recipe yourself, or pass ignore={[key]} to recipe_from_te if FP8 was off."
        )


def _asks_for_low_precision(name: str, value: object) -> bool:
    if _LOW_PRECISION.search(name):
        return True
    if not _NAMES_A_TYPE.search(name) or not isinstance(value, str | list):
        return False
    return bool(_LOW_PRECISION.search(str(value)))
