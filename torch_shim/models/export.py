"""What `jax-te export --to hugging-face` does."""

import json
import math
from collections.abc import Collection
from typing import Any

from jax_te.checkpoints.stored_format import PathLike
from torch_shim.formats.files import expanded
from torch_shim.models import megatron
from torch_shim.models.hugging_face_origin import CONFIG, companions
from torch_shim.models.load import load_model, read_source
from torch_shim.models.save import save_model


def export_model(
    source: PathLike, destination: PathLike, tokenizer: PathLike | None, ignore: Collection[str], overwrite: bool
) -> dict[str, Any]:
    """Write the folder, and return its config.json with the number of parameters."""
    found, folder = read_source(source, ignore), expanded(destination)
    if folder.exists() and folder.samefile(expanded(source)):
        raise FileExistsError(f"{folder} is the source. Choose another destination.")
    if tokenizer is None and megatron.matches(expanded(source)):
        kept = megatron.iteration_of(expanded(source)) / "tokenizer"
        tokenizer = kept if companions(kept) else None
    save_model(load_model(source, recipe=None, ignore=ignore), folder, tokenizer=tokenizer, overwrite=overwrite)
    parameters = sum(math.prod(weight.shape) for weight in found.weights.values())
    return dict(json.loads((folder / CONFIG).read_bytes()), parameters=parameters)
