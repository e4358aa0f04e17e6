"""The allow-list: inert stand-ins for the classes that checkpoints name. Everything else becomes `Unlisted`."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping

from torch_shim.errors import MAX_NESTING, MAX_OBJECTS, CheckpointError
from torch_shim.formats.files import Saved
from torch_shim.formats.pickles import Global, Persistent, Reduce
from torch_shim.formats.tensors import DTYPES

TE_RECIPES = "transformer_engine.common.recipe"
_DCP = "torch.distributed.checkpoint"

_RECORDS = {
    *(f"{TE_RECIPES}.{name}" for name in ("DelayedScaling", "Float8CurrentScaling", "Float8BlockScaling")),
    *(f"{TE_RECIPES}.{name}" for name in ("MXFP8BlockScaling", "NVFP4BlockScaling", "CustomRecipe")),
    *(f"{TE_RECIPES}.{name}" for name in ("Format", "_FormatHelper", "MMParams", "QParams")),
    "megatron.core.extensions.transformer_engine.TEDelayedScaling",
    "transformer_engine_extensions.DType",
    "transformer_engine_torch.DType",
    "transformer_engine.pytorch.constants.DType",
    "argparse.Namespace",
    "types.SimpleNamespace",
    *(f"{_DCP}.metadata.{name}" for name in ("Metadata", "MetadataIndex", "TensorProperties")),
    *(f"{_DCP}.metadata.{kind}StorageMetadata" for kind in ("Tensor", "Bytes", "Chunk")),
    f"{_DCP}.filesystem._StorageInfo",
}
_TORCH_DTYPES = {f"torch.{name}": dtype for name, dtype in DTYPES.items()}
_DICTIONARIES = {"builtins.dict", "collections.OrderedDict", "collections.defaultdict"}

Builder = Callable[..., Saved]


@dataclasses.dataclass(eq=False, repr=False)
class Record:
    """An instance of a listed class, as its class's short name, its constructor's arguments and its state."""

    name: str
    args: tuple[Saved, ...]
    state: Saved

    @property
    def fields(self) -> dict[str, Saved]:
        return self.state if isinstance(self.state, dict) else {}

    def __repr__(self) -> str:
        return f"<{self.name}>"


@dataclasses.dataclass(frozen=True)
class Unlisted:
    """An object that the allow-list lacks. Only its name is kept."""

    name: str


def listed(value: Saved, place: object) -> Saved:
    """`value`, unless the allow-list lacks it."""
    if isinstance(value, Unlisted):
        raise CheckpointError(
            f"{place} holds {value.name}, which is not on the list of types that are safe and supported. "
            "Save it again as plain tensors in a state dict."
        )
    return value


def resolve(parsed: object, builders: Mapping[str, Builder], storage: Builder | None = None) -> Saved:
    """Turn a parsed pickle into data, within the limits on size and nesting.

    Args:
      builders: Our own functions that stand in for further names, or under `<package>.*` for its tensor subclasses.
      storage: Makes the object that a persistent id refers to.
    """
    return _Resolver(builders, storage).visit(parsed, 0)


def unlisted_in(value: object) -> Iterator[str]:
    """The names of the unlisted objects anywhere in resolved data."""
    if isinstance(value, Unlisted):
        yield value.name
    elif isinstance(value, Record):
        yield from unlisted_in([value.args, value.state])
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from unlisted_in(item)


class _Resolver:
    def __init__(self, builders: Mapping[str, Builder], storage: Builder | None) -> None:
        self.builders = builders
        self.storage = storage
        self.done: dict[int, tuple[Saved, int, int]] = {}  # by id: the result, its expanded size and its height
        self.objects = 0  # so far, counting one for each reference
        self.deepest = 0  # the deepest level within the node that is being built

    def visit(self, node: object, depth: int) -> Saved:
        if not isinstance(node, tuple | list | Reduce | Persistent):
            self.objects += 1
            return _TORCH_DTYPES.get(node.name, Unlisted(node.name)) if isinstance(node, Global) else node
        self.check(depth)
        if id(node) in self.done:
            result, size, height = self.done[id(node)]
            self.objects += size
        else:
            objects_before = self.objects
            deepest_outside = self.deepest
            self.objects += 1
            self.deepest = depth
            result = self.build(node, depth + 1)
            height = self.deepest - depth
            self.deepest = deepest_outside
            self.done[id(node)] = result, self.objects - objects_before, height
        self.deepest = max(self.deepest, depth + height)
        self.check(depth + height)
        return result

    def check(self, depth: int) -> None:
        if depth > MAX_NESTING:
            raise CheckpointError(f"a pickle is nested deeper than the limit of {MAX_NESTING} levels.")
        if self.objects > MAX_OBJECTS:
            raise CheckpointError(f"a pickle expands to more than the limit of {MAX_OBJECTS} objects.")

    def build(self, node: tuple[Saved, ...] | list[Saved] | Reduce | Persistent, depth: int) -> Saved:
        if isinstance(node, tuple | list):
            return type(node)(self.visit(item, depth) for item in node)
        if isinstance(node, Persistent):
            return self.storage(*self.visit(node.id, depth)) if self.storage else Unlisted("a persistent id")
        name = _dotted_name(node.function)
        if name in _DICTIONARIES:
            # Python 2 gave an OrderedDict its items as an argument.
            given = node.args[0] if node.args and isinstance(node.args[0], list) else []
            return {self.visit(key, depth): self.visit(value, depth) for key, value in [*given, *node.items]}
        if name in _RECORDS:
            return Record(name.rpartition(".")[2], self.visit(node.args, depth), self.visit(node.state, depth))
        if name in self.builders:
            return self.builders[name](*self.visit(node.args, depth))
        match name, node.args:
            case "torch.Size", (tuple() as sizes,):
                return self.visit(sizes, depth)
            case "_codecs.encode", (str() as text, "latin1"):  # how protocol 2 spells bytes
                return text.encode("latin1")
            case "builtins.bytes", ():
                return b""
            case "_io.BytesIO", _:
                return self.visit(node.state[0], depth)
            case "torch._tensor._rebuild_from_type_v2", (function, Global("torch.Tensor"), tuple() as args, _):
                return self.build(Reduce(function, args), depth + 1)  # a plain tensor with attributes set on it
            case "torch._tensor._rebuild_from_type_v2", (_, Global() as subclass, args, state):
                if build := self.builders.get(f"{subclass.name.partition('.')[0]}.*"):
                    return build(subclass.name, self.visit(args, depth), self.visit(state, depth))
                return Unlisted(subclass.name)
            case "builtins.getattr", (Global() as owner, str() as member) if owner.name == f"{TE_RECIPES}.Format":
                return member  # some Python versions pickle an enum by name
        return Unlisted(name)


def _dotted_name(function: object) -> str:
    match function:
        case Global():
            return function.name
        case Reduce(Global("builtins.getattr"), (Global() as owner, str() as method)):
            return f"{owner.name}.{method}"
    return "the result of a call"
