"""Sliding windows in a config.json: one size, and the layers that have it."""

from collections.abc import Callable

from jax_te.nnx.models.config import LanguageModelConfig
from torch_shim.models.families.common.settings import Settings

Windows = int | tuple[int | None, ...] | None  # as `LanguageModelConfig.sliding_window`

FULL = "full_attention"
SLIDING = "sliding_attention"


def by_layer(given: Settings, size: int | None, slides: Callable[[int], bool] = lambda layer: True) -> Windows:
    """`layer_types` says which layers have a window of this size. Without it, `slides` does."""
    layers = range(given.integer("num_hidden_layers"))
    windows = tuple(size if slides(layer) else None for layer in layers)
    if "layer_types" in given:
        types = given.sequence("layer_types")
        allowed = [FULL] if size is None else [FULL, SLIDING]
        if len(types) != len(layers) or any(name not in allowed for name in types):
            raise given.refusal("layer_types", f"Each of the {len(layers)} layers takes one of {allowed}.")
        windows = tuple(size if name == SLIDING else None for name in types)
    return windows[0] if len(set(windows)) == 1 else windows


def in_all_layers(given: Settings, size: int | None) -> int | None:
    """For a family that does not read `layer_types`."""
    if by_layer(given, size) != size:
        raise given.refusal("layer_types", "All layers of this family have one window.")
    return size


def refuse(given: Settings) -> None:
    """For a family that has no windows."""
    if "sliding_window" in given:
        raise given.refusal("sliding_window", "transformers trains this family with no window, but its cache has one.")
    in_all_layers(given, None)


def switched_size(given: Settings) -> int | None:
    """The size in a family that has `use_sliding_window`."""
    return given.optional_integer("sliding_window") if given.flag("use_sliding_window") else None


def size_of(config: LanguageModelConfig) -> int | None:
    return max(config.windows, key=lambda size: size or 0)


def layer_types(config: LanguageModelConfig) -> list[str]:
    return [SLIDING if size else FULL for size in config.windows]
