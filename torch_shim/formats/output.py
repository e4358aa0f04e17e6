"""Output that appears complete or not at all, and the clearing of what a killed writer has left."""

import contextlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

if sys.platform != "win32":
    import fcntl

_LOCK = "jax-te.lock"  # held for as long as the writer lives, however it ends
_NAME_LENGTH = 64
_STAGING = re.compile(r"\.(.+)\.[a-z0-9_]{8}\.partial", re.DOTALL)
_STAGED = re.compile(rf"{re.escape(_LOCK)}|old|new(\.orbax-checkpoint-tmp.*)?")


@contextlib.contextmanager
def atomic_output(
    path: Path, overwrite: bool, check_replaceable: Callable[[Path], None] = lambda path: None
) -> Iterator[Path]:
    """A temporary place to write a file or folder. It moves to `path` only if the block succeeds.

    `check_replaceable` raises if what is at `path` must stay even under `overwrite`.
    """

    def check() -> None:
        if os.path.lexists(path):
            check_replaceable(path)
            if not overwrite:
                raise FileExistsError(f"{path} exists. Choose another path, or pass overwrite=True (--overwrite).")

    if path.name in ("", ".."):
        path = path.resolve()
    _clear_abandoned(path)
    check()
    if not path.parent.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
    with _staging(path) as staging:
        new = staging / "new"
        yield new
        for file in new.rglob("*") if new.is_dir() else [new]:
            if file.is_file():
                with open(file, "rb+") as written:
                    os.fsync(written.fileno())
        check()
        if new.is_dir() and os.path.lexists(path):
            path.rename(staging / "old")  # a folder cannot replace another in one step
        new.replace(path)


@contextlib.contextmanager
def _staging(path: Path) -> Iterator[Path]:
    with contextlib.ExitStack() as stack:
        while True:  # another writer may clear the folder in the moment before it is locked
            staging = Path(tempfile.mkdtemp(".partial", f".{path.name[:_NAME_LENGTH]}.", path.parent)).absolute()
            with contextlib.suppress(FileNotFoundError):
                _take(stack.enter_context(open(staging / _LOCK, "ab")), wait=True)
                if (staging / _LOCK).exists():
                    break
        try:
            yield staging
        finally:
            _remove(staging, path)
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


def _remove(staging: Path, destination: Path) -> None:
    if os.path.lexists(staging / "old") and not os.path.lexists(destination):
        (staging / "old").rename(destination)  # its writer stopped between the two renames
    shutil.rmtree(staging, ignore_errors=True)


def _clear_abandoned(path: Path) -> None:
    """Remove the staging folders beside `path` whose writers are dead."""
    for staging in path.parent.glob(".*.partial"):
        if not (named := _STAGING.fullmatch(staging.name)) or staging.is_symlink():
            continue
        with contextlib.suppress(OSError):  # it is another user's, or its writer has just finished
            names, for_path = os.listdir(staging), named[1] == path.name[:_NAME_LENGTH]
            is_ours = all(map(_STAGED.fullmatch, names)) and (for_path or _LOCK in names)
            has_no_home = "old" in names and not for_path and len(named[1]) == _NAME_LENGTH
            if is_ours and not has_no_home:
                with open(staging / _LOCK, "ab") as lock:
                    if _take(lock, wait=False):
                        _remove(staging, path if for_path else path.with_name(named[1]))
