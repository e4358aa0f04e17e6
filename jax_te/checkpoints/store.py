"""Writing a step of a training run, and restoring arrays from a run or from a converted checkpoint."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import AbstractMesh, NamedSharding

from jax_te.checkpoints import checksums, run_folders, stored_format
from jax_te.checkpoints.run_folders import finished_steps as finished_steps
from jax_te.checkpoints.stored_format import ITEM, MANIFEST, RECONVERT, TREE_METADATA, VERSION_PATH, PathLike, TreePath
from jax_te.checkpoints.stored_scales import Origin
from jax_te.recipes import DelayedScaling

RECORD_PATH = ("jax-te",)  # in a run: the bytes of a JSON object with checksums, scales' origins and the architecture

Origins = Mapping[TreePath, Origin]  # by the path of a scale: the settings that it was made for
Array = jax.Array | np.ndarray
Leaf = Array | jax.ShapeDtypeStruct | float  # the value of a variable, which is abstract in a target to restore into


def _flat(tree: object, path: TreePath = ()) -> Iterator[tuple[TreePath, Any]]:
    if not isinstance(tree, Mapping):
        yield path, tree
        return
    for name, branch in tree.items():
        yield from _flat(branch, (*path, name))


def _is_key(value: Leaf) -> bool:
    return hasattr(value, "dtype") and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def stored_type(value: Leaf) -> jax.ShapeDtypeStruct:
    """The shape and dtype in which `value` is stored."""
    if _is_key(value):
        return jax.eval_shape(jax.random.key_data, value)
    if not hasattr(value, "dtype"):
        value = np.asarray(value)
    return jax.ShapeDtypeStruct(np.shape(value), value.dtype)  # type: ignore[arg-type]


def write(
    folder: PathLike,
    step: int,
    leaves: Mapping[TreePath, Array],
    origins: Origins,
    architecture: Mapping[str, object],
    keep: int | None,
) -> None:
    """Add a step to the run in `folder`. It appears whole or not at all, and only then are older ones removed."""
    run = run_folders.absolute(folder)
    is_first = jax.process_index() == 0
    run_folders.check_next(run, step)

    arrays = {path: _storable(value) for path, value in leaves.items()}
    record = {
        "arrays": [[path, *_signature(array), checksums.of_array(array)] for path, array in arrays.items()],
        "origins": list(origins.items()),
        "architecture": architecture,
        "step": step,  # for a folder that is renamed or linked to, as "best"
    }
    arrays[VERSION_PATH] = stored_format.version_leaf()
    arrays[RECORD_PATH] = np.frombuffer(stored_format.with_checksum(record), np.uint8)
    # Orbax's manager is not used, because its clearing up takes other people's folders for checkpoints.
    ocp.multihost.sync_global_processes(f"jax_te:checked:{step}")
    if is_first:
        run_folders.remove_unfinished(run, step)
    ocp.multihost.sync_global_processes(f"jax_te:cleared:{step}")
    with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
        tree = ocp.args.PyTreeSave(stored_format.nested(arrays))
        checkpointer.save(run / str(step), args=ocp.args.Composite(**{ITEM: tree}))
    if is_first and keep is not None:
        run_folders.remove_old(run, keep)
    ocp.multihost.sync_global_processes(f"jax_te:saved:{step}")


def _storable(value: Array) -> Array:
    if _is_key(value):
        value = jax.random.key_data(value)  # type: ignore[arg-type]
    if not isinstance(value, jax.Array):
        return np.asarray(value)
    # Orbax takes an array that each process holds for itself, such as a step count, only as NumPy's.
    is_in_each_process = jax.process_count() > 1 and value.is_fully_addressable
    return np.asarray(value) if is_in_each_process else value


def _signature(array: Array) -> list[list[int] | str]:
    return [list(array.shape), np.dtype(array.dtype).name]


class _Refusal(ValueError):
    """An error that already names the checkpoint and the fix."""


class Stored:
    """One checkpoint: a step of a run, by default the latest, or a converted checkpoint.

    Attributes:
      step: Its number, from its folder's name or else as it was saved; 0 for a converted checkpoint.
      types: The shape and dtype of each array, by path.
      origins: What it says of the recipes that its scales were made for.
      architecture: The settings of the saved layers, by name. Not every release has stored them.
    """

    def __init__(self, source: PathLike, step: int | None = None) -> None:
        folder = run_folders.absolute(source)
        steps = finished_steps(folder)
        if step is not None and step not in steps:
            raise FileNotFoundError(f"{folder} has no step {step}; it has {steps or 'none'}.")
        if steps:
            folder /= str(steps[-1] if step is None else step)
        in_run = bool(steps) or (folder / ITEM).is_dir()
        self.step = int(folder.name) if in_run and folder.name.isdecimal() else 0
        self.folder = folder / ITEM if in_run else folder
        self.is_converted = self.folder.is_dir() and (self.folder / MANIFEST).exists()
        self._advice = RECONVERT if self.is_converted else "Copy the whole folder again."
        earlier = [number for number in steps if number < self.step]
        if earlier:
            self._advice += f" Or restore step={earlier[-1]}, and move {folder} away before the next save."
        if not self.folder.is_dir() or not (self.folder / TREE_METADATA).exists():
            advice = f" Its {TREE_METADATA} is missing. {self._advice}" if in_run or self.is_converted else ""
            raise FileNotFoundError(f"There is no finished checkpoint in {folder}.{advice}")
        self.origins: Origins = {}
        self.architecture: Mapping[str, object] = {}
        self._array_checksums: dict[TreePath, int] = {}
        self._file_checksums: dict[str, dict[str, Any]] = {}  # by the folder of an array
        with self._reading():
            if self.is_converted:
                self._open_manifest()
            self._open_tree()

    def read(self, targets: Mapping[TreePath, Leaf]) -> dict[TreePath, Any]:
        """The arrays at these paths, each with the type and the sharding of its target, which may be abstract."""
        arguments = {path: _restore_arguments(target) for path, target in targets.items()}
        with self._reading():
            for path in targets if self._file_checksums else ():
                self._check_files(".".join(path))
            values = self._restore(arguments)
        for path, target in targets.items():
            value = _placed(target, values[path])
            if self._array_checksums and checksums.of_array(value) != self._array_checksums[path]:
                raise self._damaged(f"{'.'.join(path)} does not match its checksum")
            values[path] = _typed(target, value)
        return {path: values[path] for path in targets}

    def _damaged(self, how: str) -> ValueError:
        return _Refusal(f"{self.folder} is damaged: {how}. {self._advice}")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (_Refusal, PermissionError, MemoryError, jax.errors.JaxRuntimeError):
            raise
        except Exception as error:  # Orbax raises every type, Exception itself included
            detail = f"{type(error).__name__}: {str(error.__cause__ or error)[:300]}"
            message = f"{self.folder} cannot be read, and may be damaged or incomplete ({detail}). {self._advice}"
            raise ValueError(message) from error

    def _restore(self, arguments: Mapping[TreePath, ocp.RestoreArgs]) -> dict[TreePath, Any]:
        tree = stored_format.nested(arguments)
        if not tree:
            return {}
        request = ocp.args.PyTreeRestore(jax.tree.map(lambda _: 0, tree), tree, partial_restore=True)
        with ocp.PyTreeCheckpointer() as checkpointer:
            values = dict(_flat(checkpointer.restore(self.folder, request)))
        for path in arguments:
            if not isinstance(values.get(path), np.ndarray | np.generic | jax.Array):
                raise self._damaged(f"it lacks {'.'.join(path)}")
        return values

    def _open_tree(self) -> None:
        # The checkpointer's own method would log a warning about a file that only the step's folder has.
        with contextlib.closing(ocp.PyTreeCheckpointHandler()) as handler:
            self.types = dict(_flat(handler.metadata(self.folder).tree))
        own = [path for path in (VERSION_PATH, RECORD_PATH) if self.types.pop(path, None) is not None]
        if not own and not self.is_converted:
            raise _Refusal(
                f"{self.folder} is an Orbax checkpoint that jax-te did not write. Restore it with Orbax, as it was "
                "saved, and convert the model afterwards."
            )
        if VERSION_PATH not in own:
            raise self._damaged("it lacks its format version")
        for path, kind in self.types.items():
            if getattr(kind, "shape", None) is None or getattr(kind, "dtype", None) is None:
                raise self._damaged(f"it lacks {'.'.join(path)}")
        values = self._restore({path: ocp.RestoreArgs(restore_type=np.ndarray) for path in own})
        version = int(values[VERSION_PATH])
        stored_format.check_version(version, self.folder, _Refusal)
        if RECORD_PATH in own:
            self._open_record(json.loads(values[RECORD_PATH].tobytes()))
        elif version > 1 and not self._file_checksums:
            raise self._damaged(f"its checksums are missing, which a converted checkpoint keeps in {MANIFEST}")

    def _open_record(self, record: dict[str, Any]) -> None:
        if not stored_format.is_intact(record):
            raise self._damaged("its list of arrays does not match its checksum")
        saved = {tuple(path): signature for path, *signature, _ in record["arrays"]}
        found = {path: _signature(kind) for path, kind in self.types.items()}
        changed = [path for path in saved | found if saved.get(path) != found.get(path)]
        if changed:
            raise self._damaged(f"{'.'.join(changed[0])} is missing, or is not the array that was saved")
        self._array_checksums = {tuple(path): checksum for path, *_, checksum in record["arrays"]}
        self.origins = {tuple(path): origin for path, origin in record["origins"]}
        self.architecture = record.get("architecture", {})
        self.step = self.step or record.get("step", 0)

    def _open_manifest(self) -> None:
        manifest = json.loads((self.folder / MANIFEST).read_bytes())
        stored_format.check_manifest(manifest, self.folder / MANIFEST, _Refusal)
        for name, pieces in manifest.get("files", {}).items():
            self._file_checksums.setdefault(name.rpartition("/")[0], {})[name] = pieces
        if self._file_checksums:
            self._check_files("")
            self._check_files(*VERSION_PATH)
        self.origins = dict(_converted_origins(manifest))

    def _check_files(self, folder: str) -> None:
        for name, pieces in self._file_checksums[folder].items():
            if not checksums.file_matches(self.folder / name, pieces):
                raise self._damaged(f"{name} does not match its checksum")


def _converted_origins(manifest: Mapping[str, Any]) -> Iterator[tuple[TreePath, dict[str, Any]]]:
    stores_margin = tuple(manifest["te_versions"][1]) >= (2, 0)
    for entry in (entry for entry in manifest["entries"].values() if "scale" in entry):
        stated = manifest["stated_recipe"] or {}
        fields = entry["recipe"] or (stated if stated.get("class") == "DelayedScaling" else {})
        origin = {name: fields[name] for name in ("fp8_format", "margin") if name in fields}
        if not stores_margin:
            origin.pop("margin", None)
        if entry["kind"] != "attention":
            DelayedScaling(**origin)  # raises on values that no recipe has
        for place in entry["scale"]:
            yield tuple(place["file"].partition("/")[0].split(".")), origin | {"pending": entry["pending"]}


def _restore_arguments(target: Leaf) -> ocp.RestoreArgs:
    """They ask for the stored dtype, since that is what the checksum is of."""
    sharding = getattr(target, "sharding", None)
    if not isinstance(sharding, NamedSharding) or sharding.mesh.empty:
        return ocp.RestoreArgs(restore_type=np.ndarray)
    if isinstance(sharding.mesh, AbstractMesh):
        if jax.sharding.get_mesh().empty:
            raise ValueError("This abstract model is sharded over a mesh without devices. Restore under jax.set_mesh.")
        sharding = sharding.update(mesh=jax.sharding.get_mesh())
    return ocp.ArrayRestoreArgs(sharding=sharding)


def _placed(target: Leaf, value: Array) -> Array:
    """A stored array on the devices of its target, or on the host if the target is there."""
    if isinstance(value, jax.Array):
        return value
    if not isinstance(target, jax.Array | jax.ShapeDtypeStruct):
        return np.asarray(value)
    # An array that was free to follow the others of a computation to their devices has to stay so.
    placed = getattr(target, "committed", not isinstance(target.sharding, NamedSharding | None))
    return jax.device_put(value, target.sharding) if placed else jnp.asarray(value)


def _typed(target: Leaf, value: Array) -> Leaf:
    """A stored array as what its target is: a random key, an array of the target's type, or a Python number."""
    if _is_key(target):
        return jax.random.wrap_key_data(value, dtype=target.dtype)  # type: ignore[union-attr, arg-type]
    dtype = stored_type(target).dtype
    if value.dtype != dtype:
        value = value.astype(dtype)
    if isinstance(target, jax.Array | jax.ShapeDtypeStruct | np.ndarray):
        return value
    return type(target)(value)
