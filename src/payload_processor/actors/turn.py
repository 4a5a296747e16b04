"""Long work on bodies takes turns, because the budget keeps working room for only one piece of it."""

import contextlib
from collections.abc import AsyncIterator

import trio

# A channel with one token.
_channel = trio.lowlevel.RunVar[tuple[trio.MemorySendChannel[None], trio.MemoryReceiveChannel[None]]]("turn")


@contextlib.asynccontextmanager
async def turn() -> AsyncIterator[None]:
    try:
        give, take = _channel.get()
    except LookupError:
        give, take = trio.open_memory_channel[None](1)
        give.send_nowait(None)
        _channel.set((give, take))
    await take.receive()
    try:
        yield
    finally:
        give.send_nowait(None)
