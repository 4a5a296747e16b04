"""The ExternalModel controller: an HTTPRoute for each model, and `status.httpRouteName`."""

import bisect
import contextlib
from collections.abc import Iterable
from functools import partial

import attrs
import trio

from payload_processor.catalog.resources import Key, Model
from payload_processor.catalog.snapshot import providers_of
from payload_processor.controllers.children import is_endpoint_name
from payload_processor.controllers.dependents import Dependents
from payload_processor.controllers.model_plan import (
    Gateway,
    Holders,
    awaits_service,
    awaits_verdict,
    closed_route,
    is_foreign,
    plan_model,
    rejection,
)
from payload_processor.controllers.reconciler import Pass
from payload_processor.controllers.status import Phase, Verdict
from payload_processor.controllers.truce import Truce, earlier_rules, is_route_changed_back
from payload_processor.controllers.writer import Blocked, Writer
from payload_processor.sources.kubernetes import api
from payload_processor.sources.kubernetes.world import Difference, Observed


class ModelController:
    name = "external-model-controller"
    subject = api.MODELS
    reads: tuple[api.ResourceType, ...] = (api.PROVIDERS, api.SECRETS, api.ROUTES, api.SERVICES)

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._users = {api.PROVIDERS: Dependents(), api.SECRETS: Dependents()}
        # Each client name's models in the resolver's order: by age, then by key.
        self._names: dict[str, list[tuple[str, Key]]] = {}
        self._truce = Truce()

    def affected(self, difference: Difference) -> Iterable[Key]:
        type, key, old, new = difference
        if type == api.ROUTES:
            if old and new and is_route_changed_back(old, new):
                self._truce.begin()
            return (key,)
        if type == api.SERVICES:
            owners = [one.owner for one in (old, new) if one and is_endpoint_name(one.owner, key.name)]
            return [
                user for name in owners for user in self._users[api.PROVIDERS].of(Key(key.namespace, name))
            ]
        if type != api.MODELS:
            return self._users[type].of(key)
        before, after = _served(old), _served(new)
        if before is after:
            return ()
        self._users[api.PROVIDERS].move(key, providers_of(before), providers_of(after))
        self._users[api.SECRETS].move(key, _secrets_of(before), _secrets_of(after))
        return self._rename(before, after)

    def _rename(self, before: Model | None, after: Model | None) -> list[Key]:
        """Gives the models whose claim to their name has changed."""
        was = {model.client_name: self._holders(model.client_name) for model in (before, after) if model}
        if before:
            ranked = self._names[before.client_name]
            del ranked[bisect.bisect_left(ranked, (before.created, before.key))]
            if not ranked:
                del self._names[before.client_name]
        if after:
            bisect.insort(self._names.setdefault(after.client_name, []), (after.created, after.key))
        changed = [name for name, holders in was.items() if holders != self._holders(name)]
        return [key for name in changed for _, key in self._names.get(name, ())]

    def _holders(self, name: str) -> Holders | None:
        ranked = self._names.get(name)
        return Holders(ranked[0][1], len(ranked) > 1) if ranked else None

    def plan(self, subject: Observed) -> Pass:
        model = subject.resource
        if not isinstance(model, Model):
            return partial(_report_invalid, subject, self._gateway)
        holders = self._holders(model.client_name)
        if model.handed_over or holders is None:
            return _withdraw_route
        return partial(_reconcile, model, holders, self._gateway, self._truce.ends)


def _served(observed: Observed | None) -> Model | None:
    model = observed.resource if observed else None
    return model if isinstance(model, Model) and not model.handed_over else None


def _secrets_of(model: Model | None) -> list[Key]:
    if model is None:
        return []
    overrides = [ref.auth.secret_ref for ref in model.spec.external_provider_refs if ref.auth]
    return [Key(model.key.namespace, secret.name) for secret in overrides if secret]


async def _report_invalid(subject: Observed, gateway: Gateway, writer: Writer) -> None:
    # The resolver does not know the model, so it would not strip clients' credentials on their way out.
    if subject.key in writer.world[api.ROUTES].objects:
        with contextlib.suppress(Blocked):
            await writer.ensure(closed_route(subject.key, gateway))
    await writer.report(Verdict(Phase.FAILED, "InvalidSpec", subject.fault))


async def _withdraw_route(writer: Writer) -> None:
    await writer.withdraw(api.ROUTES)


async def _reconcile(
    model: Model, holders: Holders, gateway: Gateway, truce_ends: float, writer: Writer
) -> None:
    existing = writer.world[api.ROUTES].objects.get(model.key)
    writer.is_new = not (existing or writer.owner.get("status"))
    if writer.is_new and awaits_verdict(model, writer.world):
        return
    plan = plan_model(model, writer.world, holders, gateway)
    if awaits_service(plan, writer.world):
        return
    route, verdict, _ = plan
    if existing and trio.current_time() < truce_ends:
        rules = earlier_rules(plan)
        if existing.manifest()["spec"].get("rules") == rules:
            route = attrs.evolve(route, spec={**route.spec, "rules": rules})
            writer.wake_at(truce_ends)
    fields: dict[str, str | None] = {}
    if is_foreign(model):
        await _withdraw_route(writer)
        fields["httpRouteName"] = None
    # With nothing to serve, a route that exists stays for its policies' sake, but loses its backends.
    elif verdict.phase is Phase.READY or existing:
        try:
            stored = await writer.ensure(route)
        except Blocked as blocked:
            verdict = blocked.verdict
            # The platform would hang this model's policies on the stranger's route.
            fields |= {"httpRouteName": None} if verdict.reason == "NameConflict" else {}
        else:
            fields["httpRouteName"] = model.key.name
            verdict = rejection(stored) or verdict
            if writer.written:
                writer.log.info("ExternalModel HTTPRoute reconciled", httpRoute=model.key.name)
    await writer.report(verdict, fields)
