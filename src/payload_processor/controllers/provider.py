"""The ExternalProvider controller: whether each provider can be used, and the children that it needs."""

import contextlib
import math
from collections.abc import Iterable, Sequence
from functools import partial
from http import HTTPStatus
from typing import NamedTuple

import trio

from payload_processor.catalog.resources import MANAGED_LABEL, Connection, Key, Model, Provider, Secret
from payload_processor.catalog.targets import plaintext_fault
from payload_processor.controllers import mesh
from payload_processor.controllers.backends import Backends, Use
from payload_processor.controllers.children import Child, endpoint_name, is_endpoint_name, service_name
from payload_processor.controllers.dependents import Dependents
from payload_processor.controllers.hosts import MOST_SHARED_PORTS, Host, Hosts, host_of
from payload_processor.controllers.model_plan import is_foreign
from payload_processor.controllers.provider_plan import child, provider_of, service
from payload_processor.controllers.reconciler import Pass
from payload_processor.controllers.status import LABEL_ADVICE, Phase, Verdict, ready_condition, secret_fault
from payload_processor.controllers.truce import Truce, is_entry_changed_back, ports_of
from payload_processor.controllers.writer import Blocked, Writer
from payload_processor.sources.kubernetes import api
from payload_processor.sources.kubernetes.world import Difference, Observed

_READY = Verdict(Phase.READY, "Reconciled", "All resources created successfully")
_CROWDED = Verdict(
    Phase.READY,
    "PortNotShared",
    f"{_READY.message}; providers use over {MOST_SHARED_PORTS} ports of this endpoint, "
    "so this one is reachable only if its ServiceEntry is the oldest",
)
_UNCHANGED = (
    "its models' routes stay as an earlier release left them, and take no edits, until this is mended"
)
_DOWNGRADE = "TLS cannot be disabled for an endpoint that another provider reaches with TLS"


class _Site(NamedTuple):
    """What a pass needs of the controller's indexes."""

    host: Host
    entry: mesh.Entry
    # The provider's Services that are named after an endpoint, this one or an earlier one.
    services: Sequence[Key]
    use: Use
    truce_ends: float
    successor_owns_status: bool


class ProviderController:
    name = "external-provider-controller"
    subject = api.PROVIDERS
    reads: tuple[api.ResourceType, ...] = (
        api.SECRETS,
        api.MODELS,
        api.SERVICES,
        api.SERVICE_ENTRIES,
        api.DESTINATION_RULES,
        api.ROUTES,
    )

    def __init__(self) -> None:
        self._secret_users = Dependents()
        # Each provider's models: those that we serve, and those that the successor does.
        self._our_models = Dependents()
        self._their_models = Dependents()
        self._hosts = Hosts()
        self._backends = Backends()
        self._truce = Truce()
        # The host in each ServiceEntry, and since when.
        self._entered: dict[Key, tuple[str, float]] = {}
        # Each provider's children that are named after an endpoint.
        self._endpoints = {api.SERVICES: Dependents(), api.DESTINATION_RULES: Dependents()}

    def affected(self, difference: Difference) -> Iterable[Key]:
        type, key, old, new = difference
        if type == api.ROUTES:
            return self._backends.note(old, new, trio.current_time())
        neighbours = self._hosts.note(difference, trio.current_time())
        if type == api.PROVIDERS:
            self._secret_users.move(key, _secrets_of(old), _secrets_of(new))
            return neighbours
        if type == api.SECRETS:
            return self._secret_users.of(key)
        if type == api.MODELS:
            (ours, theirs), (now_ours, now_theirs) = _providers_of(old), _providers_of(new)
            before = {found: self._is_theirs(found) for found in (*ours, *theirs, *now_ours, *now_theirs)}
            self._our_models.move(key, ours, now_ours)
            self._their_models.move(key, theirs, now_theirs)
            return [found for found, was in before.items() if was != self._is_theirs(found)]
        if type in self._endpoints:
            self._endpoints[type].move(key, _endpoint_owners(old), _endpoint_owners(new))
        elif not (host := host_of(type, new)):
            self._entered.pop(key, None)
        elif host != host_of(type, old):
            self._entered[key] = host, trio.current_time()
        elif old and new and len(self._hosts[host].ports) > 1 and is_entry_changed_back(old, new):
            self._truce.begin()
        return [*(provider_of(one) for one in (old, new) if one), *neighbours]

    def plan(self, subject: Observed) -> Pass:
        key, host = subject.key, host_of(api.PROVIDERS, subject)
        entered, since = self._entered.get(key, ("", -math.inf))
        site = _Site(
            host=self._hosts[host],
            entry=mesh.Entry(self._hosts[entered], since, self._endpoints[api.DESTINATION_RULES].of(key)),
            services=self._endpoints[api.SERVICES].of(key),
            use=self._backends.use(key, host),
            truce_ends=self._truce.ends,
            successor_owns_status=self._is_theirs(key),
        )
        return partial(_reconcile, subject, site)

    def _is_theirs(self, provider: Key) -> bool:
        return provider in self._their_models and provider not in self._our_models


def _secrets_of(observed: Observed | None) -> list[Key]:
    if observed and isinstance(observed.resource, Provider):
        auth = observed.resource.spec.auth
        if auth.secret_ref and auth.type != "none":
            return [Key(observed.key.namespace, auth.secret_ref.name)]
    return []


def _endpoint_owners(observed: Observed | None) -> list[Key]:
    if observed and is_endpoint_name((provider := provider_of(observed)).name, observed.key.name):
        return [provider]
    return []


