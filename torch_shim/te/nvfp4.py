"""The fields of TE's NVFP4 recipe that ours lacks: its settings for each tensor, and those of 4over6 scaling."""

from collections.abc import Mapping
from typing import Any

from torch_shim.formats.config import normalised

_FOUR_OVER_SIX = "nvfp4_4over6"
_DETAILS = ("nvfp4_4over6_e4m3_use_256", "nvfp4_4over6_err_mode")  # they do nothing while 4over6 is off
# For each quantizer, the settings that are on, unless the recipe's flag beside them turns them off.
_QUANTIZERS = {
    "fp4_quant_fwd_inp": {"random_hadamard_transform": "disable_rht"},
    "fp4_quant_fwd_weight": {"fp4_2d_quantization": "disable_2d_quantization"},
    "fp4_quant_bwd_grad": {
        "random_hadamard_transform": "disable_rht",
        "stochastic_rounding": "disable_stochastic_rounding",
    },
}


def implied_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """What TE's object holds beside these `fields` of ours."""
    return {_FOUR_OVER_SIX: "none"} | {name: _settings_of(name, fields) for name in _QUANTIZERS}


def take_options(given: dict[str, Any]) -> dict[str, Any]:
    """Take the fields that ours lacks out of `given`, and return those that cannot be honoured.

    TE acts on its settings for each tensor, which a program may have changed, so these decide our flags.
    """
    for key in _DETAILS:
        given.pop(key, None)
    scope = given.pop(_FOUR_OVER_SIX, None)
    refused = {} if str(scope).lower() == "none" else {_FOUR_OVER_SIX: scope}
    stated = {name: normalised(given.pop(name)) for name in _QUANTIZERS if isinstance(given.get(name), Mapping)}
    implied = {name: _settings_of(name, given) for name in _QUANTIZERS}
    for name, settings in stated.items():
        given |= {flag: not settings.get(key) for key, flag in _QUANTIZERS[name].items()}
    for name, settings in (implied | stated).items():
        if {key: value for key, value in settings.items() if value} != _those_on(name, given):
            refused[name] = settings
    return refused


def _those_on(quantizer: str, fields: Mapping[str, Any]) -> dict[str, bool]:
    return {key: True for key, flag in _QUANTIZERS[quantizer].items() if not fields.get(flag)}


def _settings_of(quantizer: str, fields: Mapping[str, Any]) -> dict[str, Any]:
    off = {key: False for settings in _QUANTIZERS.values() for key in settings}
    return {"power_2_scale": False, "amax_epsilon": 0.0} | off | _those_on(quantizer, fields)
