"""TE's recipes and ours, both ways. In between they are plain fields: `{"class": "DelayedScaling", "margin": 0}`."""

import dataclasses
import difflib
import enum
import re
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import jax_te as te
from jax_te.recipes import check_recipe
from torch_shim.errors import import_extra
from torch_shim.formats.config import as_flag, as_integer, normalised
from torch_shim.formats.pickles import Global, Reduce
from torch_shim.formats.standins import TE_RECIPES, Record, Unlisted
from torch_shim.te import nvfp4

Fields = dict[str, Any]

_GEMMS = ("fp8_gemm_fprop", "fp8_gemm_dgrad", "fp8_gemm_wgrad")
_QUANTIZERS = ("fp8_quant_fwd_inp", "fp8_quant_fwd_weight", "fp8_quant_bwd_grad")
_FUNCTIONS = ("amax_compute_algo", "scaling_factor_compute_algo")
_FUNCTION = "function "  # starts the description that stands in for one
_CLASSES = (
    te.DelayedScaling,
    te.Float8CurrentScaling,
    te.Float8BlockScaling,
    te.MXFP8BlockScaling,
    te.NVFP4BlockScaling,
)
_TE_CLASSES = (*(cls.__name__ for cls in _CLASSES), "CustomRecipe")
_WITHOUT_GEMMS = (te.DelayedScaling, te.MXFP8BlockScaling, te.NVFP4BlockScaling)  # in TE, they have no such fields
FORMAT_LIMITS = {
    "E4M3": (448, 448),
    "HYBRID": (448, 57344),
    "E5M2": (57344, 57344),
    "E2M1": (6, 6),
    "UE5M3": (114688, 114688),
}
# TE's fields that ours lack, with the values at which they do nothing.
_IDLE = {"backward_override": None, "enable_2d_quantization": False, "fp8_dpa": False, "fp8_mha": False}


def fields_of(recipe: Any) -> Fields:
    """The fields of a live or unpickled TE recipe, as data that JSON can hold."""
    if isinstance(recipe, Record):
        names, values = [recipe.name.removeprefix("TE")], recipe.fields
    else:  # older releases keep the quantizers' settings on the class
        names = [cls.__name__ for cls in type(recipe).__mro__]
        values = getattr(recipe, "__dict__", {}) | {q: getattr(recipe, q) for q in _QUANTIZERS if hasattr(recipe, q)}
    name = next((name for name in names if name in _TE_CLASSES), None)
    if name is None:
        raise TypeError(f"{names[0]} is not a recipe of Transformer Engine, nor anything that describes one.")
    check_stored(fields := {"class": name} | _plain(values))
    return fields


def _plain(value: Any) -> Any:
    match value:
        case None | bool() | int() | float() | str():
            return value
        case Mapping():
            return {str(key): _plain(item) for key, item in value.items() if not str(key).startswith("_")}
        case list() | tuple():
            return [_plain(item) for item in value]
        case enum.Enum():
            return value.name
        case Record("Format", (Record("_FormatHelper", limits),)):
            return next((name for name, known in FORMAT_LIMITS.items() if known == limits), "an unknown format")
        case Record():
            return _plain(value.fields)
        case Unlisted(name):
            return _FUNCTION + name
    return _FUNCTION + getattr(value, "__name__", "object") if callable(value) else _plain(vars(value))


def check_stored(fields: Any) -> None:
    """Raise unless `fields` is None or can be a TE recipe's. Whether we can honour that recipe is another matter."""
    if fields is None:
        return
    if not isinstance(fields, dict) or fields.get("class") not in _TE_CLASSES:
        raise ValueError("a stored recipe is of no class that Transformer Engine has")
    if fields["class"] == "DelayedScaling" and "fp8_format" not in fields:
        raise ValueError("a stored recipe lacks its fp8_format")
    for key, value in fields.items():
        is_bad_format = key.endswith("_format") and value not in tuple(FORMAT_LIMITS)
        if is_bad_format or (key in ("margin", "amax_history_len") and not isinstance(value, int | float)):
            raise ValueError(f"a stored recipe's {key} is {value!r}")


