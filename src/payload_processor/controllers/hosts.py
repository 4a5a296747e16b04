"""What the providers at one host must agree on. No I/O.

Istio makes one set of clusters for a host name, whatever the namespace. It takes their ports from the oldest
ServiceEntry, and their TLS from the oldest DestinationRule in that entry's namespace. So any provider's
objects may be the ones that carry every other's requests.
"""

import collections
import math
from typing import NamedTuple

from payload_processor.catalog.resources import Connection, Key, Provider
from payload_processor.catalog.targets import plaintext_fault
from payload_processor.controllers.dependents import Dependents
from payload_processor.controllers.status import ready_condition
from payload_processor.sources.kubernetes import api
from payload_processor.sources.kubernetes.world import Difference, Observed

# How long TLS stays on for a host that has been left, for a gateway that has yet to hear of that.
GRACE_SECONDS = 20.0
# Well under a ServiceEntry's 256, so that one tenant's providers cannot make another's entry invalid.
MOST_SHARED_PORTS = 64


class Host(NamedTuple):
    name: str
    # Whether any provider reaches it with TLS. If so, `ports` are those providers' only.
    tls: bool
    ports: tuple[int, ...]
    # The DestinationRules that still turn TLS off for it, although it needs that.
    plain_rules: tuple[Key, ...]
    # Until then, a request with a key may still be on its way here.
    tls_until: float


class Hosts:
    def __init__(self) -> None:
        self._connections: dict[str, collections.Counter[Connection]] = {}
        # Under `Key("", host)`, since a host belongs to no namespace.
        self._objects = {
            type: Dependents() for type in (api.PROVIDERS, api.SERVICE_ENTRIES, api.DESTINATION_RULES)
        }
        self._tls_providers = Dependents()
        # Soonest first.
        self._tls_until: collections.OrderedDict[str, float] = collections.OrderedDict()

    def __getitem__(self, name: str) -> Host:
        connections = self._connections.get(name) or ()
        tls = any(connection.tls for connection in connections)
        ports = [connection.port for connection in connections if connection.tls == tls]
        ports.sort(key=lambda port: (port != Connection().port, port))
        plain_rules = tuple(self._objects[api.DESTINATION_RULES].of(Key("", name))) if tls else ()
        tls_until = math.inf if tls else self._tls_until.get(name, -math.inf)
        return Host(name, tls, tuple(ports[:MOST_SHARED_PORTS]), plain_rules, tls_until)

    def note(self, difference: Difference, now: float) -> list[Key]:
        """Gives the providers whose host has changed for them."""
        type, key, old, new = difference
        if type not in self._objects:
            return []
        left, joined = ([Key("", name)] if (name := host_of(type, one)) else [] for one in (old, new))
        # A process that has just started, or whose watch lags, has only these traces of a TLS provider.
        secured = _tls_host_of(new) if type == api.DESTINATION_RULES else "" if old else _awaited_host_of(new)
        touched = [*left, *joined, Key("", secured)] if secured else left + joined
        before = {host: self[host.name] for host in touched}
        self._objects[type].move(key, left, joined)
        self._tls_providers.move(key, left if _uses_tls(old) else (), joined if _uses_tls(new) else ())
        self._count(new, 1)
        self._count(old, -1)
        while self._tls_until and next(iter(self._tls_until.values())) < now:
            self._tls_until.popitem(last=False)
        for host, was in before.items():
            if (was.tls or host.name == secured) and not self[host.name].tls:
                self._tls_until[host.name] = now + GRACE_SECONDS
                self._tls_until.move_to_end(host.name)
        return [provider for host, was in before.items() for provider in self._concerned(host, was, key)]

    def _concerned(self, host: Key, was: Host, changed: Key) -> list[Key]:
        now = self[host.name]
        if now == was:
            return []
        if now._replace(plain_rules=was.plain_rules) == was:
            # Each of a crowd of plaintext providers corrects its own rule, which is nothing to the others.
            return [changed, *self._tls_providers.of(host)]
        return self._objects[api.PROVIDERS].of(host) + self._objects[api.SERVICE_ENTRIES].of(host)

    def _count(self, observed: Observed | None, step: int) -> None:
        provider = observed.resource if observed else None
        if not (isinstance(provider, Provider) and isinstance(provider.connection, Connection)):
            return
        if not plaintext_fault(provider.spec.auth.type, provider.connection):
            name = provider.spec.endpoint.lower()
            self._connections.setdefault(name, collections.Counter())[provider.connection] += step
            if counted := +self._connections.pop(name):
                self._connections[name] = counted


def host_of(type: api.ResourceType, observed: Observed | None) -> str:
    """The host of a provider, of a ServiceEntry, or of a DestinationRule that turns TLS off. Else empty."""
    if observed is None:
        return ""
    if type == api.PROVIDERS:
        return observed.resource.spec.endpoint.lower() if isinstance(observed.resource, Provider) else ""
    spec = observed.manifest().get("spec") or {}
    if type == api.SERVICE_ENTRIES:
        return next(iter(spec.get("hosts") or ()), "")
    return spec.get("host", "") if _tls_mode(spec) == "DISABLE" else ""


def _uses_tls(observed: Observed | None) -> bool:
    provider = observed.resource if observed else None
    connection = provider.connection if isinstance(provider, Provider) else None
    return isinstance(connection, Connection) and connection.tls


def _tls_host_of(rule: Observed | None) -> str:
    spec = (rule.manifest().get("spec") or {}) if rule else {}
    return spec.get("host", "") if _tls_mode(spec) == "SIMPLE" else ""


def _awaited_host_of(observed: Observed | None) -> str:
    """The host of a plaintext provider whose status says that TLS has kept it waiting."""
    if not (observed and isinstance(provider := observed.resource, Provider)):
        return ""
    connection = provider.connection
    if not isinstance(connection, Connection) or connection.tls or provider.spec.auth.type != "none":
        return ""
    waited = ready_condition(observed.manifest()).get("reason") in ("InsecureTransport", "HostInUse")
    return provider.spec.endpoint.lower() if waited else ""


def _tls_mode(rule_spec: api.Manifest) -> str | None:
    tls = (rule_spec.get("trafficPolicy") or {}).get("tls")
    return None if tls is None else tls.get("mode", "DISABLE")
