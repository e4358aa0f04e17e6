"""The layers of multi-token prediction in a folder. They are numbered on from the model's last layer."""

import dataclasses
import warnings
from collections.abc import Collection

from jax_te.nnx.models.config import LanguageModelConfig
from torch_shim.models.families import Spelling, family_of
from torch_shim.models.families.common.settings import Json
from torch_shim.models.source import ModelSource

_COUNT = "num_nextn_predict_layers"


def shared_tables(config: LanguageModelConfig, spelling: Spelling) -> dict[str, str]:
    """Each prediction layer repeats the embedding and the head. These are its keys for them, with the model's own."""
    embedding = next(iter(spelling.layout(config)))
    head = embedding if config.tie_embeddings else spelling.head
    layers = _key_of_layers(config, spelling)
    copies = {}
    for layer in _numbers(config):
        copies[f"{layers}.{layer}.embed_tokens.weight"] = embedding
        copies[f"{layers}.{layer}.shared_head.head.weight"] = head
    return copies


def with_stored_ones(config: LanguageModelConfig, spelling: Spelling, keys: Collection[str]) -> LanguageModelConfig:
    """The config with only as many of its prediction layers as have weights. config.json often counts more."""
    layers = _key_of_layers(config, spelling)
    count = sum(any(key.startswith(f"{layers}.{layer}.") for key in keys) for layer in _numbers(config))
    return dataclasses.replace(config, prediction_layers=count)


def as_saved(source: ModelSource, settings: Json) -> ModelSource:
    """Enters the prediction layers into `settings`, or else returns the model without them."""
    config = source.config
    if not config.prediction_layers:
        return source
    family = family_of(settings)
    if _COUNT in family.defaults:
        stated = family.given(settings).optional_integer(_COUNT) or 0
        if stated < config.prediction_layers:
            settings[_COUNT] = config.prediction_layers
        return source
    warnings.warn(
        f"{family.model_type} has no layers that predict further tokens, so the folder lacks them. The logits are the "
        "same. To train on with those layers, keep the run with tenn.save.",
        stacklevel=4,
    )
    starts = tuple(f"layers.{layer}." for layer in _numbers(config))
    weights = {name: weight for name, weight in source.weights.items() if not name.startswith(starts)}
    return dataclasses.replace(source, config=dataclasses.replace(config, prediction_layers=0), weights=weights)


def _key_of_layers(config: LanguageModelConfig, spelling: Spelling) -> str:
    embedding = next(iter(spelling.layout(config)))
    return embedding.removesuffix("embed_tokens.weight") + "layers"


def _numbers(config: LanguageModelConfig) -> range:
    return range(config.num_layers, config.num_layers + config.prediction_layers)