def from_fields(fields: Mapping[str, Any], ignore: Collection[str] = ()) -> te.Recipe:
    """Our recipe for TE's fields. Each that cannot be honoured is named in one error, unless it is in `ignore`."""
    given = {key: value for key, value in normalised(fields).items() if key not in ignore}
    name = str(given.pop("class", ""))
    classes = {cls.__name__.lower(): cls for cls in (*_CLASSES, te.Float8RowScaling)}
    if (cls := classes.get(re.sub(r"[\s_-]", "", name.lower().rpartition(".")[2]))) is None:
        known = ", ".join(cls.__name__ for cls in classes.values())
        raise ValueError(f"The recipe {name!r} cannot be honoured. The class must be one of {known}.")
    defaults = {field.name: field.default for field in dataclasses.fields(cls)}
    if (interval := given.pop("interval", 1)) not in (1, -1):
        warnings.warn(f"interval={interval!r} has no effect, here or in TE's PyTorch side.", stacklevel=2)
    if given.get("backward_override") == "high_precision":
        given |= {"backward_override": None, "override_linear_precision": (False, True, True)}
    refused = nvfp4.take_options(given) if cls is te.NVFP4BlockScaling else _take_quantizers(given, defaults)
    arguments = {}
    for key, value in given.items():
        if key in _IDLE and as_flag(value) is _IDLE[key]:
            continue
        is_function = key in _FUNCTIONS and (callable(value) or str(value).startswith(_FUNCTION))
        if key in _IDLE or key not in defaults or is_function:
            refused[key] = value
        else:
            arguments[key] = _typed(value, defaults[key])
    refuse_settings(cls.__name__, refused, known=defaults.keys() - refused.keys())
    return cls(**arguments)


def refuse_settings(owner: str, fields: Mapping[str, Any], known: Collection[str] = ()) -> None:
    """Raise if there are any `fields`. One that resembles a `known` setting is probably a misspelling of it."""
    if not fields:
        return
    listed = ", ".join(f"{key}={value!r}" for key, value in fields.items())
    sentences = [f"These settings of {owner} cannot be honoured: {listed}."]
    for key in fields:
        sentences += [f"Did you mean {name}?" for name in difflib.get_close_matches(key, known, n=1, cutoff=0.9)]
    if "first_last_layers_bf16" in fields:
        sentences.append(
            "A recipe cannot say which layers stay in BF16: give the model first_layers_in_bf16= and "
            "last_layers_in_bf16=, or give convert keep_first= and keep_last=."
        )
    sentences.append(f"To go on without them, pass ignore={list(fields)} to recipe_from_te, or --ignore to jax-te.")
    raise ValueError(" ".join(sentences))


def _take_quantizers(given: Fields, defaults: Fields) -> Fields:
    """Fold TE's settings per tensor, which are what it acts on, into our one flag. Returns those that do not fit."""
    settings = {key: given.pop(key) for key in _QUANTIZERS if isinstance(given.get(key), Mapping)}
    if not settings:
        return {}
    flat = {key: normalised(value) for key, value in settings.items()}
    flag = "use_f32_scales" if "use_f32_scales" in defaults else "use_power_2_scales"
    inverted = flag == "use_f32_scales"
    rounded = {bool(fields.pop("power_2_scale", False)) for fields in flat.values()}
    if len(settings) < len(_QUANTIZERS):
        rounded.add(bool(given.get(flag)) != inverted)
    if len(rounded) > 1 or flag not in defaults or any(any(fields.values()) for fields in flat.values()):
        return settings
    given[flag] = rounded.pop() != inverted
    return {}


def _typed(value: Any, default: Any) -> Any:
    """`value` in the type of the field's default."""
    match default:
        case bool():
            return as_flag(value)
        case int():
            return as_integer(value)
        case te.Format():
            return re.sub(r"^.*\.(?=\w)", "", str(_plain(value)))
        case te.MMParams():
            split = normalised(_plain(value)) if not isinstance(value, int | str | list | None) else {}
            return te.MMParams(as_flag(*split.values())) if list(split) == ["use_split_accumulator"] else value
        case tuple():
            parts = re.findall(r"\w+", value) if isinstance(value, str) else value
            return tuple(map(as_flag, normalised({"": parts})[""])) if isinstance(parts, list) else value
        case str() if isinstance(value, str):
            return re.sub(r"[-\s]", "_", value.lower())
    return value


