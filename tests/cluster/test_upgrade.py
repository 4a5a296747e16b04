"""The controllers take over the objects of the Go service and of our first release, in place."""

from pathlib import Path

import pytest
import yaml

from payload_processor.catalog.resources import Key
from payload_processor.controllers import backends as held
from payload_processor.controllers.children import owner_reference
from payload_processor.demo.manifests import external_model
from tests.support.controllers import READY, backends, running_processor, says, settle

EARLIER = Path(__file__).parent / "earlier"
_MESSAGES = {
    "ExternalProvider": "All resources created successfully",
    "ExternalModel": "HTTPRoute created successfully",
}


@pytest.fixture(params=["go_service", "first_release"])
def inherited(request, cluster, namespace):
    """Fills the namespace as that release left it. Gives the children as stored."""
    cluster.apply(*external_model("acme", namespace=namespace))
    owners = {}
    for kind, message in _MESSAGES.items():
        ready = {"type": "Ready", "status": "True", "reason": "Reconciled", "message": message}
        ready |= {"observedGeneration": 1, "lastTransitionTime": "2026-01-01T00:00:00Z"}
        status = {"phase": "Ready", "conditions": [ready]}
        status |= {"httpRouteName": "acme"} if kind == "ExternalModel" else {}
        owners[kind] = cluster.patch(kind, namespace, "acme", {"status": status}, "status")
    text = (EARLIER / f"{request.param}.yaml").read_text().replace("NAMESPACE", namespace)
    children = list(yaml.safe_load_all(text))
    for child in children:
        owner = owners["ExternalModel" if child["kind"] == "HTTPRoute" else "ExternalProvider"]
        child["metadata"] |= {"namespace": namespace, "ownerReferences": [owner_reference(owner)]}
    return [cluster.apply(child) for child in children]


def moved_route(cluster, namespace):
    return cluster.wait("HTTPRoute", namespace, "acme", lambda route: backends(route) != {"acme"})


def test_an_upgrade_adds_two_objects_and_changes_only_the_routes_rules(cluster, namespace, inherited):
    *unchanged, old_route = inherited
    with running_processor(cluster, namespace) as processor:
        route = moved_route(cluster, namespace)
        processor.serving(Key(namespace, "acme"))
        settle(cluster, namespace)
        (service,) = backends(route)
        assert processor.writes() == [
            ("create", "destinationrules", service, 201),
            ("create", "services", service, 201),
            ("update", "httproutes", "acme", 200),
        ]
    assert [cluster.get(child["kind"], namespace, "acme") for child in unchanged] == unchanged
    assert route["metadata"]["uid"] == old_route["metadata"]["uid"]
    assert route["spec"]["parentRefs"] == old_route["spec"]["parentRefs"]
    with running_processor(cluster, namespace) as restarted:
        settle(cluster, namespace)
        assert restarted.writes() == []


def test_an_upgrade_that_a_quota_blocks_leaves_the_route_and_ends_once_there_is_room(
    cluster, namespace, inherited
):
    quotas = f"/api/v1/namespaces/{namespace}/resourcequotas"
    quota = {"metadata": {"name": "few"}, "spec": {"hard": {"services": "1"}}}
    cluster.api.post(quotas, json=quota).raise_for_status()
    # No controller here keeps a quota's count.
    quota["status"] = {"hard": {"services": "1"}, "used": {"services": "1"}}
    cluster.api.put(f"{quotas}/few/status", json=quota).raise_for_status()
    with running_processor(cluster, namespace):
        cluster.wait("ExternalProvider", namespace, "acme", says("Ready", "UpgradeBlocked", "exceeded quota"))
        assert cluster.get("HTTPRoute", namespace, "acme") == inherited[-1]
    cluster.api.delete(f"{quotas}/few").raise_for_status()
    with running_processor(cluster, namespace):
        assert backends(moved_route(cluster, namespace))
        cluster.wait("ExternalProvider", namespace, "acme", READY)


def test_a_service_that_an_inherited_route_names_follows_an_edit_only_after_the_route(
    cluster, namespace, inherited, monkeypatch
):
    monkeypatch.setattr(held, "GRACE_SECONDS", 0)
    cluster.patch("ExternalProvider", namespace, "acme", {"spec": {"endpoint": "new.example.com"}})
    with running_processor(cluster, namespace):
        repointed = cluster.wait("Service", namespace, "acme", lambda it: "new" in it["spec"]["externalName"])
        route = moved_route(cluster, namespace)
        cluster.wait("ExternalProvider", namespace, "acme", READY)
    # One etcd numbers the changes of every kind.
    assert int(route["metadata"]["resourceVersion"]) < int(repointed["metadata"]["resourceVersion"])
