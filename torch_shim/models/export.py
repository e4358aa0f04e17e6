"""What `jax-te export --to hugging-face` does."""

import json
import math
from collections.abc import Collection
from typing import Any

from flax import nnx

from jax_te.checkpoints.stored_format import PathLike
from jax_te.nnx.models.language_model import LanguageModel
from torch_shim.formats.files import expanded
from torch_shim.models import megatron
from torch_shim.models.assembly import ModelMismatchError, parameter_shapes
from torch_shim.models.hugging_face_origin import CONFIG, companions
from torch_shim.models.load import read_source
from torch_shim.models.save import write_folder


def export_model(
    source: PathLike, destination: PathLike, tokenizer: PathLike | None, ignore: Collection[str], overwrite: bool
) -> dict[str, Any]:
    """Write the folder one tensor at a time, and return its config.json with the number of parameters."""
    found, path, folder = read_source(source, ignore), expanded(source), expanded(destination)
    if folder.exists() and folder.samefile(path if path.is_dir() else path.parent):
        raise FileExistsError(f"{folder} is the source. Choose another destination.")
    needed = parameter_shapes(nnx.eval_shape(lambda: LanguageModel(found.config, recipe=None, rngs=nnx.Rngs(0))))
    shapes = {name: weight.shape for name, weight in found.weights.items()}
    if wrong := sorted({name for name, _ in needed.items() ^ shapes.items()}):
        raise ModelMismatchError(f"{name} has shape {shapes.get(name)}, not {needed.get(name)}" for name in wrong)
    if tokenizer is None and megatron.matches(path):
        kept = megatron.iteration_of(path) / "tokenizer"
        tokenizer = kept if companions(kept) else None
    write_folder(found, folder, tokenizer=tokenizer, overwrite=overwrite)
    return dict(json.loads((folder / CONFIG).read_bytes()), parameters=sum(map(math.prod, shapes.values())))
