"""The limits that keep one request from costing others their service."""

import functools

import attrs

from payload_processor.formats.errors import Code, Refusal

RETRY_SOON = {"retry-after": "1"}
# What an ordinary stream keeps is bounded by --max-streams, so a full budget never ends one.
_UNCOUNTED_BYTES = 4 << 10
# Streams that hold more than this leave an eighth of the budget to those that hold less.
_SMALL_BYTES = 256 << 10
_RESERVE_DIVISOR = 8
# Working on a body takes up to 1.5 times its size again, for a moment, and never more than this.
_WORKING_BYTES = 12 << 20
# What large bodies leave of the total, for messages on their way in and for small requests.
_SPARE_BYTES = 12 << 20
_UNLIMITED = 1 << 60
# So few streams fit in the headroom.
_FEW_STREAMS = 64


@attrs.frozen(kw_only=True)
class Limits:
    """One field for each flag of the same name."""

    max_body_bytes: int = 32 << 20
    max_buffered_bytes: int = 512 << 20
    # 0 leaves only the parser's own limit.
    max_json_depth: int = 0
    max_event_bytes: int = 8 << 20
    max_streams: int = 4096
    upload_timeout: float = 30.0

    @functools.cached_property
    def largest_body(self) -> int:
        """A body that the budget could never hold is too large, and not worth a retry."""
        return min(self.max_body_bytes, self.max_buffered_bytes)


def memory_for(buffered: int) -> int:
    """What holding so many bytes of bodies can cost."""
    return buffered + min(buffered * 3 // 2, _WORKING_BYTES)


def memory_to_reach(buffered: int, streams_cost: int) -> int:
    """The total under which so many bytes of bodies and these streams are never refused."""
    return buffered + streams_cost + _WORKING_BYTES + _SPARE_BYTES


class Budget:
    """What all streams hold between them: one of the few shared objects that docs/architecture.md names.

    Bytes and streams each have a limit. With what the gRPC engine holds, they also share one total.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.streams = 0
        self.bytes = 0
        self._reserve = limits.max_buffered_bytes // _RESERVE_DIVISOR
        self._in_engine = 0
        # Below this and `ample_total`, anything fits, which saves most requests a call of `check`.
        self.ample_bytes = limits.max_buffered_bytes - self._reserve
        self.limit_total(_UNLIMITED, 0)

    def limit_total(self, total: int, stream_bytes: int) -> None:
        self.total, self.stream_bytes = total, stream_bytes
        self.ample_total = total - self._in_engine - _WORKING_BYTES - _SPARE_BYTES

    def used(self, more: int = 0) -> int:
        """How much of the total is taken, or would be with `more` bytes of bodies."""
        return self.streams * self.stream_bytes + self._in_engine + memory_for(self.bytes + more)

    def check(self, size: int, own: int) -> None:
        """Refuse if a stream that holds `own` bytes cannot have `size` more."""
        # A body that has the budget nearly to itself may fill it.
        gives_way = own + size > _SMALL_BYTES and self.bytes - own > self._reserve
        if self.bytes + size > (self.ample_bytes if gives_way else self.limits.max_buffered_bytes):
            message = "too many bytes are buffered (--max-buffered-bytes); try again shortly"
            raise Refusal(Code.ServiceUnavailable, message, RETRY_SOON, cause="buffer-full")
        if self.used(size) > self.total - (_SPARE_BYTES if gives_way else 0):
            raise _memory_full()

    def has_room(self, size: int) -> bool:
        return self.used() + size <= self.total

    def admit(self, size: int) -> None:
        """Refuse a body that is about to arrive as one message, if there is no memory for it."""
        if self.used(size) > self.total:
            raise _memory_full()

    def count(self, change: int) -> None:
        """Count bytes that the engine holds."""
        self._in_engine += change
        self.ample_total -= change


def _memory_full() -> Refusal:
    message = "open streams and their bodies fill the memory (--memory-limit); try again shortly"
    return Refusal(Code.ServiceUnavailable, message, RETRY_SOON, cause="buffer-full")


class Holding:
    """One stream's share of the budget: bodies, which it takes and releases, and what else it keeps."""

    __slots__ = ("_budget", "_bytes", "_kept", "_lasting")

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._bytes = self._kept = 0
        self._lasting = -_UNCOUNTED_BYTES
        # With no room for another stream nothing is free, so even a request without a body is refused.
        if budget.streams > _FEW_STREAMS and not budget.has_room(budget.stream_bytes):
            self._lasting = 0

    def check(self, size: int) -> None:
        """Refuse if `size` more bytes would not fit now."""
        budget = self._budget
        held = budget.bytes + size
        if held > budget.ample_bytes or held + budget.streams * budget.stream_bytes > budget.ample_total:
            budget.check(size, self._bytes + self._kept)

    def take(self, size: int) -> None:
        self.check(size)
        self._budget.bytes += size
        self._bytes += size

    def take_copy(self, size: int) -> None:
        """For bytes made from a body that was let in: they never make it too large for an empty budget."""
        self.take(min(size, self._budget.limits.max_buffered_bytes - self._bytes - self._kept))

    def release(self) -> None:
        self._budget.bytes -= self._bytes
        self._bytes = 0

    def keep_until_closed(self, size: int) -> None:
        """Count bytes that last as long as the stream, such as headers."""
        self._lasting += size
        if self._lasting > 0:
            self.keep(0)

    def keep(self, size: int) -> None:
        """Count what parsers hold now, in place of what they held before."""
        if not self._kept and self._lasting + size <= 0:
            return
        growth = max(self._lasting + size, 0) - self._kept
        if growth > 0:
            self.check(growth)
        self._budget.bytes += growth
        self._kept += growth

    def close(self) -> None:
        self._budget.bytes -= self._bytes + self._kept
        self._bytes = self._kept = 0
        self._lasting = -_UNCOUNTED_BYTES
