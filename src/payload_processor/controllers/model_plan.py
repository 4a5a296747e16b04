"""What a model's route and status should be, given the world. No I/O."""

from collections.abc import Sequence
from typing import NamedTuple

import attrs

from payload_processor.catalog.resources import Key, Model, Provider, ProviderRef, Secret
from payload_processor.catalog.targets import Target, Unusable, config_fault, resolve
from payload_processor.controllers.children import Child, label_value
from payload_processor.controllers.routes import MAX_MATCHES, MAX_RULES, Claim, backend_name, route_rules
from payload_processor.controllers.status import LABEL_ADVICE, Phase, Verdict, ready_condition, secret_fault
from payload_processor.sources.kubernetes import api
from payload_processor.sources.kubernetes.world import World

# The original's words. A different status would wake its controller during an upgrade.
_READY = Verdict(Phase.READY, "Reconciled", "HTTPRoute created successfully")


@attrs.frozen
class Gateway:
    key: Key
    # False if it is only the default, which is no reason to move a route.
    explicit: bool


class Holders(NamedTuple):
    """The models that have one client name."""

    oldest: Key
    several: bool


class ModelPlan(NamedTuple):
    route: Child
    # What to report once the route is written. Unless it is Ready, a route that is missing stays so.
    verdict: Verdict
    targets: Sequence[Target]


class _Awaited(Unusable):
    """A ref is left out for now, because something that it names is missing or not ready."""


def is_foreign(model: Model) -> bool:
    """All its refs point at other namespaces, which only the successor supports."""
    return all(
        ref.ref.namespace not in ("", model.key.namespace) for ref in model.spec.external_provider_refs
    )


def plan_model(model: Model, world: World, holders: Holders, gateway: Gateway) -> ModelPlan:
    targets, skipped = [], []
    for ref in model.spec.external_provider_refs:
        try:
            targets.append(_target(model, ref, world))
        except Unusable as reason:
            skipped.append(reason)
    claim = Claim.YOUNGER if holders.oldest != model.key else Claim.OLDEST if holders.several else Claim.SOLE
    rules = route_rules(model, targets, claim)
    route = _route(model.key, rules.manifests, gateway)
    notes = list(dict.fromkeys(map(str, skipped)))
    if skipped and not any(target.weight for target in targets):
        waiting = any(isinstance(reason, _Awaited) for reason in skipped)
        phase, reason_name = (Phase.PENDING, "Reconciling") if waiting else (Phase.FAILED, "ReconcileFailed")
        message = f'ExternalModel "{model.key.name}": no provider refs resolved successfully: '
        return ModelPlan(route, Verdict(phase, reason_name, message + "; ".join(notes)), targets)
    if crowded := dict.fromkeys(f'"{target.provider.name}"' for target in rules.left_out):
        limits = f"an HTTPRoute holds {MAX_RULES} rules and {MAX_MATCHES} matches"
        notes.append(f"no room for refs to {', '.join(crowded)}: {limits}")
    if not any(target.weight for target in targets):
        notes.append("every ref has weight 0, so requests are refused")
    failing = [
        f'requests to ExternalProvider "{target.provider.name}" will fail: {fault}'
        for target in targets
        if target.weight and (fault := config_fault(target))
    ]
    reason_name = "RefsSkipped" if notes else "ConfigMissing" if failing else "NameClash"
    notes += dict.fromkeys(failing)
    if claim is Claim.YOUNGER:
        notes.append(
            f'the client name "{model.client_name}" belongs to the older model {holders.oldest}, '
            f"so this one answers only under /{model.key}"
        )
    verdict = Verdict(Phase.READY, reason_name, "; ".join([_READY.message, *notes])) if notes else _READY
    return ModelPlan(route, verdict, targets)


def awaits_verdict(model: Model, world: World) -> bool:
    """A provider is so new that its controller has yet to look at it. Saying so would only cost a write."""
    home, providers = model.key.namespace, world[api.PROVIDERS].objects
    local = (ref.ref.name for ref in model.spec.external_provider_refs if ref.ref.namespace in ("", home))
    found = (providers.get(Key(home, name)) for name in local)
    return any(one and not one.terminating and not one.manifest().get("status") for one in found)


def awaits_service(plan: ModelPlan, world: World) -> bool:
    """A provider says Ready, but its controller has yet to make its endpoint's Service or to say why not.

    That is so after an edit or an upgrade. Whatever route exists serves better than one that lacks it.
    """
    for target in plan.targets:
        found = world[api.SERVICES].objects.get(Key(target.provider.namespace, backend_name(target)))
        if found is None or found.terminating or found.owner != target.provider.name:
            return True
    return False


def _target(model: Model, ref: ProviderRef, world: World) -> Target:
    key = Key(model.key.namespace, ref.ref.name)
    observed = world[api.PROVIDERS].objects.get(key)
    local = ref.ref.namespace in ("", key.namespace)
    if local and observed and observed.fault:
        raise Unusable(f'ExternalProvider "{key.name}": {observed.fault}')
    provider = world[api.PROVIDERS].resource(key, Provider)
    try:
        target = resolve(model, ref, provider)
    except Unusable as reason:
        raise (_Awaited(str(reason)) if local and provider is None else reason) from None
    assert observed  # Or `resolve` would have refused.
    phase = _provider_phase(observed.manifest())
    if phase != Phase.READY:
        kind = Unusable if phase == Phase.FAILED else _Awaited
        raise kind(f'ExternalProvider "{key.name}" is not ready (phase: {phase})')
    if ref.auth and target.secret:
        secret = world[api.SECRETS].resource(target.secret, Secret)
        if secret is None:
            raise _Awaited(f'secret "{target.secret.name}" does not exist or lacks {LABEL_ADVICE}')
        if fault := secret_fault(secret, target.auth_type):
            raise Unusable(fault)
    return target


def _provider_phase(provider: api.Manifest) -> str:
    """An edit may have mended a failure. One that was Ready stays in its routes until it says otherwise."""
    phase: str = (provider.get("status") or {}).get("phase") or Phase.PENDING
    current = ready_condition(provider).get("observedGeneration") == provider["metadata"]["generation"]
    return phase if current or phase == Phase.READY else Phase.PENDING


def closed_route(key: Key, gateway: Gateway) -> Child:
    """Keeps the policies that hang on a route, and leads nowhere."""
    return _route(key, [{"matches": [{"path": {"type": "PathPrefix", "value": f"/{key}"}}]}], gateway)


def _route(key: Key, rules: list[api.Manifest], gateway: Gateway) -> Child:
    parent = {"group": "gateway.networking.k8s.io", "kind": "Gateway", **gateway.key._asdict()}
    parents = {"parentRefs": [parent]}
    return Child(
        type=api.ROUTES,
        key=key,
        labels={
            api.MANAGED_BY: api.MODEL_RECONCILER,
            "inference.opendatahub.io/external-model": label_value(key.name),
        },
        spec={"rules": rules, "hostnames": None, **(parents if gateway.explicit else {})},
        initial_spec=parents,
    )


def rejection(route: api.Manifest) -> Verdict | None:
    """A gateway's refusal of the route as it is now."""
    for parent in (route.get("status") or {}).get("parents") or ():
        for found in parent.get("conditions") or ():
            current = found.get("observedGeneration") == route["metadata"]["generation"]
            if current and (found["type"], found["status"]) == ("Accepted", "False"):
                gateway = parent["parentRef"]["name"]
                message = (
                    f'Gateway "{gateway}" did not accept the HTTPRoute: {found["reason"]}: {found["message"]}'
                )
                return Verdict(Phase.FAILED, "RouteNotAccepted", message)
    return None
