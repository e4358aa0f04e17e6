"""DeepSpeed's folders, where one file has the whole state dict."""

import re
from pathlib import Path

from torch_shim.errors import CheckpointError, abridged, parsing
from torch_shim.formats import torch_save
from torch_shim.formats.files import Contents, member, open_file, read_metadata

TRACKER = "latest"
_WHOLE = "mp_rank_00_model_states.pt"


def matches(folder: Path) -> bool:
    return any(folder.glob("*mp_rank_*_model_states.pt"))


def is_part(file: Path) -> bool:
    return bool(re.fullmatch(r"(zero_pp_rank_\d+_)?mp_rank_\d+_model_states\.pt", file.name))


def has_steps(folder: Path) -> bool:
    return (folder / TRACKER).is_file() and any(folder.glob("*/*_model_states.pt"))


def latest_tag(folder: Path) -> Path:
    tracker = folder / TRACKER
    with parsing(tracker):
        path = member(tracker, read_metadata(open_file(tracker)).decode("utf-8-sig").strip())
        if not path.is_dir():
            raise CheckpointError(f"it names {path}, which is missing. Name the folder of another step.")
    return path


def read(path: Path) -> Contents:
    """One step's folder, or one model-parallel rank's file in it."""
    folder, file = (path, path / _WHOLE) if path.is_dir() else (path.parent, path)
    if file.name.startswith("zero_pp") or (not file.exists() and any(folder.glob("zero_pp_*_model_states.pt"))):
        raise CheckpointError(
            f"{path} is from DeepSpeed's ZeRO stage 3, which cuts each weight into flat pieces. Join them with the "
            "zero_to_fp32.py that DeepSpeed wrote beside the steps' folders, and read its output."
        )
    if path.is_dir() and (others := sorted(p.name for p in folder.glob("mp_rank_*_model_states.pt") if p != file)):
        raise CheckpointError(
            f"{path} is split over DeepSpeed's model-parallel ranks ({abridged(others)}), and does not say how. "
            "Save the gathered model's state dict, or name one rank's file to read that part alone."
        )
    tree = torch_save.read(open_file(file))
    contents = Contents("DeepSpeed", tree, ordered=True)
    if not isinstance(tree, dict):
        return contents
    if "module" in tree and tree["module"] is None:
        raise CheckpointError(
            f"{path} is from DeepSpeed's pipeline engine, which has a file for each layer. Read those files one by one."
        )
    with parsing(folder):
        experts = (expert for expert in folder.glob(f"*expert_*_{file.name}") if not expert.name.startswith("._"))
        for expert in sorted(experts):  # their keys have the experts' global numbers
            tree["module"] |= torch_save.read(open_file(expert))
            contents.ordered = False
    optimizer = tree.get("optimizer")
    is_flat = isinstance(optimizer, dict) and "fp32_groups_flat" in optimizer
    if is_flat or any(folder.glob("*_optim_states.pt")):
        tree["optimizer"] = None
        contents.notes.append(
            "DeepSpeed keeps the optimizer's state and the float32 master weights in flat buffers, which are not read."
        )
    return contents
