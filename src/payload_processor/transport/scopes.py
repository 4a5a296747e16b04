"""Cancel scopes for a connection's calls, used again if they were never cancelled.

Entering and leaving a scope costs more than starting a task. So a nursery stays open for a while, and one
call after another starts its own new task in it.
"""

from collections.abc import Awaitable, Callable

import trio

# Calls beyond this many at once are mostly long ones, to which a scope's cost is nothing.
_MOST_SPARES = 64
# A connection that has gone quiet keeps none.
_SPARE_SECONDS = 5.0


class Scopes:
    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._spares: dict[trio.CancelScope, trio.Nursery] = {}
        self._free: list[trio.Nursery] = []
        self._count = 0

    def start(self, run: Callable[[], Awaitable[None]]) -> trio.CancelScope:
        """Start a task that is alone in the scope returned."""
        if self._free:
            spare = self._free.pop()
            spare.start_soon(run, name="call")
            return spare.cancel_scope
        if self._count < _MOST_SPARES:
            self._count += 1
            self._nursery.start_soon(self._keep_spare, name="spare scope")
        scope = trio.CancelScope()
        self._nursery.start_soon(_run_in, scope, run, name="call")
        return scope

    def give_back(self, scope: trio.CancelScope) -> None:
        """For a task that is about to return, in a scope that was not cancelled and now never will be."""
        if scope in self._spares:
            self._free.append(self._spares[scope])

    async def _keep_spare(self) -> None:
        async with trio.open_nursery() as spare:
            self._spares[spare.cancel_scope] = spare
            self._free.append(spare)
            try:
                await trio.sleep(_SPARE_SECONDS)
            finally:
                del self._spares[spare.cancel_scope]
                if spare in self._free:
                    self._free.remove(spare)
        # Only now, because a long call keeps this task as well.
        self._count -= 1


async def _run_in(scope: trio.CancelScope, run: Callable[[], Awaitable[None]]) -> None:
    with scope:
        await run()
