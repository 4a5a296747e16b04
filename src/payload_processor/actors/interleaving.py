"""Runs a long computation in steps, with a checkpoint between them, so that other tasks are served meanwhile.

The computation is ordinary code that calls `pause` now and then. It gets a thread only to have a stack of its
own: either it runs or Trio does, never both. So it needs no locks, a mock clock does not jump while it works,
and the event loop does not compete with it for the GIL, as it would with `trio.to_thread`.
"""

import queue
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import trio

if TYPE_CHECKING:
    import outcome

T = TypeVar("T")


class _Abandoned(BaseException):
    """Unwinds a computation whose task was cancelled."""


async def interleaved(compute: Callable[[Callable[[], None]], T]) -> T:
    """Gives what `compute(pause)` returns or raises. Cancelled, it ends `compute` at its next pause."""
    go_on: queue.SimpleQueue[bool] = queue.SimpleQueue()
    # None for a pause.
    steps: queue.SimpleQueue[outcome.Outcome[T] | None] = queue.SimpleQueue()

    def pause() -> None:
        steps.put(None)
        if not go_on.get():
            raise _Abandoned

    trio.lowlevel.start_thread_soon(lambda: compute(pause), steps.put, name="interleaved")
    while (result := steps.get()) is None:
        try:
            await trio.lowlevel.checkpoint()
        except BaseException:
            go_on.put(False)
            steps.get()
            raise
        go_on.put(True)
    return result.unwrap()
