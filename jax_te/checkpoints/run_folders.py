"""The folder of a training run: which of its entries are our steps, and removing those and nothing else."""

import os
import re

import orbax.checkpoint as ocp
from etils import epath

from jax_te.checkpoints.stored_format import COMMIT, ITEM, STEP_METADATA, TREE_METADATA, PathLike

_STEP_ENTRIES = (COMMIT, ITEM, STEP_METADATA)
_TEMPORARY = r"(\.orbax-checkpoint-tmp[-\d]*)?"


def absolute(folder: PathLike) -> epath.Path:
    name = os.fspath(folder)
    return epath.Path(name if "://" in name else os.path.abspath(os.path.expanduser(name)))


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
    places = (run / str(step) for step in finished_steps(run))
    for place in [place for place in places if _is_ours(place) and not os.path.islink(place)][:-keep]:
        # The tree's metadata goes last, so that the next save finishes a removal that was cut short.
        arrays = [entry for entry in (place / ITEM).iterdir() if entry.name != TREE_METADATA]
        for entry in (*arrays, place / ITEM, place / COMMIT, place / STEP_METADATA):
            if entry.is_dir() and not os.path.islink(entry):
                entry.rmtree()
            else:
                entry.unlink(missing_ok=True)
        if place.exists() and not any(place.iterdir()):
            place.rmdir()


def _content(file: epath.Path) -> bytes:
    return file.read_bytes() if file.exists() else b""


def _is_ours(place: epath.Path) -> bool:
    return b"('format_version',)" in _content(place / ITEM / TREE_METADATA)


def _holds_only_a_save(place: epath.Path) -> bool:
    if not place.is_dir() or os.path.islink(place):
        return False
    names = {re.sub(rf"{_TEMPORARY}$", "", entry.name) for entry in place.iterdir()}
    by_orbax = not names or STEP_METADATA in names or not place.name.isdecimal()
    return by_orbax and names <= set(_STEP_ENTRIES) and (_is_ours(place) or not (place / ITEM / TREE_METADATA).exists())
