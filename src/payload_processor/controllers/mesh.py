"""Writing a provider's ServiceEntry and DestinationRules, in an order that never drops a host's TLS.

Istio sends plaintext to a host that has a ServiceEntry and no DestinationRule. The rule with the provider's
name cannot prevent that: it leaves the host with an edit, and the garbage collector may take it before the
entry. So a second rule, named after the host, comes before the entry does and goes after it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import attrs
import trio

from payload_processor.catalog.resources import Connection, Key
from payload_processor.controllers.children import Child, endpoint_name, is_ours
from payload_processor.controllers.hosts import GRACE_SECONDS, Host
from payload_processor.controllers.provider_plan import child, destination_rule, service_entry
from payload_processor.controllers.writer import Writer
from payload_processor.sources.kubernetes import api


class Entry(NamedTuple):
    """Where a provider's ServiceEntry is. With none, the host's name is empty."""

    host: Host
    since: float
    # The provider's rules that are named after a host, this one or an earlier one.
    rules: Sequence[Key]


async def enter(provider: Key, host: Host, ports: set[int], writer: Writer) -> None:
    entry = service_entry(provider, host.name, ports, tls=host.tls)
    rule = destination_rule(provider, provider.name, host.name, tls=host.tls)

    async def hold_tls(stored_entry: api.Manifest) -> None:
        if host.tls:
            lasting = destination_rule(provider, _rule_name(provider, host), host.name, tls=True)
            await writer.ensure(attrs.evolve(lasting, outlives=stored_entry))

    existing = await writer.read(entry.type, provider)
    if existing and is_ours(entry, writer.owner, existing):
        await hold_tls(existing)
        await writer.ensure(entry)
        await writer.ensure(rule)
    else:
        await writer.ensure(rule)
        await hold_tls(await writer.ensure(entry))


async def serve_neighbours(provider: Key, entry: Entry, writer: Writer) -> list[Child]:
    """A provider that cannot be used keeps its entry, which Istio may be using for the host's others.

    Gives the rules that can go now.
    """
    host = entry.host
    if not host.ports:
        return []
    if not host.tls and trio.current_time() < host.tls_until:
        writer.wake_at(host.tls_until)
        return []
    if spent := spent_rules(provider, host, entry, writer):
        await writer.refresh()
    await enter(provider, host, set(host.ports), writer)
    return spent


async def stray_rule(provider: Key, host: Host, entry: Entry, writer: Writer) -> list[Child]:
    """A provider that never got its entry must not leave a rule that keeps TLS providers waiting."""
    if entry.host.name or provider not in host.plain_rules:
        return []
    # With an entry and no rule, the host would get plaintext, so the watch is not enough.
    await writer.refresh()
    stored = await writer.read(api.SERVICE_ENTRIES, provider)
    if stored and is_ours(child(api.SERVICE_ENTRIES, provider, provider.name), writer.owner, stored):
        return []
    return [child(api.DESTINATION_RULES, provider, provider.name)]


def spent_rules(provider: Key, host: Host, entry: Entry, writer: Writer) -> list[Child]:
    """The rules that can go, now that the entry belongs at `host`."""
    others = [key for key in entry.rules if not (host.tls and key.name == _rule_name(provider, host))]
    # If this pass moves the entry, its echo brings another.
    if not others or entry.host.name != host.name:
        return []
    if trio.current_time() < (due := entry.since + GRACE_SECONDS):
        writer.wake_at(due)
        return []
    return [child(api.DESTINATION_RULES, provider, key.name) for key in others]


def _rule_name(provider: Key, host: Host) -> str:
    """A rule covers every port, so an edit of the port leaves it as it is."""
    return endpoint_name(provider.name, host.name, Connection())