def _providers_of(observed: Observed | None) -> tuple[list[Key], list[Key]]:
    """Those that the model uses through us, and those that it uses through the successor."""
    if not (observed and isinstance(model := observed.resource, Model)):
        return [], []
    home = model.key.namespace
    named = [Key(ref.ref.namespace or home, ref.ref.name) for ref in model.spec.external_provider_refs]
    if model.handed_over or is_foreign(model):
        return [], named
    return [key for key in named if key.namespace == home], []


async def _reconcile(subject: Observed, site: _Site, writer: Writer) -> None:
    key, outdated = subject.key, []
    writer.is_new = not (writer.owner.get("status") or site.successor_owns_status)
    try:
        connection = await _admit(subject, site.host, writer)
        outdated = await _build(key, connection, site, writer)
        verdict = _READY if connection.port in site.host.ports else _CROWDED
    except Blocked as blocked:
        verdict = blocked.verdict
        if verdict.reason == "ReconcileFailed" and _serves_as_before(key, site, writer.owner):
            verdict = Verdict(Phase.READY, "UpgradeBlocked", f"{_UNCHANGED}: {verdict.message}")
        with contextlib.suppress(Blocked):
            outdated = await mesh.serve_neighbours(key, site.entry, writer)
        outdated += await mesh.stray_rule(key, site.host, site.entry, writer)
    if not site.successor_owns_status:
        await writer.report(verdict)
    for one in outdated:
        await writer.discard(one)


def _serves_as_before(key: Key, site: _Site, provider: api.Manifest) -> bool:
    """Whether an earlier release's routes still lead here. Saying Failed would take their backends away."""
    ready = ready_condition(provider)
    return (
        not site.services
        and service_name(key.name) in site.use.services
        and site.use.held_until == -math.inf
        and ready.get("status") == "True"
        and ready.get("observedGeneration") == provider["metadata"]["generation"]
    )


async def _admit(subject: Observed, host: Host, writer: Writer) -> Connection:
    """Raises Blocked unless the provider can be used."""
    provider = subject.resource
    if not isinstance(provider, Provider):
        raise Blocked(Verdict(Phase.FAILED, "InvalidSpec", subject.fault))
    connection, auth_type = provider.connection, provider.spec.auth.type
    if isinstance(connection, str):
        message = f"invalid connection annotations: {connection}"
        raise Blocked(Verdict(Phase.FAILED, "InvalidAnnotations", message))
    if fault := _DOWNGRADE if host.tls and not connection.tls else plaintext_fault(auth_type, connection):
        message = f"insecure transport configuration: {fault}"
        raise Blocked(Verdict(Phase.FAILED, "InsecureTransport", message))
    for key in _secrets_of(subject):
        secret = writer.world[api.SECRETS].resource(key, Secret)
        if secret is None:
            raise Blocked(await _explain_absence(key, writer))
        if fault := secret_fault(secret, auth_type):
            raise Blocked(Verdict(Phase.FAILED, "SecretInvalid", fault))
    if connection.tls and (plain := [key for key in host.plain_rules if key != provider.key]):
        message = f'waiting for DestinationRule "{plain[0]}" to stop disabling TLS for this endpoint'
        raise Blocked(Verdict(Phase.PENDING, "HostInUse", message))
    if not connection.tls and trio.current_time() < host.tls_until:
        writer.wake_at(host.tls_until)
        message = "waiting for the gateway to drop the routes that reached this endpoint with TLS"
        raise Blocked(Verdict(Phase.PENDING, "HostInUse", message))
    return connection


async def _build(key: Key, connection: Connection, site: _Site, writer: Writer) -> list[Child]:
    """Gives the children that can go now."""
    host, port = site.host, connection.port
    name = endpoint_name(key.name, host.name, connection)
    needed = {name, *site.use.services}
    outdated = [child(api.SERVICES, key, one.name) for one in site.services if one.name not in needed]
    outdated += mesh.spent_rules(key, host, site.entry, writer)
    # A replica that has not heard of an edit would move the entry back, and delete the new children.
    if outdated or site.entry.host.name not in ("", host.name):
        await writer.refresh()
    if trio.current_time() < site.use.held_until:
        writer.wake_at(site.use.held_until)
    else:
        await writer.ensure(service(key, service_name(key.name), host.name, port))
    ports = {port, *host.ports}
    entry = writer.world[api.SERVICE_ENTRIES].objects.get(key)
    if trio.current_time() < site.truce_ends and entry and ports_of(entry) == {port}:
        ports = {port}
        writer.wake_at(site.truce_ends)
    await mesh.enter(key, host, ports, writer)
    # Last, because routes wait for it.
    await writer.ensure(service(key, name, host.name, port))
    if writer.written:
        writer.log.info("ExternalProvider resources reconciled")
    return outdated


async def _explain_absence(key: Key, writer: Writer) -> Verdict:
    """The watch shows only labelled Secrets, so ask whether there is another, without reading its data."""
    writer.look_again = True
    found = await writer.api.get(api.SECRETS, key, metadata_only=True)
    if found is None or found["metadata"].get("deletionTimestamp"):
        message = f'secret "{key.name}" not found in namespace "{key.namespace}"'
        return Verdict(Phase.PENDING, "SecretNotFound", message)
    if (found["metadata"].get("labels") or {}).get(MANAGED_LABEL) == "true":
        raise api.ApiError(HTTPStatus.CONFLICT, "the Secret has not come through the watch yet")
    return Verdict(Phase.FAILED, "SecretNotLabeled", f'secret "{key.name}" lacks {LABEL_ADVICE}')
