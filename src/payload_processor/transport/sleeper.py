"""The cheapest way for one task to wake another: nothing is allocated, and waking is not a checkpoint."""

from collections.abc import Awaitable

import trio
from msgspec import Struct
from trio.lowlevel import Abort, Task, current_task, reschedule, wait_task_rescheduled


class Sleeper(Struct, gc=False):
    """A place for one task to wait. Unlike an Event it is reusable, and a wake with no one there is lost."""

    task: Task | None = None

    def sleep(self) -> Awaitable[object]:
        """Await the result at once."""
        if self.task is not None:
            raise trio.BusyResourceError("another task is already waiting here")
        self.task = current_task()
        return wait_task_rescheduled(self._abort)  # noqa: ASYNC105 (saves a frame on each wake)

    def wake(self) -> None:
        if self.task is not None:
            reschedule(self.task)
            self.task = None

    def _abort(self, _: object) -> Abort:
        self.task = None
        return Abort.SUCCEEDED
