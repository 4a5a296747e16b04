"""The copies that a long translation makes. Past an allowance they are kept deflated.

Text is copied at most once, but what is written around it has no bound: a tool of 15 bytes can become one of
80. Those bytes repeat, so deflated they take next to nothing.
"""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from payload_processor.formats.neutral.pacing import Pace

Bytes: TypeAlias = bytes | bytearray | memoryview

# No header or checksum, and a window of 16 KiB, which is about the size of what is stored.
_WINDOW_BITS = -14
# Deflating a byte takes as long as scanning this many.
_DEFLATING_WORK = 8


class Stored:
    __slots__ = ("_data", "_pace", "_size")

    def __init__(self, data: Bytes, pace: Pace) -> None:
        self._size = len(data)
        # Whose room the bytes take, unless they are deflated.
        self._pace = pace if self._size <= pace.room else None
        if self._pace:
            pace.room -= self._size
        else:
            pace.spend(_DEFLATING_WORK * self._size)
            data = zlib.compress(data, zlib.Z_BEST_SPEED, _WINDOW_BITS)
        # An encoder's buffer is cut down in place, which would leave a hole after each of these.
        self._data = bytes(memoryview(data))

    def __del__(self) -> None:
        if self._pace:
            self._pace.room += self._size

    def __len__(self) -> int:
        return self._size

    def __bytes__(self) -> bytes:
        return self._data if self._pace else zlib.decompress(self._data, _WINDOW_BITS, self._size)

    @property
    def held_bytes(self) -> int:
        return len(self._data)


Piece: TypeAlias = Bytes | Stored


def restored(piece: Piece) -> Bytes:
    return bytes(piece) if isinstance(piece, Stored) else piece


def copied_bytes(pieces: Iterable[Piece]) -> int:
    """The memory that pieces take, beside what their slices point into."""
    copies = (piece for piece in pieces if type(piece) is not memoryview)
    return sum(piece.held_bytes if isinstance(piece, Stored) else len(piece) for piece in copies)


def joined(pieces: Sequence[Piece]) -> bytearray:
    """With only one of them restored at a time."""
    whole, start = bytearray(sum(map(len, pieces))), 0
    with memoryview(whole) as view:
        for piece in pieces:
            view[start : start + len(piece)] = restored(piece)
            start += len(piece)
    return whole


class Restoring(Sequence[Bytes]):
    """Pieces as plain bytes, each restored when it is asked for."""

    __slots__ = ("_pieces",)

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self._pieces = pieces

    def __len__(self) -> int:
        return len(self._pieces)

    def __getitem__(self, at: int | slice) -> Any:
        return Restoring(self._pieces[at]) if isinstance(at, slice) else restored(self._pieces[at])


def readable(pieces: Sequence[Any]) -> Sequence[Bytes]:
    return Restoring(pieces) if Stored in map(type, pieces) else pieces
