"""gRPC's message framing, with no I/O: a flag byte, a four-byte length, then the message."""

import struct
from collections.abc import Iterator

from payload_processor.transport.interface import GrpcError, Pieces, Status

_PREFIX = struct.Struct(">BI")
PREFIX_BYTES = _PREFIX.size
# Up to this size, copying what is left after each message is cheaper than keeping a bytearray.
_COPIED_BYTES = 4 << 10


def frame(message: bytes) -> bytes:
    return _PREFIX.pack(0, len(message)) + message


def frame_pieces(message: Pieces) -> Iterator[bytes | bytearray | memoryview]:
    yield _PREFIX.pack(0, message.size)
    yield from message.parts


def message_length(data: bytes | bytearray, limit: int) -> int:
    """The length that a prefix announces. Raises GrpcError if we will not take the message."""
    compressed, length = _PREFIX.unpack_from(data)
    if compressed:
        raise GrpcError(Status.UNIMPLEMENTED, "compressed messages are not supported")
    if length > limit:
        raise GrpcError(Status.RESOURCE_EXHAUSTED, f"received message larger than max ({length} vs. {limit})")
    return length  # type: ignore[no-any-return]


def truncated() -> GrpcError:
    return GrpcError(Status.INTERNAL, "the stream ended inside a message")


class Deframer:
    """Cuts bytes, however they are split, into messages. Work is linear in the bytes fed."""

    __slots__ = ("_buffer", "_limit", "announced")

    def __init__(self, max_message_bytes: int) -> None:
        self._limit = max_message_bytes
        self._buffer: bytes | bytearray = b""
        # After `take` gave None: the length of the incomplete message, or 0 if its prefix is not in yet.
        self.announced = 0

    @property
    def held(self) -> int:
        return len(self._buffer)

    @property
    def missing(self) -> int:
        """How many more bytes `take` needs, going by what it last saw."""
        return PREFIX_BYTES + self.announced - len(self._buffer)

    def feed(self, data: bytes) -> None:
        buffer = self._buffer
        if not buffer:
            # Most often this is one whole message, which then needs no buffer of its own.
            self._buffer = data
        elif type(buffer) is bytes and len(buffer) + len(data) > _COPIED_BYTES:
            self._buffer = bytearray(buffer)
            self._buffer += data
        else:
            self._buffer += data

    def take_buffer(self) -> bytearray:
        """The message that `take` announced, now complete, in the very buffer that collected it."""
        message, end = self._buffer, PREFIX_BYTES + self.announced
        assert isinstance(message, bytearray)
        self._buffer, self.announced = bytes(message[end:]), 0
        del message[end:], message[:PREFIX_BYTES]
        return message

    def take(self) -> bytes | None:
        """The next message, or None if it is not complete yet."""
        buffer = self._buffer
        held = len(buffer)
        if held < PREFIX_BYTES:
            return None
        compressed, length = _PREFIX.unpack_from(buffer)
        if compressed or length > self._limit:
            message_length(buffer, self._limit)
        end = PREFIX_BYTES + length
        if held < end:
            self.announced = length
            return None
        self.announced = 0
        if isinstance(buffer, bytes):
            if held - end <= _COPIED_BYTES:
                self._buffer = buffer[end:]
                return buffer[PREFIX_BYTES:end]
            self._buffer = buffer = bytearray(buffer)
        message = bytes(memoryview(buffer)[PREFIX_BYTES:end])
        del buffer[:end]  # A bytearray drops its front without moving the rest.
        return message
