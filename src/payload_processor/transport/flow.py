"""The flow-control policy of both engines: small windows, and a shared allowance for large messages."""

import collections
import contextlib
from collections.abc import AsyncIterator, Callable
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
# Envoy streams a body in messages of up to this size, so a longer one is a whole body.
HUGE_MESSAGE = 1 << 20
# Envoy opens another connection when one is full.
MAX_CALLS_PER_CONNECTION = 4096
# A peer that reads shuts its window too, but for less time than this.
STALL_SECONDS = 1.0
# Stalled calls may hold this much even when the memory is overdrawn.
_FEW_STALLED_BYTES = 2 << 20

SHED_CALLS = metrics.counter(
    "ipp_stalled_calls_reset_total", "Calls reset because too many bytes waited for peers that do not read."
)


class Memory(Protocol):
    """A total that the engine shares with its handlers."""

    def count(self, change: int) -> None: ...

    def has_room(self, size: int) -> bool: ...

    def overdrawn(self) -> bool:
        """Whether the process has more than it may give out, so that nothing can wait."""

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

    def overdrawn(self) -> bool:
        return False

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
        # Each stalled call's bytes and when it stalled, by the function that resets it, oldest first.
        self._stalls: dict[Callable[[], None], tuple[int, float]] = {}
        self._too_much = trio.Event()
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

    def stall(self, reset: Callable[[], None], size: int) -> None:
        """Count the bytes of a call whose window is shut, until `resume`. It may be `reset` meanwhile."""
        if reset in self._stalls:
            return
        if self._stalled + size > _FEW_STALLED_BYTES and self._memory.overdrawn():
            most = max(self._stalled, _FEW_STALLED_BYTES)
            while self._stalls and self._stalled + size > most:
                self._reset_oldest()
        self._stalls[reset] = size, trio.current_time()
        self._stalled += size
        self._memory.count(size)
        if self._stalled > self._most_stalled:
            self._too_much.set()

    def resume(self, reset: Callable[[], None]) -> None:
        if stall := self._stalls.pop(reset, None):
            self._stalled -= stall[0]
            self._memory.count(-stall[0])

    async def reset_stalled_calls(self) -> None:
        """Runs until cancelled. A call that is stalled alone may be of any size."""
        while True:
            await self._too_much.wait()
            while self._stalled > self._most_stalled and len(self._stalls) > 1:
                _, since = next(iter(self._stalls.values()))
                if trio.current_time() < since + STALL_SECONDS:
                    await trio.sleep_until(since + STALL_SECONDS)
                else:
                    self._reset_oldest()
            self._too_much = trio.Event()

    def _reset_oldest(self) -> None:
        self.resume(reset := next(iter(self._stalls)))
        SHED_CALLS.inc()
        reset()

    def _grant(self) -> None:
        while self._waiting:
            granted, size = next(iter(self._waiting.items()))
            shared_out = self._total - self._free
            # With little memory, messages come one at a time: a refusal could cut a reply that has begun.
            if size > self._free or (shared_out and not self._memory.has_room(shared_out + size)):
                return
            del self._waiting[granted]
            self._free -= size
            granted.set()


@contextlib.asynccontextmanager
async def open_allowance(options: ServerOptions) -> AsyncIterator[Allowance]:
    allowance = Allowance(options)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(allowance.reset_stalled_calls, name="stalled calls")
        yield allowance
        nursery.cancel_scope.cancel()
