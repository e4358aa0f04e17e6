"""What a model remembers of its Hugging Face folder, so that it can be written back when that is gone."""

import dataclasses
import functools
import hashlib
import json
import operator
import zlib
from collections.abc import Mapping

import numpy as np

from jax_te.nnx.models.config import LanguageModelConfig
from jax_te.nnx.models.generation import Ending
from jax_te.nnx.projections import Projection
from jax_te.scaling.state import ScalingState
from torch_shim.errors import CheckpointError
from torch_shim.formats.tensors import Shape, Tensor, raw_bytes
from torch_shim.formats.weights import Fp8Weight, LazyWeight, plain
from torch_shim.models.families import Spelling
from torch_shim.models.hugging_face.tokenizer_files import GENERATION_CONFIG
from torch_shim.models.peft.modules import projections_of
from torch_shim.models.source import ModelOrigin


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FolderOrigin(ModelOrigin):
    """Two loads of one folder compare equal, so that they share their compiled steps.

    Attributes:
      config_text: Its config.json, without the settings that were ignored.
      companions: The tokenizer's files and the like.
      forms: How each parameter was stored, without its values.
      copies: Keys that repeat another key's tensor.
      other_parts: The weights of what the model does not run, such as a vision tower.
      extras: The tensors that are no parameters: buffers, static scales and TE's state.
      states: The delayed scales of each of our products, as they were read.
    """

    spelling: Spelling
    config_text: bytes
    companions: Mapping[str, bytes]
    dtypes: Mapping[str, np.dtype]
    forms: Mapping[str, LazyWeight]
    copies: Mapping[str, str]
    other_parts: Mapping[str, LazyWeight]
    extras: Mapping[str, Tensor]
    states: Mapping[str, ScalingState]

    @property
    def has_fp8_weights(self) -> bool:
        return any(isinstance(form, Fp8Weight) for form in self.forms.values())

    def ending(self) -> Ending:
        """As in transformers, config.json counts only for a folder that has no generation_config.json."""
        try:
            settings = json.loads(self.companions.get(GENERATION_CONFIG, self.config_text))
            end_tokens = settings.get("eos_token_id")
            stop_tokens = [] if end_tokens is None else list(map(operator.index, np.ravel(end_tokens)))
            pad_token = settings.get("pad_token_id")
            is_token = pad_token is not None and pad_token >= 0  # early Llamas say -1 for none
            return Ending.of(stop_tokens, pad_token if is_token else None)
        except (AttributeError, TypeError, ValueError) as error:
            name = GENERATION_CONFIG if GENERATION_CONFIG in self.companions else "config.json"
            raise CheckpointError(
                f"The model's {name} has no readable eos_token_id and pad_token_id ({error}). Pass stop_token=."
            ) from error

    def projections(self, config: LanguageModelConfig) -> Mapping[str, list[Projection]]:
        return projections_of(self.spelling.family, config)

    @functools.cached_property
    def _digest(self) -> bytes:
        digest = hashlib.sha256(repr((self.spelling, self.copies, self.forms, list(self.companions))).encode())
        scales = [form.scale_inv for form in self.forms.values() if isinstance(form, Fp8Weight)]
        for data in (self.config_text, *self.companions.values()):
            digest.update(data)
        for tensor in (*self.extras.values(), *scales, *map(plain, self.other_parts.values())):
            digest.update(raw_bytes(tensor.read()))
        return digest.digest()

    def __hash__(self) -> int:
        return hash(self._digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FolderOrigin) and self._digest == other._digest

    def __deepcopy__(self, memo: dict[int, object]) -> "FolderOrigin":
        return self

    def __repr__(self) -> str:
        return f"<a Hugging Face folder of {self.spelling.family}>"


def in_memory(tensor: Tensor) -> Tensor:
    """Compressed, because GPT-2 stores a large mask in every layer."""
    packed = zlib.compress(raw_bytes(tensor.read()), 1)
    unpack = functools.partial(_unpacked, packed, tensor.dtype, tensor.shape)
    return Tensor.computed(tensor.shape, tensor.dtype, unpack)


def _unpacked(packed: bytes, dtype: np.dtype, shape: Shape) -> np.ndarray:
    return np.frombuffer(zlib.decompress(packed), dtype).reshape(shape)


def copied(weight: LazyWeight) -> LazyWeight:
    """In host memory. Weights would be slow to compress, and hardly shrink."""
    if isinstance(weight, Fp8Weight):
        data = Tensor.of(np.array(weight.data.read()))
        return dataclasses.replace(weight, data=data, scale_inv=in_memory(weight.scale_inv))
    return Tensor.of(np.array(weight.read()))


def form_of(weight: LazyWeight) -> LazyWeight:
    """A weight with its type and its scales, and zeros for its values."""
    if isinstance(weight, Fp8Weight):
        zeros = Tensor.zeros(weight.shape, weight.data.dtype)
        return dataclasses.replace(weight, data=zeros, scale_inv=in_memory(weight.scale_inv))
    return Tensor.zeros(weight.shape, weight.dtype)
