"""The body of a call to NeMo Guardrails, written as it is sent."""

import itertools
from collections.abc import Iterator
from typing import Self

import httpx
import msgspec

from payload_processor.plugins.nemo.message import Message
from payload_processor.plugins.nemo.texts import Breath

# What is written to the socket at a time.
WRITE_BYTES = 32 << 10


class Payload(httpx.AsyncByteStream):
    """Can be sent more than once. It is no async generator, which httpx would drop unclosed on a fault."""

    def __init__(self, message: Message, role: str, model: str, config_id: str) -> None:
        # JSON never holds a bare NUL.
        members = {
            "model": model,
            "messages": [{"role": role, "content": msgspec.Raw(b'"\0"')}],
            **({"guardrails": {"config_id": config_id}} if config_id else {}),
        }
        self._head, self._tail = msgspec.json.encode(members).split(b"\0")
        self._message, self._breath = message, Breath()
        self._pieces: Iterator[bytes] = iter(())
        self.size = len(self._head) + message.size + len(self._tail)

    def __aiter__(self) -> Self:
        self._pieces = itertools.chain([self._head], self._message.pieces(), [self._tail])
        return self

    async def __anext__(self) -> bytes:
        data = bytearray()
        for piece in self._pieces:
            data += piece
            if len(data) >= WRITE_BYTES:
                break
            await self._breath.after(len(piece))
        if not data:
            raise StopAsyncIteration
        return bytes(data)
