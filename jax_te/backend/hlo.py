"""A reader for the text of a compiled XLA program: just enough to find its products and kernels."""

import dataclasses
import math
import re
from collections.abc import Iterator

_COMPUTATION = re.compile(r"(?:ENTRY )?%?([\w.\-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.\-]+) = (.*?) ([a-z][\w\-]*)\((.*?)\)(?:, (.*))?$")
_ARRAY = re.compile(r"(\w+)\[([\d,]*)\]")
_TYPE_NAMES = {"f64": "float64", "f32": "float32", "f16": "float16", "bf16": "bfloat16"}


@dataclasses.dataclass(eq=False)
class Instruction:
    """`dtype` and `shape` are those of its first result. `caller` is the fusion or loop that it is part of."""

    opcode: str
    dtype: str
    shape: tuple[int, ...]
    operands: list["Instruction"]
    attributes: str = dataclasses.field(repr=False)
    caller: "Instruction | None" = None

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

    def product_shape(self) -> tuple[int, ...]:
        """`(batch, M, N, K)` of a dot or a cuBLAS call, without `batch` if there is none."""
        left, right = self.operands[0].shape, self.operands[1].shape

        def size(kind: str) -> int:
            axes = self.find(rf'lhs_{kind}_dim\w*"?[=:][\[{{]([^\]}}]*)')
            return math.prod(left[int(axis)] for axis in re.findall(r"\d+", axes))

        batch, depth = size("batch"), size("contracting")
        rows, columns = (math.prod(shape) // max(batch * depth, 1) for shape in (left, right))
        return (rows, columns, depth) if batch == 1 else (batch, rows, columns, depth)


def instructions(text: str) -> Iterator[Instruction]:
    """Every instruction of the program, fused ones included."""
    computations: dict[str, dict[str, Instruction]] = {}
    current: dict[str, Instruction] = {}
    for line in text.splitlines():
        if match := _COMPUTATION.match(line):
            current = computations[match[1]] = {}
        elif match := _INSTRUCTION.match(line):
            name, result, opcode, operands, attributes = match.groups("")
            dtype, sizes = next(iter(_ARRAY.findall(result)), ("", ""))
            instruction = current[name] = Instruction(
                opcode,
                _TYPE_NAMES.get(dtype) or re.sub("^f8", "float8_", dtype),
                tuple(int(size) for size in sizes.split(",") if size),
                [current[operand] for operand in re.findall(r"%([\w.\-]+)", operands) if operand in current],
                attributes,
            )
            for inner in computations.get(instruction.find(r"calls=%?([\w.\-]+)"), {}).values():
                inner.caller = instruction
    for computation in computations.values():
        yield from computation.values()
