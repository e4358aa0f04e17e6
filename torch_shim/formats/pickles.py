"""Pickles as plain data.

`parse` follows a pickle's opcodes without importing or calling anything: a class or function becomes a `Global` and a
call becomes a `Reduce`. `serialize` does the reverse, so it can write objects whose classes are not installed.
"""

import dataclasses
import io
import pickle
import pickletools
import struct
from typing import Any

from torch_shim.errors import MAX_METADATA_BYTES, MAX_OBJECTS, CheckpointError


@dataclasses.dataclass(frozen=True)
class Global:
    """A class or function, by its dotted name."""

    name: str


@dataclasses.dataclass(eq=False, repr=False)
class Reduce:
    """`function(*args)`, or with `new` a bare instance, and what the pickle then puts into it."""

    function: Any
    args: tuple[Any, ...] = ()
    state: Any = None
    new: bool = False
    items: list[tuple[Any, Any]] = dataclasses.field(default_factory=list)
    elements: list[Any] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False, repr=False)
class Persistent:
    """A reference to data outside the pickle."""

    id: Any


_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = {
    op.name
    for op in pickletools.opcodes
    if op.arg and not op.stack_before and op.stack_after != [pickletools.anyobject]
} - {"PROTO", "FRAME", "PUT", "BINPUT", "LONG_BINPUT"}


def parse(stream: io.BytesIO) -> Any:
    """The next pickle in `stream`. Dictionaries and sets come back as `Reduce`s, so that no key is hashed yet."""
    stack: list[Any] = []
    below_marks: list[list[Any]] = []
    memo: dict[int, Any] = {}
    start = stream.tell()
    arg: Any
    for count, (opcode, arg, position) in enumerate(pickletools.genops(stream)):
        if count > MAX_OBJECTS or (position or 0) - start > MAX_METADATA_BYTES:
            raise CheckpointError(f"a pickle is over the limit of {MAX_OBJECTS} objects or {MAX_METADATA_BYTES} bytes.")
        name = opcode.name
        marked = []
        if pickletools.markobject in opcode.stack_before:
            marked = stack
            stack = below_marks.pop()
        if name in _LITERALS:
            stack.append(bytes(arg) if isinstance(arg, bytearray) else arg)
        elif name in _CONSTANTS:
            stack.append(_CONSTANTS[name])
        elif name in ("BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE"):
            memo[len(memo) if arg is None else arg] = stack[-1]
        elif name in ("BINGET", "LONG_BINGET", "GET"):
            stack.append(memo[arg])
        elif name == "MARK":
            below_marks.append(stack)
            stack = []
        elif name == "STOP":
            return stack.pop()
        else:
            _construct(name, arg, stack, marked)
    raise EOFError("the pickle has no end")


def _construct(name: str, arg: Any, stack: list[Any], marked: list[Any]) -> None:
    def pop(count: int) -> list[Any]:
        return [stack.pop() for _ in range(count)][::-1]

    match name:
        case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
            stack.append(tuple(marked if name == "TUPLE" else pop(int(name[-1]))))
        case "FROZENSET":  # it may be a dictionary's key
            stack.append(tuple(marked))
        case "EMPTY_LIST" | "LIST" | "EMPTY_SET":
            stack.append(marked)
        case "EMPTY_DICT" | "DICT":
            stack.append(Reduce(Global("builtins.dict"), items=list(zip(marked[::2], marked[1::2], strict=True))))
        case "APPEND" | "APPENDS" | "ADDITEMS":
            added = pop(1) if name == "APPEND" else marked
            (stack[-1] if isinstance(stack[-1], list) else stack[-1].elements).extend(added)
        case "SETITEM" | "SETITEMS":
            added = pop(2) if name == "SETITEM" else marked
            stack[-1].items.extend(zip(added[::2], added[1::2], strict=True))
        case "GLOBAL" | "STACK_GLOBAL":
            module, attribute = arg.split(" ") if name == "GLOBAL" else pop(2)
            stack.append(Global(".".join(("builtins" if module == "__builtin__" else module, attribute))))
        case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
            function, args, *_ = pop(3 if name == "NEWOBJ_EX" else 2)
            if not isinstance(args, tuple):
                raise TypeError("the arguments of a call are not a tuple")
            stack.append(Reduce(function, args, new=name != "REDUCE"))
        case "BUILD":
            (state,) = pop(1)
            if not isinstance(stack[-1], Reduce):
                raise TypeError("state is given to something that is not an object")
            stack[-1].state = state
        case "BINPERSID":
            stack.append(Persistent(stack.pop()))
        case "DUP":
            stack.append(stack[-1])
        case "POP":
            stack.pop()
        case "PROTO" | "FRAME" | "POP_MARK":
            pass
        case _:
            raise ValueError(f"the pickle opcode {name} has no place in a checkpoint")


def serialize(value: Any, protocol: int = 2) -> bytes:
    """A pickle of plain data, `Global`s, `Reduce`s and `Persistent`s. Equal values give equal bytes.

    Bytes need protocol 3. torch's weights-only loader wants protocol 2.
    """
    return pickle.PROTO + bytes([protocol]) + _opcodes(value) + pickle.STOP


def _opcodes(value: Any) -> bytes:
    def several(values: Any) -> bytes:
        return pickle.MARK + b"".join(map(_opcodes, values))

    match value:
        case None:
            return pickle.NONE
        case bool():
            return pickle.NEWTRUE if value else pickle.NEWFALSE
        case int() if abs(value) < 2**31:
            return pickle.BININT + struct.pack("<i", value)
        case int():
            size = value.bit_length() // 8 + 1
            return pickle.LONG1 + bytes([size]) + value.to_bytes(size, "little", signed=True)
        case float():
            return pickle.BINFLOAT + struct.pack(">d", value)
        case str():
            return pickle.BINUNICODE + struct.pack("<I", len(value.encode())) + value.encode()
        case bytes():
            return pickle.BINBYTES + struct.pack("<I", len(value)) + value
        case tuple():
            return several(value) + pickle.TUPLE
        case list():
            return pickle.EMPTY_LIST + several(value) + pickle.APPENDS
        case dict():
            return pickle.EMPTY_DICT + several(part for item in value.items() for part in item) + pickle.SETITEMS
        case Global():
            module, _, attribute = value.name.rpartition(".")
            return pickle.GLOBAL + f"{module}\n{attribute}\n".encode()
        case Persistent():
            return _opcodes(value.id) + pickle.BINPERSID
        case Reduce():
            made = _opcodes(value.function) + _opcodes(value.args) + (pickle.NEWOBJ if value.new else pickle.REDUCE)
            return made if value.state is None else made + _opcodes(value.state) + pickle.BUILD
    raise TypeError(f"A {type(value).__name__} cannot be written into a checkpoint.")
