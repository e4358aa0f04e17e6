"""What `jax-te export --to hugging-face` does."""

import json
import math
from collections.abc import Collection
from typing import Any

from flax import nnx

from jax_te.checkpoints.stored_format import PathLike
from jax_te.nnx.models.language_model import LanguageModel
from torch_shim.formats.files import local_path
from torch_shim.models import hugging_face_folder, megatron
from torch_shim.models.assembly import ModelMismatchError, parameter_shapes
from torch_shim.models.hugging_face_save import contents_of
from torch_shim.models.load import read_source
from torch_shim.models.tokenizer_files import tokenizer_names


def export_model(
    source: PathLike, destination: PathLike, tokenizer: PathLike | None, ignore: Collection[str], overwrite: bool
) -> dict[str, Any]:
    """Write the folder one tensor at a time, and return its config.json with the number of parameters."""
    found, path, folder = read_source(source, ignore), local_path(source), local_path(destination)
    if folder.exists() and folder.samefile(path if path.is_dir() else path.parent):
        raise FileExistsError(f"{folder} is the source. Choose another destination.")
    needed = parameter_shapes(nnx.eval_shape(lambda: LanguageModel(found.config, recipe=None, rngs=nnx.Rngs(0))))
    shapes = {name: weight.shape for name, weight in found.weights.items()}
    if wrong := sorted({name for name, _ in needed.items() ^ shapes.items()}):
        raise ModelMismatchError(f"{name} has shape {shapes.get(name)}, not {needed.get(name)}" for name in wrong)
    if tokenizer is None and megatron.matches(path):
        kept = megatron.iteration_of(path) / "tokenizer"
        tokenizer = kept if tokenizer_names(kept) else None
    contents = contents_of(found, None, None, None if tokenizer is None else local_path(tokenizer))
    hugging_face_folder.write(contents, folder, overwrite)
    return dict(json.loads(contents.config), parameters=sum(map(math.prod, shapes.values())))
