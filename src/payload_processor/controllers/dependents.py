"""An index from an object to the objects that name it."""

import bisect
from collections.abc import Iterable

from payload_processor.catalog.resources import Key


class Dependents:
    def __init__(self) -> None:
        # Kept in order, since each of a crowd asks for them all.
        self._of: dict[Key, list[Key]] = {}

    def move(self, dependent: Key, before: Iterable[Key], after: Iterable[Key]) -> None:
        """`dependent` named the objects `before`, and now names those `after`."""
        for key in set(before):
            self._of[key].remove(dependent)
            if not self._of[key]:
                del self._of[key]
        for key in after:
            dependents = self._of.setdefault(key, [])
            at = bisect.bisect_left(dependents, dependent)
            if dependents[at : at + 1] != [dependent]:
                dependents.insert(at, dependent)

    def of(self, key: Key) -> list[Key]:
        return list(self._of.get(key, ()))

    def __contains__(self, key: Key) -> bool:
        return key in self._of
