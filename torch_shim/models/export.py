"""What `jax-te export --to hugging-face` does."""

import json
import math
from collections.abc import Collection
from pathlib import Path

from flax import nnx

from jax_te.checkpoints.stored_format import PathLike
from jax_te.nnx.models.language_model import LanguageModel
from torch_shim.formats.files import Saved, local_path
from torch_shim.models.assembly import ModelMismatchError, misfits
from torch_shim.models.hugging_face.contents import contents_of
from torch_shim.models.hugging_face.folder import write_folder
from torch_shim.models.hugging_face.tokenizer_files import tokenizer_names
from torch_shim.models.load import read_source
from torch_shim.models.megatron.read import is_run, iteration_of


def export_model(
    source: PathLike, destination: PathLike, tokenizer: PathLike | None, ignore: Collection[str], overwrite: bool
) -> dict[str, Saved]:
    """Write the folder one tensor at a time, and return its config.json with the number of parameters."""
    found = read_source(source, ignore)
    path = local_path(source)
    folder = local_path(destination)
    if folder.exists() and folder.samefile(path if path.is_dir() else path.parent):
        raise FileExistsError(f"{folder} is the source. Choose another destination.")
    model = nnx.eval_shape(lambda: LanguageModel(found.config, recipe=None, rngs=nnx.Rngs(0)))
    if problems := misfits(model, found.weights):
        raise ModelMismatchError(problems)
    tokenizer_folder = _tokenizer_of_run(path) if tokenizer is None else local_path(tokenizer)
    contents = contents_of(found, dtype=None, fp8=None, tokenizer=tokenizer_folder)
    write_folder(contents, folder, overwrite)
    parameters = sum(math.prod(weight.shape) for weight in found.weights.values())
    return dict(json.loads(contents.config), parameters=parameters)


def _tokenizer_of_run(path: Path) -> Path | None:
    """Megatron may have saved the tokenizer's files with the iteration."""
    if not is_run(path):
        return None
    folder = iteration_of(path) / "tokenizer"
    return folder if tokenizer_names(folder) else None
