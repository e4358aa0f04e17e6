"""What `jax-te verify` measures: how far FP8 moves a model, and how far the model is from transformers."""

import dataclasses
import gc
import importlib.util
import pydoc_data.topics
from collections.abc import Collection
from pathlib import Path
from types import EllipsisType

import jax
import numpy as np
import optax
from jax.typing import DTypeLike

import jax_te as te
import jax_te.nnx as tenn
from jax_te.checkpoints.stored_format import PathLike
from jax_te.nnx.scaling import find_scalings
from torch_shim.checkpoints import converted
from torch_shim.formats.files import local_path
from torch_shim.models.assembly import parameter_shapes
from torch_shim.models.hugging_face.origin import FolderOrigin
from torch_shim.models.hugging_face.read import folder_of
from torch_shim.models.load import load_model

_BATCH = 2
_LENGTH = 128


@dataclasses.dataclass(frozen=True)
class Distance:
    """How far some logits are from the model's own in high precision."""

    loss: float
    loss_change: float
    largest: float
    relative: float
    same_choice: float

    def __str__(self) -> str:
        return (
            f"loss {self.loss:.4f} ({self.loss_change:+.2%}); logits differ by {self.largest:.2g} at most and "
            f"{self.relative:.2g} of their norm; {self.same_choice:.1%} of likeliest tokens agree"
        )


@dataclasses.dataclass(frozen=True)
class Verification:
    """`transformers` is a distance, or the reason why there is none."""

    model: str
    text: str
    loss: float
    recipe: str
    fp8: Distance | None
    transformers: Distance | str

    def __str__(self) -> str:
        rows = {"Model": self.model, "Input": self.text, "Without FP8": f"loss {self.loss:.4f}", "Recipe": self.recipe}
        rows |= {"With FP8": str(self.fp8 or "not run"), "transformers": str(self.transformers)}
        return "\n".join(f"{name + ':':14}{value}" for name, value in rows.items())


def verify(
    path: PathLike,
    *,
    recipe: te.Recipe | EllipsisType | None = ...,
    dtype: DTypeLike = "float32",
    ignore: Collection[str] = (),
) -> Verification:
    """The recipe defaults to the checkpoint's own, or else to current scaling. `dtype` is the type to compute in."""
    model = load_model(path, recipe=recipe, dtype=dtype, ignore=ignore)
    folder = folder_of(local_path(path))
    tokens, text = _tokens(model.config, folder)
    inputs = tokens[:, :-1]
    labels = tokens[:, 1:]
    with te.autocast(enabled=False), jax.default_matmul_precision("highest"):
        plain = np.asarray(model(inputs), np.float32)
    recipe_text = "none"
    fp8 = None
    if recipe is not None:
        recipe_text = _switch_fp8_on(model)
        fp8 = _distance(np.asarray(model(inputs), np.float32), plain, labels)
    description = _description(model)
    obstacle = _obstacle(model.origin, folder)
    computed_in = model.dtype
    del model  # so that the host never holds both models
    gc.collect()
    theirs = obstacle or _distance(_their_logits(folder, computed_in, inputs), plain, labels)
    return Verification(description, text, _loss(plain, labels), recipe_text, fp8, theirs)


def _description(model: tenn.LanguageModel) -> str:
    count = sum(np.prod(shape) for shape in parameter_shapes(model).values())
    name = model.origin.spelling.family if isinstance(model.origin, FolderOrigin) else "Megatron's GPT"
    return f"{name}, {model.config.num_layers} layers, {count:,} parameters, computed in {model.dtype}"


def _tokens(config: tenn.LanguageModelConfig, folder: Path) -> tuple[np.ndarray, str]:
    """English prose if the model's tokenizer can be run, since FP8 matters most on text that a model predicts well."""
    length = min(_LENGTH, config.max_positions or _LENGTH) + 1
    if (folder / "tokenizer.json").is_file() and importlib.util.find_spec("tokenizers"):
        tokenizer = importlib.import_module("tokenizers").Tokenizer.from_file(str(folder / "tokenizer.json"))
        ids = np.array(tokenizer.encode(" ".join(pydoc_data.topics.topics["objects"].split())).ids[: _BATCH * length])
        if len(ids) == _BATCH * length and ids.max() < config.vocab_size:
            return ids.reshape(_BATCH, length), f"{_BATCH} x {length - 1} tokens of Python's manual"
    tokens = np.random.default_rng(0).integers(config.vocab_size, size=(_BATCH, length))
    return tokens, f"{_BATCH} x {length - 1} random tokens (text needs a tokenizer.json and the tokenizers package)"


def _switch_fp8_on(model: tenn.LanguageModel) -> str:
    recipe = next((scaling.recipe for _, scaling in find_scalings(model) if scaling.recipe is not None), None)
    if recipe is None:
        recipe = te.Float8CurrentScaling()
        tenn.set_recipe(model, recipe)
        return f"{recipe}, since the checkpoint has none"
    return str(recipe)


def _obstacle(origin: object, folder: Path) -> str | None:
    """Why transformers cannot give logits to compare with."""
    if not isinstance(origin, FolderOrigin):
        return "not compared, because it does not read Megatron's checkpoints"
    if converted.matches(folder):
        return "not compared, because it does not read converted checkpoints"
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        return "not compared; install torch and transformers for that"
    if origin.has_fp8_weights:
        return "not compared, because it rounds the activations of a model with FP8 weights"
    return None


def _their_logits(folder: Path, dtype: np.dtype, inputs: np.ndarray) -> np.ndarray:
    torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, local_files_only=True, dtype=getattr(torch, dtype.name)
    )
    with torch.no_grad():
        return model(torch.from_numpy(inputs).long()).logits.float().numpy()


def _loss(logits: np.ndarray, labels: np.ndarray) -> float:
    return float(optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean())


def _distance(logits: np.ndarray, plain: np.ndarray, labels: np.ndarray) -> Distance:
    loss = _loss(logits, labels)
    return Distance(
        loss=loss,
        loss_change=loss / _loss(plain, labels) - 1,
        largest=float(np.abs(logits - plain).max()),
        relative=float(np.linalg.norm(logits - plain) / np.linalg.norm(plain)),
        same_choice=float(np.mean(logits.argmax(-1) == plain.argmax(-1))),
    )
