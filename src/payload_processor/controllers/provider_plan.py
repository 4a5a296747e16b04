"""The objects that a provider should have. No I/O.

Those with the provider's name follow its edits. Those with its endpoint's name are never repointed, so that
they mean the same to a gateway that hears of them late.
"""

from collections.abc import Mapping

from payload_processor.catalog.resources import Key
from payload_processor.controllers.children import Child, label_value
from payload_processor.sources.kubernetes import api
from payload_processor.sources.kubernetes.world import Observed

_PROVIDER_LABEL = "inference.opendatahub.io/external-provider"


def provider_of(observed: Observed) -> Key:
    """With no owner, it is an orphan that a provider of that name may adopt."""
    namespace, name = observed.key
    if observed.owner:
        return Key(namespace, observed.owner)
    label = (observed.manifest()["metadata"].get("labels") or {}).get(_PROVIDER_LABEL)
    # The label of a long name is shortened.
    return Key(namespace, label if label and label != label_value(name) else name)


def service(provider: Key, name: str, host: str, port: int) -> Child:
    spec = {
        "type": "ExternalName",
        "externalName": host,
        "ports": [{"port": port, "targetPort": port, "protocol": "TCP"}],
        "selector": None,
    }
    return child(api.SERVICES, provider, name, spec)


def service_entry(provider: Key, host: str, ports: set[int], *, tls: bool) -> Child:
    protocol = "https" if tls else "http"
    # A port has the same name in each of a host's entries, because Istio pools their endpoints.
    names = {port: protocol if len(ports) == 1 else f"{protocol}-{port}" for port in sorted(ports)}
    spec = {
        "hosts": [host],
        "location": "MESH_EXTERNAL",
        "resolution": "DNS",
        "ports": [
            {"number": port, "name": name, "protocol": protocol.upper()} for port, name in names.items()
        ],
        "endpoints": None,
        "workloadSelector": None,
    }
    return child(api.SERVICE_ENTRIES, provider, provider.name, spec)


def destination_rule(provider: Key, name: str, host: str, *, tls: bool) -> Child:
    spec = {
        "host": host,
        "trafficPolicy": {"tls": {"mode": "SIMPLE" if tls else "DISABLE"}},
        "workloadSelector": None,
    }
    return child(api.DESTINATION_RULES, provider, name, spec)


def child(
    type: api.ResourceType, provider: Key, name: str, spec: Mapping[str, object] | None = None
) -> Child:
    labels = {api.MANAGED_BY: api.PROVIDER_RECONCILER, _PROVIDER_LABEL: label_value(provider.name)}
    return Child(type=type, key=Key(provider.namespace, name), labels=labels, spec=spec or {})
