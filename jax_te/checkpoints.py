"""The stored format, for training runs and for converted checkpoints alike: an Orbax tree that holds its version."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from jax.sharding import AbstractMesh, NamedSharding

FORMAT_VERSION = 1
VERSION_PATH = ("format_version",)
MANIFEST = "jax_te.json"  # only beside a converted checkpoint, whose arrays it ties to Transformer Engine's keys
_ITEM = "default"  # where Orbax's manager puts the tree within a step's folder

PathLike = str | os.PathLike[str]
TreePath = tuple[str, ...]


def version_leaf() -> np.ndarray:
    return np.array(FORMAT_VERSION, np.int32)


def check_version(version: Any, source: Any, error: type[ValueError] = ValueError) -> None:
    if version != FORMAT_VERSION:
        raise error(f"{source} has format version {version}; this release reads {FORMAT_VERSION}. Upgrade jax-te.")


def nested(leaves: Mapping[TreePath, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for path, leaf in leaves.items():
        branch = tree
        for name in path[:-1]:
            branch = branch.setdefault(name, {})
        branch[path[-1]] = leaf
    return tree


def _flat(tree: Any, path: TreePath = ()) -> Iterator[tuple[TreePath, Any]]:
    if not isinstance(tree, Mapping):
        yield path, tree
        return
    for name, branch in tree.items():
        yield from _flat(branch, (*path, name))


def _absolute(folder: PathLike) -> epath.Path:
    name = os.fspath(folder)
    return epath.Path(name if "://" in name else os.path.abspath(os.path.expanduser(name)))


def finished_steps(folder: PathLike) -> list[int]:
    run = _absolute(folder)
    return sorted(found.step for found in ocp.step.standard_name_format().find_all(run)) if run.is_dir() else []


def _is_key(value: Any) -> bool:
    return hasattr(value, "dtype") and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def stored_type(value: Any) -> Any:
    """Something with the shape and dtype in which `value` is stored."""
    if _is_key(value):
        return jax.eval_shape(jax.random.key_data, value)
    return value if hasattr(value, "dtype") else np.asarray(value)


def write(folder: PathLike, step: int, leaves: Mapping[TreePath, Any], keep: int | None) -> None:
    """Add a step to the run in `folder`. It appears whole or not at all, and only then are older ones removed."""
    folder = _absolute(folder)
    if (steps := finished_steps(folder)) and steps[-1] >= step:
        raise FileExistsError(
            f"{folder} already holds step {steps[-1]}, so step {step} would not be its latest. Resume from that step, "
            "or save to another folder."
        )

    def storable(value: Any) -> Any:
        value = jax.random.key_data(value) if _is_key(value) else value
        # Orbax takes an array that each process holds for itself, such as a step count, only as NumPy's.
        shared = isinstance(value, jax.Array) and not (jax.process_count() > 1 and value.is_fully_addressable)
        return value if shared else np.asarray(value)

    tree = nested({VERSION_PATH: version_leaf()} | {path: storable(value) for path, value in leaves.items()})
    options = ocp.CheckpointManagerOptions(
        max_to_keep=keep, cleanup_tmp_directories=True, enable_async_checkpointing=False
    )
    with ocp.CheckpointManager(folder, options=options) as manager:
        manager.save(step, args=ocp.args.PyTreeSave(tree), force=True)


def is_run(folder: PathLike) -> bool:
    """Whether `write` made this folder, or this is one of its steps."""
    steps = ("", *map(str, finished_steps(folder)))
    return any((_absolute(folder) / step / _ITEM / "_METADATA").exists() for step in steps)


class Stored:
    """One checkpoint: a step of a run, by default the latest, or a converted checkpoint.

    Attributes:
      step: Its number; 0 for a converted checkpoint.
      types: The shape and dtype of each array, by path.
    """

    def __init__(self, source: PathLike, step: int | None = None) -> None:
        folder = _absolute(source)
        steps = finished_steps(folder)
        if step is not None and step not in steps:
            raise FileNotFoundError(f"{folder} has no step {step}; it has {steps or 'none'}.")
        if steps:
            folder /= str(steps[-1] if step is None else step)
        in_run = (folder / _ITEM).is_dir()
        self.step = int(folder.name) if in_run and folder.name.isdecimal() else 0
        self.folder = folder / _ITEM if in_run else folder
        if not self.folder.is_dir() or not (self.folder / "_METADATA").exists():
            raise FileNotFoundError(f"There is no finished checkpoint in {folder}.")
        with ocp.PyTreeCheckpointer() as checkpointer:
            self.types = dict(_flat(checkpointer.metadata(self.folder).item_metadata.tree))
        if self.types.pop(VERSION_PATH, None) is None:
            raise ValueError(
                f"{folder} is an Orbax checkpoint that jax-te did not write. Restore it with Orbax, as it was saved, "
                "and convert the model afterwards."
            )
        check_version(self.read({VERSION_PATH: version_leaf()})[VERSION_PATH], folder)

    @property
    def is_converted(self) -> bool:
        return (self.folder / MANIFEST).exists()

    def read(self, targets: Mapping[TreePath, Any]) -> dict[TreePath, Any]:
        """The arrays at these paths, each with the type and the sharding of its target, which may be abstract."""
        arguments = nested({path: _restore_arguments(target) for path, target in targets.items()})
        request = ocp.args.PyTreeRestore(jax.tree.map(lambda _: 0, arguments), arguments, partial_restore=True)
        with ocp.PyTreeCheckpointer() as checkpointer:
            values = dict(_flat(checkpointer.restore(self.folder, request)))
        return {path: _like(targets[path], values[path]) for path in targets}


def _restore_arguments(target: Any) -> ocp.RestoreArgs:
    sharding, dtype = getattr(target, "sharding", None), stored_type(target).dtype
    if not isinstance(sharding, NamedSharding) or sharding.mesh.empty:
        return ocp.RestoreArgs(restore_type=np.ndarray, dtype=dtype)
    if isinstance(sharding.mesh, AbstractMesh):
        if jax.sharding.get_mesh().empty:
            raise ValueError("This abstract model is sharded over a mesh without devices. Restore under jax.set_mesh.")
        sharding = sharding.update(mesh=jax.sharding.get_mesh())
    return ocp.ArrayRestoreArgs(sharding=sharding, dtype=dtype)


def _like(target: Any, value: Any) -> Any:
    if not isinstance(target, jax.Array | jax.ShapeDtypeStruct):
        return np.asarray(value) if isinstance(target, np.ndarray) else type(target)(value)
    if not isinstance(value, jax.Array):
        # An array that was free to follow the others of a computation to their devices has to stay so.
        placed = getattr(target, "committed", not isinstance(target.sharding, NamedSharding | None))
        value = jax.device_put(value, target.sharding) if placed else jnp.asarray(value)
    dtype: Any = target.dtype
    return jax.random.wrap_key_data(value, dtype=dtype) if _is_key(target) else value
