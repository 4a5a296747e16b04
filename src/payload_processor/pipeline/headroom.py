"""Keeps the budget's total at what the memory limit leaves, as the process's own needs change."""

import collections
import mmap
from pathlib import Path

import trio

from payload_processor.pipeline.limits import Budget

# A tenth of the limit is never given out: it covers the allocator's waste and the kernel's buffers.
_HEADROOM_DIVISOR = 10
_SAMPLE_SECONDS = 1
# Longer than the allocator keeps what a burst has freed, so that this is not taken for growth.
_SAMPLES = 12


def resident_bytes() -> int:
    """0 on a system that does not say."""
    try:
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    except OSError:
        return 0


async def keep_headroom(
    budget: Budget,
    memory: int,
    stream_bytes: int,
    promised: int,
    task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Runs until cancelled. However little of `memory` is left, the total is never below `promised`."""

    def share_out() -> None:
        budget.limit_total(max(memory - memory // _HEADROOM_DIVISOR - own, promised), stream_bytes)

    # The code, the catalog and the caches. It cannot be read off while requests are in hand, but it is at
    # least what they do not explain, and at most everything.
    own = resident_bytes()
    unexplained = collections.deque([own], maxlen=_SAMPLES)
    share_out()
    task_status.started()
    while True:
        await trio.sleep(_SAMPLE_SECONDS)
        resident = resident_bytes()
        unexplained.append(resident - budget.used())
        own = min(max(own, min(unexplained)), resident)
        share_out()
