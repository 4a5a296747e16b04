"""Which Secrets or ConfigMaps fit in the memory set aside for them. No I/O.

The smallest come first, so large objects cannot crowd out ordinary keys. The answer depends on what exists
and not on the order of arrival, so replicas agree. A ConfigMap's YAML is read only once it is known to fit:
reading all that are listed could take minutes.
"""

import bisect
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from payload_processor.catalog.resources import MANAGED_LABEL, Key, Secret
from payload_processor.sources.kubernetes.api import CONFIG_MAPS, SECRETS, Manifest, ResourceType, key_of
from payload_processor.sources.kubernetes.world import Observed, observe, refused

# Under a limit. Reading more would take tens of MiB, and hold up requests.
_MOST_ENTRIES = 1000
_MOST_ADAPTERS = 20_000
# The size of an object that passes one of those.
_NEVER = 1 << 40
# A string's slot in a dict, a tuple or the snapshot's maps.
_SLOT_BYTES = 64
_NAME_BYTES = sys.getsizeof("") + _SLOT_BYTES
# With one character beyond Latin-1, each character of a string may take this much.
_WIDE_BYTES = 4


class Entry(NamedTuple):
    size: int
    key: Key
    version: str


def _weigh(type: ResourceType, manifest: Manifest) -> tuple[int, Callable[[], Observed]]:
    """The memory that its content takes, and a way to read it that holds no more than that."""
    metadata, data = manifest["metadata"], manifest.get("data") or {}
    refuse = partial(refused, type, key_of(manifest), metadata["resourceVersion"])
    if type == CONFIG_MAPS and not metadata.get("deletionTimestamp"):
        base, text = data.get("baseModel", ""), data.get("adapters", "")
        if (items := _most_items(text)) > _MOST_ADAPTERS:
            why = f"data.adapters has more than {_MOST_ADAPTERS} items or lines; split the ConfigMap"
            return _NEVER, partial(refuse, why)
        width = 1 if text.isascii() and "\\" not in text else _WIDE_BYTES
        needed = {
            "metadata": {name: metadata[name] for name in ("namespace", "name", "resourceVersion")}
            | {"labels": {MANAGED_LABEL: "true"}},
            "data": {"baseModel": base, "adapters": text},
        }
        size = sys.getsizeof(base) + len(text) * width + (items + 1) * _NAME_BYTES
        return size, partial(observe, type, needed)
    if type == SECRETS and len(data) > _MOST_ENTRIES:
        return _NEVER, partial(refuse, f"it has more than {_MOST_ENTRIES} entries")
    observed = observe(type, manifest)
    held = observed.resource.data if isinstance(observed.resource, Secret) else {}
    return sum(sys.getsizeof(text) + _SLOT_BYTES for text in (*held, *held.values())), lambda: observed


def _most_items(text: str) -> int:
    """In a flat YAML list or in JSON, an item takes a line, a comma or a bracket."""
    return sum(map(text.count, "\n\r\x85\u2028\u2029,[{")) - text.count("\r\n")


class Allowance:
    """Objects go in by `offer` and `withdraw`, and come out of `take`. Those of other types always fit."""

    def __init__(self, type: ResourceType, limit: int, earlier: "Allowance | None" = None) -> None:
        """With a `limit` of 0, everything fits. `earlier` is the one that a new list replaces."""
        self._type, self.limit = type, limit
        self._entries: dict[Key, Entry] = {}
        # Smallest first. The first `_fitting` of them take `_bytes`.
        self._ranked: list[Entry] = []
        self._fitting = self._bytes = 0
        self._untaken: dict[Key, Callable[[], Observed | None]] = {}
        # The size of each ConfigMap's last good content, which stays in use after an invalid edit.
        self._last_good: dict[Key, int] = {}
        self._earlier = earlier._last_good if earlier else {}
        # Refused objects that fit now. They have to be read and offered again.
        self.returning: dict[Key, Entry] = {}

    @property
    def refused(self) -> int:
        return len(self._ranked) - self._fitting

    def offer(self, manifest: Manifest) -> None:
        if not self.limit:
            observed = observe(self._type, manifest)
            self._untaken[observed.key] = lambda: observed
            return
        size, read = _weigh(self._type, manifest)
        entry = Entry(size, key_of(manifest), manifest["metadata"]["resourceVersion"])
        self._rank(entry)
        self._untaken[entry.key] = (
            read if size == _NEVER or self._fits(entry) else partial(self._refuse, entry)
        )

    def withdraw(self, key: Key) -> None:
        self._rank(Entry(0, key, ""))
        self._untaken[key] = lambda: None

    def take(self) -> Iterator[tuple[Key, Observed | None]]:
        """Each object that has changed, as it is to be held. None if it is gone."""
        while self._untaken:
            key, read = self._untaken.popitem()
            observed, entry = read(), self._entries.get(key)
            last_good = self._last_good.pop(key, self._earlier.get(key, 0))
            if observed and entry and observed.fault and entry.size < last_good:
                entry = entry._replace(size=last_good)
                self._rank(entry)
                observed = observed if self._fits(entry) else self._refuse(entry)
            if observed and entry and not observed.refusal and self._type == CONFIG_MAPS:
                self._last_good[key] = last_good if observed.fault else entry.size
            yield key, observed
        self._earlier = {}

    def _refuse(self, entry: Entry) -> Observed:
        why = (
            f"labelled {self._type.kind}s may take {self.limit} bytes in all (--max-watched-bytes), "
            f"and at {entry.size} bytes it is among the largest"
        )
        return refused(self._type, entry.key, entry.version, why)

    def _fits(self, entry: Entry) -> bool:
        return not entry.size or bisect.bisect_left(self._ranked, entry) < self._fitting

    def _rank(self, new: Entry) -> None:
        self.returning.pop(new.key, None)
        if old := self._entries.pop(new.key, None):
            place = bisect.bisect_left(self._ranked, old)
            del self._ranked[place]
            if place < self._fitting:
                self._fitting, self._bytes = self._fitting - 1, self._bytes - old.size
        if new.size:
            self._entries[new.key] = new
            place = bisect.bisect_left(self._ranked, new)
            self._ranked.insert(place, new)
            if place < self._fitting:
                self._fitting, self._bytes = self._fitting + 1, self._bytes + new.size
        while self._bytes > self.limit:
            self._fitting -= 1
            leaving = self._ranked[self._fitting]
            self._bytes -= leaving.size
            if leaving is not new and not self.returning.pop(leaving.key, None):
                self._untaken[leaving.key] = partial(self._refuse, leaving)
        while self.refused and self._bytes + (coming := self._ranked[self._fitting]).size <= self.limit:
            self._fitting, self._bytes = self._fitting + 1, self._bytes + coming.size
            if coming is not new:
                self.returning[coming.key] = coming
