"""Writing files and folders so that a failure loses nothing, and only the output of an earlier save is removed.

Output is first written into a hidden staging folder, and then renamed into place. A folder that exists already is
never replaced itself, since it may be a link, a mount point, a private folder or the working directory. Its staging
folder lies inside it, and only files move.
"""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import IO

from torch_shim.errors import abridged

if sys.platform != "win32":
    import fcntl

# Given a folder and the names of the files in it, the names of those that the new output replaces. It raises a
# FileExistsError if the folder holds something that the output must not be put beside.
FindReplaced = Callable[[Path, set[str]], Collection[str]]

_STAGING_PREFIX = ".jax-te."
_STAGING_SUFFIX = ".partial"
# The entries of a staging folder.
_LOCK = "lock"  # held for as long as the writer lives, however it ends
_NEW = "new"  # the output, while it is written
_OLD = "old"  # the files that it replaces, once they are moved aside
_READY = "ready"  # the output, once all of those are out of its way


@contextlib.contextmanager
def new_file(path: Path, overwrite: bool) -> Iterator[Path]:
    """A temporary place for a file, which moves to `path` if the block succeeds. A link at `path` is followed."""
    target = Path(os.path.realpath(path))
    _check_file(path, overwrite)
    with _staging_folder(target.parent) as staging:
        yield staging / _NEW
        _sync(staging / _NEW)
        _check_file(path, overwrite)
        _keep_permissions(target, staging / _NEW)
        (staging / _NEW).replace(target)


@contextlib.contextmanager
def new_folder(path: Path, overwrite: bool, find_replaced: FindReplaced) -> Iterator[Path]:
    """A temporary place, where the block makes a folder. Its files move to `path` if the block succeeds."""
    target = Path(os.path.realpath(path))
    existed = target.is_dir()
    if existed:
        clear_abandoned(target)
    replaced_files(path, overwrite, find_replaced)
    with _staging_folder(target if existed else target.parent) as staging:
        yield staging / _NEW
        for name in files_in(staging / _NEW):
            _sync(staging / _NEW / name)
        if existed:
            replaced = replaced_files(path, overwrite, find_replaced)  # something may have arrived meanwhile
            _make_room(target, staging, replaced)
        elif os.path.lexists(target):
            raise FileExistsError(f"{path} appeared while it was being written, and is kept. Choose another path.")
        else:
            (staging / _NEW).rename(target)


def replaced_files(path: Path, overwrite: bool, find_replaced: FindReplaced) -> Collection[str]:
    """The files that writing the folder `path` would remove. It raises if the folder must not be written."""
    if path.exists() and not path.is_dir():
        raise FileExistsError(f"{path} is a file, not a converted checkpoint or a saved model. Name a folder to write.")
    present = files_in(path)
    if not present:
        return ()
    replaced = find_replaced(path, present)
    if not overwrite:
        raise _exists(path)
    return replaced


def refuse_foreign(folder: Path, names: Collection[str], kind: str) -> None:
    """Raise if there are any such files in `folder`, which are in the way and no part of an output of this `kind`."""
    if names:
        raise FileExistsError(
            f"{folder} holds something other than {kind} ({abridged(sorted(names))}), so it is kept. Move that away, "
            "or choose another path."
        )


def files_in(folder: Path) -> set[str]:
    """The relative names of all files and links below a folder. Staging folders and `lost+found` do not count."""
    names: set[str] = set()
    if not folder.is_dir():
        return names
    for entry in folder.iterdir():
        if entry.is_symlink() or not entry.is_dir():
            names.add(entry.name)
        elif entry.name != "lost+found" and not _is_staging(entry):
            names |= {f"{entry.name}/{name}" for name in files_in(entry)}
    return names


def clear_abandoned(folder: Path) -> None:
    """Finish or undo what killed writers have begun in `folder`, and remove their staging folders."""
    for staging in filter(_is_staging, folder.glob(f"{_STAGING_PREFIX}*")):
        # An error means that it is another user's, or that its writer has just finished.
        with contextlib.suppress(OSError), open(staging / _LOCK, "rb+") as lock:
            if _take(lock, wait=False):
                _settle(staging)


def _exists(path: Path) -> FileExistsError:
    return FileExistsError(f"{path} exists. Choose another path, or pass overwrite=True (--overwrite).")


def _check_file(path: Path, overwrite: bool) -> None:
    if not path.exists():
        return
    if not path.is_file():
        raise IsADirectoryError(f"{path} is a folder or a device. Name a file to write.")
    if not overwrite:
        raise _exists(path)


def _sync(file: Path) -> None:
    with open(file, "rb+") as written:
        os.fsync(written.fileno())


def _keep_permissions(old: Path, new: Path) -> None:
    if old.is_file() and new.is_file():
        shutil.copymode(old, new)


def _make_room(folder: Path, staging: Path, replaced: Collection[str]) -> None:
    """Move the replaced files aside, and mark the output as ready. Old and new files are never seen together."""
    arriving = files_in(staging / _NEW) - set(replaced)
    refuse_foreign(folder, [name for name in arriving if os.path.lexists(folder / name)], "an earlier save")
    for name in _outermost_first(replaced):
        _keep_permissions(folder / name, staging / _NEW / name)
        _move(folder / name, staging / _OLD / name)
    (staging / _NEW).rename(staging / _READY)


def _settle(staging: Path) -> None:
    """Move the output in if it is ready, or else put back the files that were moved aside. Then remove `staging`."""
    folder = staging.parent
    source = staging / (_READY if (staging / _READY).exists() else _OLD)
    for name in reversed(_outermost_first(files_in(source))):
        if not os.path.lexists(folder / name):
            _move(source / name, folder / name)
    for name in files_in(staging / _OLD):
        for parent in Path(name).parents[:-1]:
            with contextlib.suppress(OSError):  # only a folder that the old files have left empty goes
                (folder / parent).rmdir()
    shutil.rmtree(staging / _OLD, ignore_errors=True)  # first, or the next writer might put these files back
    shutil.rmtree(staging, ignore_errors=True)


def _outermost_first(names: Collection[str]) -> list[str]:
    """A reader starts from the files at the top, so those are the first to go and the last to come."""
    return sorted(names, key=lambda name: (name.count("/"), name))


def _move(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    source.rename(destination)


def _is_staging(entry: Path) -> bool:
    has_the_name = entry.name.startswith(_STAGING_PREFIX) and entry.name.endswith(_STAGING_SUFFIX)
    return has_the_name and not entry.is_symlink()


@contextlib.contextmanager
def _staging_folder(parent: Path) -> Iterator[Path]:
    if not parent.exists():
        parent.mkdir(parents=True, exist_ok=True)
    clear_abandoned(parent)
    with contextlib.ExitStack() as open_files:
        while True:  # another writer may clear the folder in the moment before it is locked
            staging = Path(tempfile.mkdtemp(_STAGING_SUFFIX, _STAGING_PREFIX, parent))
            _take(open_files.enter_context(open(staging / _LOCK, "ab")), wait=True)
            if (staging / _LOCK).exists():
                break
        try:
            yield staging
        finally:
            _settle(staging)
    shutil.rmtree(staging, ignore_errors=True)  # NFS and Windows keep the lock's file while it is open


def _take(lock: IO[bytes], wait: bool) -> bool:
    """False if another process holds the lock, or if the file system has no locks."""
    if sys.platform == "win32":
        return False
    try:
        fcntl.flock(lock, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
