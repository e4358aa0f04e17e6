"""Ranges of bytes in files, and their checksums."""

import contextlib
import contextvars
import dataclasses
import io
import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from torch_shim.errors import CheckpointError

_CHUNK_BYTES = 2**24
_CHECKS_PARTS = contextvars.ContextVar("checks_parts", default=True)


@dataclasses.dataclass(frozen=True)
class Span:
    """A range of bytes in a file or in memory. It holds no file open."""

    source: Path | bytes = dataclasses.field(repr=False)
    start: int
    size: int

    @classmethod
    def of(cls, source: Path | bytes) -> "Span":
        return cls(source, 0, len(source) if isinstance(source, bytes) else os.path.getsize(source))

    @property
    def name(self) -> str:
        return "a nested archive" if isinstance(self.source, bytes) else str(self.source)

    def part(self, start: int, size: int | None = None) -> "Span":
        if size is None:
            size = self.size - start
        if not 0 <= start <= start + size <= self.size:
            raise CheckpointError(
                f"{self.name} is truncated or corrupt: it refers to bytes {start} to {start + size} of {self.size}."
            )
        return Span(self.source, self.start + start, size)

    def head(self, size: int) -> bytes:
        return self.part(0, min(size, self.size)).read().tobytes()

    def read(self) -> np.ndarray:
        if isinstance(self.source, bytes):
            return np.frombuffer(self.source, np.uint8, self.size, self.start)
        data = np.empty(self.size, np.uint8)
        self.read_into(data[None], [0])
        return data

    def read_into(self, rows: np.ndarray, starts: Sequence[int]) -> None:
        """Fill each row of bytes from its own place in the span."""
        with io.BytesIO(self.source) if isinstance(self.source, bytes) else open(self.source, "rb", 0) as file:
            for row, start in zip(rows, starts, strict=True):
                file.seek(self.start + start)
                while len(row):  # one read returns 2 GB at most
                    count = file.readinto(row.data)
                    if not count:
                        raise CheckpointError(f"{self.name} became shorter while it was being read.")
                    row = row[count:]


@dataclasses.dataclass(eq=False)
class Checksum:
    """The CRC-32 that a span must have. It is computed once, when the first of the span's bytes are needed."""

    span: Span
    crc: int
    problem: str  # the error's message
    is_verified: bool = False

    def verify(self, data: np.ndarray | None = None) -> None:
        """`data` are bytes of the span that have just been read. If they are all of it, nothing is read again."""
        if self.is_verified:
            return
        if data is not None and len(data) == self.span.size:
            crc = zlib.crc32(data.data)
        else:
            crc = 0
            for start in range(0, self.span.size, _CHUNK_BYTES):
                chunk = self.span.part(start, min(_CHUNK_BYTES, self.span.size - start))
                crc = zlib.crc32(chunk.read().data, crc)
        if crc != self.crc:
            raise CheckpointError(self.problem)
        self.is_verified = True

    def verify_for_part(self) -> None:
        if _CHECKS_PARTS.get():
            self.verify()


@contextlib.contextmanager
def unchecked_parts() -> Iterator[None]:
    """Read parts of tensors without their checksums, which would take reading all the rest too."""
    token = _CHECKS_PARTS.set(False)
    try:
        yield
    finally:
        _CHECKS_PARTS.reset(token)
