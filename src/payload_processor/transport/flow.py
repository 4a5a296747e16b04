"""The flow-control policy of both engines: small windows, and a shared allowance for large messages."""

import collections
import contextlib
from collections.abc import AsyncIterator
from typing import Protocol

import attrs
import trio

from payload_processor.telemetry import metrics
from payload_processor.transport.interface import GrpcError, ServerOptions, Status

# What a call may hold while its handler is busy.
STREAM_WINDOW = 16 << 10
# The streams' windows are the bound. A smaller shared one would let stalled calls stop the others.
CONNECTION_WINDOW = (1 << 31) - 1
# Longer messages need a share of the allowance.
SMALL_MESSAGE = STREAM_WINDOW
# From this size on, a message is worth handling without a copy.
HUGE_MESSAGE = 1 << 20
# Envoy opens another connection when one is full.
MAX_CALLS_PER_CONNECTION = 4096

SHED_CALLS = metrics.counter(
    "ipp_stalled_calls_reset_total", "Calls reset because too many bytes waited for peers that do not read."
)


class Memory(Protocol):
    """A total that the engine shares with its handlers."""

    def count(self, change: int) -> None: ...

    def has_room(self, size: int) -> bool: ...

    def admit(self, size: int) -> None:
        """Raises if a message this long must not come in. The handler gets that from its `receive`."""


@attrs.frozen(kw_only=True)
class SharingOptions(ServerOptions):
    memory: Memory


class _Unshared:
    def count(self, change: int) -> None:
        pass

    def has_room(self, size: int) -> bool:
        return True

    def admit(self, size: int) -> None:
        pass


class Allowance:
    """The bytes of large messages that may be on their way in at once, over all of a server's calls.

    A share covers a whole message and is given back when that arrives, so waiting cannot deadlock.
    """

    def __init__(self, options: ServerOptions) -> None:
        self._total = self._free = options.partial_message_bytes
        self._seconds = options.partial_message_seconds
        self._most_stalled, self._stalled = options.stalled_bytes, 0
        self._memory = options.memory if isinstance(options, SharingOptions) else _Unshared()
        self._waiting: collections.OrderedDict[trio.Event, int] = collections.OrderedDict()

    @contextlib.asynccontextmanager
    async def share(self, length: int) -> AsyncIterator[None]:
        """Wait in turn for room, then give the block a bounded time to receive the message."""
        size = min(length, self._total)
        granted = trio.Event()
        self._waiting[granted] = size
        self._grant()
        counted = 0
        try:
            if not granted.is_set():
                # The peer fills the call's window meanwhile.
                self._memory.count(counted := STREAM_WINDOW)
                await granted.wait()
            self._memory.admit(length - counted)
            self._memory.count(length - counted)
            counted = length
            with trio.move_on_after(self._seconds) as timer:
                yield
            if timer.cancelled_caught:
                raise GrpcError(Status.DEADLINE_EXCEEDED, f"a message took over {self._seconds:g}s to arrive")
        finally:
            self._memory.count(-counted)
            if granted.is_set():
                self._free += size
            else:
                del self._waiting[granted]
            self._grant()

    def stall(self, size: int) -> bool:
        """Count the bytes of a call whose peer has stopped reading. False if there is no room for them."""
        if self._stalled and (self._stalled + size > self._most_stalled or not self._memory.has_room(size)):
            return False
        self._stalled += size
        self._memory.count(size)
        return True

    def resume(self, size: int) -> None:
        self._stalled -= size
        self._memory.count(-size)

    def _grant(self) -> None:
        while self._waiting and next(iter(self._waiting.values())) <= self._free:
            granted, size = self._waiting.popitem(last=False)
            self._free -= size
            granted.set()