def to_fields(recipe: te.Recipe) -> tuple[Fields | None, list[str]]:
    """TE's fields for our recipe (None if TE has no such recipe), and the names of the settings that TE lacks."""
    cls = next((cls for cls in _CLASSES if isinstance(recipe, cls)), None)
    if cls is None:
        return None, [type(recipe).__name__]
    fields: Fields = {"class": cls.__name__, "backward_override": None}
    lacking = []
    for field in dataclasses.fields(cls):
        key, value = field.name, getattr(recipe, field.name)
        if key == "match_te":  # TE has one behaviour, and once the scales are set ours is the same
            continue
        if key == "override_linear_precision" and value == (False, True, True) and cls is not te.DelayedScaling:
            fields["backward_override"] = "high_precision"
        elif key == "override_linear_precision" or (key in _GEMMS and cls in _WITHOUT_GEMMS):
            if value != field.default:
                lacking.append(key)
        elif callable(value):
            fields[key] = field.default
            lacking.append(key)
        else:
            fields[key] = _plain(value)
    if cls is te.NVFP4BlockScaling:
        fields |= nvfp4.implied_fields(fields)
    return fields, lacking


def recipe_to_te(recipe: te.Recipe | None) -> Any:
    """Make the Transformer Engine recipe that does what ours does. It needs TE, and raises on a setting that TE lacks.

    Args:
      recipe: One of our recipes, or None for high precision.

    Returns:
      TE's recipe object, or None for None.

    Example:
      >>> import jax_te as te
      >>> import torch_shim
      >>> torch_shim.recipe_to_te(te.DelayedScaling(margin=1)).margin  # doctest: +SKIP
      1
    """
    check_recipe(recipe)
    if recipe is None:
        return None
    fields, lacking = to_fields(recipe)
    if fields is None or lacking:
        raise ValueError(f"Transformer Engine has no equivalent of {', '.join(lacking)} in {recipe}.")
    module = import_extra(TE_RECIPES, "te", "recipe_to_te")
    name = fields.pop("class")
    if not hasattr(module, name):
        raise ValueError(f"The installed Transformer Engine has no {name}. Upgrade it.")
    fields |= {key: module.Format[value] for key, value in fields.items() if key.endswith("_format")}
    fields |= {key: module.MMParams(**fields[key]) for key in _GEMMS if key in fields}
    cls = getattr(module, name)
    made = cls(**{field.name: fields[field.name] for field in dataclasses.fields(cls) if field.name in fields})
    if hasattr(made, _QUANTIZERS[0]):  # some releases take these from the environment, whatever the flag says
        rounded = fields.get("use_power_2_scales", not fields.get("use_f32_scales"))
        for key in _QUANTIZERS:
            setattr(made, key, module.QParams(power_2_scale=rounded, amax_epsilon=0.0))
    if to_fields(from_fields(fields_of(made))) != to_fields(recipe):
        raise ValueError(f"The installed Transformer Engine cannot express {recipe}. Upgrade it.")
    return made


def pickled(fields: Fields) -> Reduce:
    """What TE's recipe with these fields pickles as. A function, which cannot be written, gives way to TE's default."""

    def instance(name: str, state: Any = None, args: tuple[Any, ...] = ()) -> Reduce:
        return Reduce(Global(f"{TE_RECIPES}.{name}"), args, state, new=True)

    def encode(key: str, value: Any) -> Any:
        if key.endswith("_format"):
            return Reduce(Global(f"{TE_RECIPES}.Format"), (instance("_FormatHelper", args=FORMAT_LIMITS[value]),))
        if isinstance(value, dict):
            name = "MMParams" if key in _GEMMS else "QParams"
            return instance(name, value | {"_cached_repr": f"{name}({value})"})  # TE's repr fails without it
        if isinstance(value, str) and value.startswith(_FUNCTION):
            warnings.warn(f"{key} is the {value}, which is not written. Set it again in TE.", stacklevel=2)
            return "max" if key == "amax_compute_algo" else None
        return value

    if fields["class"] not in _TE_CLASSES:
        raise ValueError(f"{fields['class']!r} is not a recipe of Transformer Engine.")
    return instance(fields["class"], {key: encode(key, value) for key, value in fields.items() if key != "class"})
