"""Which of a provider's Services the routes name. Those must stay as they are. No I/O."""

import collections
import math
from collections.abc import Iterator
from typing import NamedTuple

from payload_processor.catalog.resources import Key
from payload_processor.catalog.targets import PROVIDER_HEADER
from payload_processor.controllers.children import service_name
from payload_processor.controllers.hosts import GRACE_SECONDS
from payload_processor.sources.kubernetes.world import Observed


class Use(NamedTuple):
    services: frozenset[str]
    # Until then, a gateway may have a route that reaches another host through the provider-named Service.
    held_until: float


class _Backend(NamedTuple):
    service: str
    host: str


class Backends:
    def __init__(self) -> None:
        self._routes: dict[Key, collections.Counter[_Backend]] = {}
        # The hosts that routes lately reached through each provider-named Service. Soonest first.
        self._left: collections.OrderedDict[Key, tuple[set[str], float]] = collections.OrderedDict()

    def use(self, provider: Key, host: str) -> Use:
        """`host` is the provider's present one."""
        backends, own = self._routes.get(provider) or (), service_name(provider.name)
        hosts, until = self._left.get(provider, (set(), -math.inf))
        if any(one.service == own and one.host != host for one in backends):
            until = math.inf
        elif hosts <= {host}:
            until = -math.inf
        return Use(frozenset(one.service for one in backends), until)

    def note(self, old: Observed | None, new: Observed | None, now: float) -> list[Key]:
        """Takes a route's change. Gives the providers with a backend that no route names any more."""
        while self._left and next(iter(self._left.values()))[1] < now:
            self._left.popitem(last=False)
        for provider, backend in _backends(new):
            self._routes.setdefault(provider, collections.Counter())[backend] += 1
        freed = []
        for provider, backend in _backends(old):
            counts = self._routes[provider]
            counts[backend] -= 1
            if not counts[backend]:
                freed.append(provider)
                self._release(provider, backend, now)
        return freed

    def _release(self, provider: Key, backend: _Backend, now: float) -> None:
        del self._routes[provider][backend]
        if not self._routes[provider]:
            del self._routes[provider]
        if backend.service == service_name(provider.name):
            hosts, _ = self._left.pop(provider, (set(), now))
            self._left[provider] = hosts | {backend.host}, now + GRACE_SECONDS


def _backends(route: Observed | None) -> Iterator[tuple[Key, _Backend]]:
    """Every release's routes, and the original's, name the provider in a rule's first match."""
    if route is None:
        return
    for rule in (route.manifest().get("spec") or {}).get("rules") or ():
        matched = (header for match in (rule.get("matches") or ())[:1] for header in match.get("headers", ()))
        modifiers = (found.get("requestHeaderModifier") or {} for found in rule.get("filters") or ())
        assigned = (header for modifier in modifiers for header in modifier.get("set") or ())
        provider = next((one["value"] for one in matched if one["name"] == PROVIDER_HEADER), "")
        host = next((one["value"].lower() for one in assigned if one["name"] == "Host"), "")
        for backend in rule.get("backendRefs") or () if provider else ():
            yield Key(route.key.namespace, provider), _Backend(backend["name"], host)
