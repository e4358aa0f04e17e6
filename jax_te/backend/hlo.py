"""A reader for the text of a compiled XLA program: just enough to find its products, kernels and collectives."""

import dataclasses
import math
import re
from collections.abc import Iterator

BLOCK_SCALED_DOT = "__cudnn$blockScaledDot"
_COMPUTATION = re.compile(r"(?:ENTRY )?%?([\w.\-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.\-]+) = (.*?) ([a-z][\w\-]*)\((.*?)\)(?:, (.*))?$")
_ARRAY = re.compile(r"(\w+)\[([\d,]*)\]")
_CONTROL_FLOW = ("while", "conditional", "call")
_CALLED = re.compile(r"\b(?:calls|body|true_computation|false_computation|branch_computations)=(\{[^}]*|[^, ]*)")
_START_OF_A_BODY = re.compile(r"/while/body|/cond/branch_\d+_fun")  # in an operation's name
_TYPE_NAMES = {
    "f4": "float4_",
    "f8": "float8_",
    r"f(?=\d)": "float",
    "bf": "bfloat",
    r"s(?=\d)": "int",
    r"u(?=\d)": "uint",
    "pred": "bool",
}


@dataclasses.dataclass(eq=False)
class Instruction:
    """`dtype` and `shape` are those of its first result. `caller` is the fusion, loop or branch that holds it."""

    opcode: str
    operands: list["Instruction"]
    attributes: str = dataclasses.field(repr=False)
    results: list[tuple[str, tuple[int, ...]]] = dataclasses.field(repr=False)
    caller: "Instruction | None" = None

    @property
    def dtype(self) -> str:
        return self.results[0][0]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.results[0][1]

    def find(self, pattern: str) -> str:
        """The pattern's group in the attributes, or nothing."""
        match = re.search(pattern, self.attributes)
        return match[1] if match else ""

    @property
    def op_name(self) -> str:
        return self.find(r'op_name="([^"]*)"')

    @property
    def target(self) -> str:
        return self.find(r'custom_call_target="([^"]*)"')

    @property
    def fusion(self) -> "Instruction | None":
        return self.caller if self.caller is not None and self.caller.opcode not in _CONTROL_FLOW else None

    @property
    def scopes(self) -> str:
        """The names of the scopes in which it was traced, joined by slashes.

        XLA gives equal bodies of different loops or branches the names of the first, so their own caller says where
        they stand.
        """
        name = self.op_name.split(";")[0]
        if self.fusion and not name:
            return self.fusion.scopes
        holder = self.fusion.caller if self.fusion else self.caller
        if holder is None or not holder.op_name:
            return name
        if name.startswith(holder.op_name):
            return holder.scopes + name.removeprefix(holder.op_name)
        *outside, inside = _START_OF_A_BODY.split(name)
        return holder.scopes + inside if outside else name  # otherwise XLA has moved it in

    @property
    def called(self) -> list[str]:
        """The names of the computations that it runs, apart from a loop's condition and a reduction's arithmetic."""
        listed = self.find(r"to_apply=(\S*)") if self.opcode == "call" else " ".join(_CALLED.findall(self.attributes))
        return re.findall(r"[\w.\-]+", listed)

    @property
    def repeats(self) -> int:
        """How often it runs, as far as the loops around it say."""
        if self.caller is None:
            return 1
        return self.caller.repeats * int(self.caller.find(r'"known_trip_count":\{"n":"(\d+)"') or 1)

    def exchanged(self) -> list[tuple[str, tuple[int, ...]]]:
        """The arrays of a collective, on one device: those that it gathers, or else those that it is given."""
        given = [operand.results[0] for operand in self.operands]
        if self.opcode.startswith("all-gather"):
            return self.results[len(given) :] if self.opcode.endswith("-start") else self.results
        return given[:1] if self.opcode.startswith("ragged") else given

    def product_shape(self) -> tuple[int, ...]:
        """`(batch, M, N, K)` of a dot or a library's call, without `batch` if there is none."""
        left, right = self.operands[0].shape, self.operands[1].shape

        def size(kind: str) -> int:
            axes = self.find(rf'lhs_{kind}_dim\w*"?[=:][\[{{]([^\]}}]*)')
            return math.prod(left[int(axis)] for axis in re.findall(r"\d+", axes))

        if self.target == BLOCK_SCALED_DOT:  # it names no axes
            batch, depth = math.prod(left[:-2]), left[-1]
        else:
            batch, depth = size("batch"), size("contracting")
        rows, columns = (math.prod(shape) // max(batch * depth, 1) for shape in (left, right))
        return (rows, columns, depth) if batch == 1 else (batch, rows, columns, depth)


def _array(dtype: str, sizes: str) -> tuple[str, tuple[int, ...]]:
    for short, name in _TYPE_NAMES.items():
        dtype = re.sub(f"^{short}", name, dtype)
    return dtype, tuple(int(size) for size in sizes.split(",") if size)


def instructions(text: str) -> Iterator[Instruction]:
    """Every instruction of the program, fused ones included."""
    computations: dict[str, dict[str, Instruction]] = {}
    current: dict[str, Instruction] = {}
    for line in text.splitlines():
        if match := _COMPUTATION.match(line):
            current = computations[match[1]] = {}
        elif match := _INSTRUCTION.match(line):
            name, result, opcode, operands, attributes = match.groups("")
            results = [_array(*each) for each in _ARRAY.findall(result)] or [("", ())]
            instruction = current[name] = Instruction(
                opcode,
                [current[operand] for operand in re.findall(r"%([\w.\-]+)", operands) if operand in current],
                attributes,
                results,
            )
            for called in instruction.called:
                for inner in computations.get(called, {}).values():
                    inner.caller = instruction
    for computation in computations.values():
        yield from computation.values()
