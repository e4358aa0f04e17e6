"""The folder of a training run: which of its entries are our steps, and removing those and nothing else."""

import os
import re

import orbax.checkpoint as ocp
from etils import epath

from jax_te.checkpoints.stored_format import COMMIT, ITEM, STEP_METADATA, TREE_METADATA, PathLike

_STEP_ENTRIES = (COMMIT, ITEM, STEP_METADATA)
_TEMPORARY = r"(\.orbax-checkpoint-tmp[-\d]*)?"
# What Orbax writes into a step's ITEM folder.
_ITEM_ENTRY = re.compile(rf"{TREE_METADATA}|{COMMIT}|_sharding|array_metadatas|d|manifest\.ocdbt|ocdbt\.process_\d+")


def absolute(folder: PathLike) -> epath.Path:
    """A local folder's absolute path, or a bucket's address."""
    name = os.fspath(folder)
    if not re.match(r"[A-Za-z][\w+.-]+:/", name):
        return epath.Path(os.path.abspath(os.path.expanduser(name)))
    if "://" not in name:
        raise ValueError(f"{name} looks like an address that pathlib has cut a slash from. Pass it as a string.")
    try:
        return epath.Path(name)
    except KeyError:
        raise ValueError(f"{name} is no address that Orbax can reach. Pass a local path or a bucket.") from None


def finished_steps(folder: PathLike) -> list[int]:
    """The steps of a run, damaged ones included. A folder that merely has a number for a name is none."""
    run = absolute(folder)
    numbered = ocp.step.standard_name_format().find_all(run) if run.is_dir() else ()
    marks = (STEP_METADATA, COMMIT, f"{ITEM}/{TREE_METADATA}", f"{ITEM}/manifest.ocdbt")
    return sorted(found.step for found in numbered if any((found.path / mark).exists() for mark in marks))


def check_next(run: epath.Path, step: int) -> None:
    """Raise unless `step` can be added. Orbax would remove whatever is in its way."""
    if (steps := finished_steps(run)) and steps[-1] >= step:
        raise FileExistsError(
            f"{run} already holds step {steps[-1]}, so step {step} would not be its latest. Resume from that step, "
            "or save to another folder."
        )
    if (place := run / str(step)).exists() and not _holds_only_a_save(place):
        raise FileExistsError(f"{place} exists and is not a checkpoint. Move it, or save to another folder.")


def remove_unfinished(run: epath.Path, step: int) -> None:
    """Remove what killed saves have left, and so make room for `step`."""
    finished = set(map(str, finished_steps(run)))
    for entry in list(run.iterdir()) if run.is_dir() else ():
        named = re.fullmatch(rf"\d+{_TEMPORARY}", entry.name)
        if not named or entry.name in finished or not _holds_only_a_save(entry):
            continue
        # On a bucket an unfinished save has its final name. One that was finished and lost its commit file stays.
        begun = re.search(rb'"commit_timestamp_nsecs": null', _content(entry / STEP_METADATA))
        if named[1] or begun or entry.name == str(step):
            entry.rmtree()


def remove_old(run: epath.Path, keep: int) -> None:
    """Remove all but the latest `keep` of our steps. Files that others put into a step's folder stay there."""
    places = [run / str(step) for step in finished_steps(run)]
    ours = [place for place in places if _is_ours(place) and not _is_linked(place)]
    for place in ours[:-keep]:
        _remove_step(place)


def _remove_step(place: epath.Path) -> None:
    item = place / ITEM
    arrays = [entry for entry in item.iterdir() if _ITEM_ENTRY.fullmatch(entry.name) and entry.name != TREE_METADATA]
    # The tree's metadata goes after the arrays, so that the next save finishes a removal that was cut short.
    for entry in (*arrays, item / TREE_METADATA, place / COMMIT, place / STEP_METADATA):
        if entry.is_dir() and not os.path.islink(entry):
            entry.rmtree()
        else:
            entry.unlink(missing_ok=True)
    for folder in (item, place):
        if folder.exists() and not any(folder.iterdir()) and not os.path.ismount(folder):
            folder.rmdir()


def _is_linked(place: epath.Path) -> bool:
    """Whether someone has put the step, or its arrays, somewhere else to keep."""
    return os.path.islink(place) or os.path.islink(place / ITEM)


def _content(file: epath.Path) -> bytes:
    return file.read_bytes() if file.exists() else b""


def _is_ours(place: epath.Path) -> bool:
    return b"('format_version',)" in _content(place / ITEM / TREE_METADATA)


def _holds_only_a_save(place: epath.Path) -> bool:
    """Whether all that the folder holds is a save of ours, which may be unfinished."""
    if not place.is_dir() or _is_linked(place):
        return False
    entries = {_final_name(entry): entry for entry in place.iterdir()}
    is_by_orbax = not entries or STEP_METADATA in entries or not place.name.isdecimal()
    if not is_by_orbax or not entries.keys() <= set(_STEP_ENTRIES):
        return False
    item = entries.get(ITEM)
    if item is None:
        return True
    if not item.is_dir() or not all(_ITEM_ENTRY.fullmatch(entry.name) for entry in item.iterdir()):
        return False
    return _is_ours(place) or not (place / ITEM / TREE_METADATA).exists()


def _final_name(entry: epath.Path) -> str:
    return re.sub(rf"{_TEMPORARY}$", "", entry.name)
