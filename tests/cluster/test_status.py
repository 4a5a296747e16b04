"""Status tells the truth."""

from payload_processor.catalog.resources import MANAGED_LABEL, PORT_ANNOTATION, TLS_ANNOTATION, Key
from payload_processor.demo.manifests import external_model, model, provider, ref, secret
from tests.support.controllers import (
    READY,
    backends,
    condition,
    new_account,
    platform_rules,
    running_processor,
    says,
)


def annotated(manifest, annotations):
    return manifest | {"metadata": manifest["metadata"] | {"annotations": annotations}}


def auth(type, name):
    return {"type": type, "secretRef": {"name": name}}


def test_a_provider_says_what_is_wrong_with_its_secret(cluster, namespace, processor):
    def wait(wanted):
        cluster.wait("ExternalProvider", namespace, "acme", wanted)

    cluster.apply(provider("acme", namespace=namespace, auth=auth("sigv4", "aws")))
    wait(says("Pending", "SecretNotFound", f'secret "aws" not found in namespace "{namespace}"'))
    unlabelled = secret("aws", {"aws-access-key-id": "id", "aws-secret-access-key": "\n"}, namespace)
    unlabelled["metadata"]["labels"] = {}
    cluster.apply(unlabelled)
    wait(says("Failed", "SecretNotLabeled", MANAGED_LABEL))
    cluster.patch("Secret", namespace, "aws", {"metadata": {"labels": {MANAGED_LABEL: "true"}}})
    wait(says("Failed", "SecretInvalid", 'no value for "aws-secret-access-key"'))
    cluster.patch("Secret", namespace, "aws", {"stringData": {"aws-secret-access-key": "s"}})
    wait(READY)
    cluster.patch("Secret", namespace, "aws", {"metadata": {"labels": None}})
    wait(says("Failed", "SecretNotLabeled"))
    processor.wait(lambda snapshot: not snapshot.secrets)


def test_plaintext_is_refused_for_every_kind_of_credential(cluster, namespace, processor):
    for type in ("apikey", "simple", "sigv4", "oauth2"):
        cluster.apply(
            annotated(provider(type, namespace=namespace, auth=auth(type, "k")), {TLS_ANNOTATION: "false"})
        )
        cluster.wait("ExternalProvider", namespace, type, says("Failed", "InsecureTransport", f'"{type}"'))
    assert cluster.list("Service", namespace) == []


def test_the_port_annotation_reaches_every_child_and_a_bad_one_is_named(cluster, namespace, processor):
    cluster.apply(*external_model("acme", namespace=namespace))
    cluster.patch(
        "ExternalProvider", namespace, "acme", annotated({"metadata": {}}, {PORT_ANNOTATION: "8443"})
    )
    cluster.wait("Service", namespace, "acme", lambda found: found["spec"]["ports"][0]["port"] == 8443)
    cluster.wait("ServiceEntry", namespace, "acme", lambda found: found["spec"]["ports"][0]["number"] == 8443)
    cluster.wait("HTTPRoute", namespace, "acme", lambda found: "'port': 8443" in str(found["spec"]))
    cluster.patch("ExternalProvider", namespace, "acme", annotated({"metadata": {}}, {PORT_ANNOTATION: "0"}))
    cluster.wait("ExternalProvider", namespace, "acme", says("Failed", "InvalidAnnotations", "between 1 and"))
    cluster.wait("ExternalModel", namespace, "acme", says("Failed", "ReconcileFailed", "between 1 and"))


def test_providers_on_one_host_are_all_reachable_whichever_service_entry_istio_takes(cluster):
    def declared(namespace, *ports):
        def wanted(entry):
            return [port["number"] for port in entry["spec"]["ports"]] == list(ports)

        return cluster.wait("ServiceEntry", namespace, "acme", wanted)["spec"]

    def apply(namespace, port):
        acme = provider("acme", namespace=namespace, endpoint="ports.example.com", auth=auth("apikey", "k"))
        cluster.apply(secret("k", {"api-key": "k"}, namespace), annotated(acme, {PORT_ANNOTATION: str(port)}))
        cluster.wait("ExternalProvider", namespace, "acme", READY)

    older, younger = cluster.namespace(), cluster.namespace()
    with running_processor(cluster):
        apply(older, 8443)
        apply(younger, 443)
        assert declared(older, 443, 8443) == declared(younger, 443, 8443)
        # One that cannot be used still has the oldest entry.
        cluster.delete("Secret", older, "k")
        cluster.wait("ExternalProvider", older, "acme", says("Pending"))
        apply(younger, 9443)
        declared(older, 8443, 9443)
        cluster.delete("ExternalProvider", older, "acme")
        assert declared(younger, 9443)["ports"] == [{"number": 9443, "name": "https", "protocol": "HTTPS"}]


def test_a_model_names_each_ref_that_it_leaves_out(cluster, namespace, processor):
    cluster.apply(*external_model("acme", namespace=namespace), secret("empty", {"other": "x"}, namespace))
    faults = {
        'unknown apiFormat "soap"': ref("acme", "x", apiFormat="soap"),
        "unresolved placeholders [zone]": ref("acme", "x", path="/{zone}/v1"),
        'secret "empty" has no value for "api-key"': ref("acme", "x", auth=auth("apikey", "empty")),
        'ExternalProvider "gone" not found': ref("gone", "x"),
        'secret "late" does not exist': ref("acme", "x", auth=auth("apikey", "late")),
    }
    cluster.apply(model("mixed", ref("acme", "x"), *faults.values(), namespace=namespace))
    cluster.apply(model("broken", *list(faults.values())[:3], namespace=namespace))
    cluster.apply(model("waiting", list(faults.values())[-1], namespace=namespace))
    message = condition(cluster.wait("ExternalModel", namespace, "mixed", says("Ready", "RefsSkipped")))[
        "message"
    ]
    assert [fault for fault in faults if fault not in message] == []
    cluster.wait("ExternalModel", namespace, "broken", says("Failed", "ReconcileFailed", "no provider refs"))
    assert cluster.get("HTTPRoute", namespace, "broken") is None
    cluster.wait("ExternalModel", namespace, "waiting", says("Pending"))
    cluster.apply(secret("late", {"api-key": "k"}, namespace))
    cluster.wait("ExternalModel", namespace, "waiting", READY)


def test_a_model_says_which_config_its_requests_need(cluster, namespace, processor):
    cluster.apply(*external_model("acme", namespace=namespace))
    cluster.apply(
        model("claude", ref("acme", "x", "vertex-messages", path="/v1/x", config={}), namespace=namespace)
    )
    cluster.wait("ExternalModel", namespace, "claude", says("Ready", "ConfigMissing", "anthropicVersion"))
    cluster.patch("ExternalProvider", namespace, "acme", {"spec": {"config": {"anthropicVersion": "v"}}})
    cluster.wait("ExternalModel", namespace, "claude", READY)


def test_refs_beyond_what_a_route_holds_are_reported_and_never_picked(cluster, namespace, processor):
    names = [f"p{index}" for index in range(16)]
    cluster.apply(secret("key", {"api-key": "k"}, namespace))
    cluster.apply(*(provider(name, namespace=namespace, auth=auth("apikey", "key")) for name in names))
    for name in names:
        cluster.wait("ExternalProvider", namespace, name, READY)
    cluster.apply(model("wide", *(ref(name, "x") for name in names), namespace=namespace))
    cluster.wait(
        "ExternalModel", namespace, "wide", says("Ready", "RefsSkipped", 'no room for refs to "p14", "p15"')
    )
    assert [target.provider.name for target in processor.serving(Key(namespace, "wide")).targets] == names[
        :14
    ]


def test_the_younger_model_of_a_name_says_so_and_inherits_the_name(cluster, namespace, processor):
    cluster.apply(*external_model("acme", namespace=namespace))
    cluster.apply(model("copy", ref("acme", "x"), namespace=namespace, modelName="acme"))
    cluster.wait(
        "ExternalModel", namespace, "copy", says("Ready", "NameClash", f"older model {namespace}/acme")
    )
    assert len(cluster.get("HTTPRoute", namespace, "copy")["spec"]["rules"][-1]["matches"]) == 1
    cluster.delete("ExternalModel", namespace, "acme")
    cluster.wait("ExternalModel", namespace, "copy", READY)
    assert len(cluster.get("HTTPRoute", namespace, "copy")["spec"]["rules"][-1]["matches"]) == 2


def test_long_names_and_awkward_paths_make_objects_that_the_server_accepts(cluster, namespace, processor):
    long_provider, dotted = "9" + "p" * 200, "llama-3.1." + "m" * 100
    cluster.apply(secret("key", {"api-key": "k"}, namespace))
    cluster.apply(
        provider(long_provider, namespace=namespace, endpoint="a.example.com", auth=auth("apikey", "key"))
    )
    refs = [
        ref(long_provider, "arn:aws:bedrock:eu:1:inference-profile/x", "bedrock-converse"),
        ref(long_provider, "gemini-2.5", "gemini"),
        ref(long_provider, "x", path="/a//b|c/?q=1"),
        ref(long_provider, "x", path="/v1/{long}", config={"long": "x" * 2000}),
    ]
    cluster.apply(model(dotted, *refs, namespace=namespace, modelName="Llama 3.1 (über)"))
    cluster.wait("ExternalModel", namespace, dotted, READY)
    assert len(processor.serving(Key(namespace, dotted)).targets) == len(refs)
    services = {service["metadata"]["name"] for service in cluster.list("Service", namespace)}
    assert len(services) == 2 and backends(cluster.get("HTTPRoute", namespace, dotted)) < services
    for name in services:
        cluster.delete("Service", namespace, name)
        cluster.wait("Service", namespace, name)


def test_a_route_that_the_gateway_rejects_is_reported(cluster, namespace, processor):
    cluster.apply(*external_model("acme", namespace=namespace))
    route = cluster.wait("HTTPRoute", namespace, "acme")
    for accepted, wanted in (
        ("False", says("Failed", "RouteNotAccepted", "NotAllowedByListeners")),
        ("True", READY),
    ):
        found = {"type": "Accepted", "status": accepted, "reason": "NotAllowedByListeners", "message": "no"}
        found |= {"observedGeneration": 1, "lastTransitionTime": "2026-01-01T00:00:00Z"}
        parent = {
            "parentRef": route["spec"]["parentRefs"][0],
            "controllerName": "a.io/b",
            "conditions": [found],
        }
        cluster.patch("HTTPRoute", namespace, "acme", {"status": {"parents": [parent]}}, "status")
        assert cluster.wait("ExternalModel", namespace, "acme", wanted)["status"]["httpRouteName"] == "acme"


def test_a_refused_write_is_reported_and_retried(cluster, namespace):
    rules = platform_rules()
    read_only = [
        one | {"verbs": ["get", "list", "watch"]} if "httproutes" in one["resources"] else one
        for one in rules
    ]
    account = new_account(cluster, read_only)
    with running_processor(cluster, namespace, account=account):
        cluster.apply(*external_model("acme", namespace=namespace))
        cluster.wait(
            "ExternalModel", namespace, "acme", says("Failed", "ReconcileFailed", "failed to apply HTTPRoute")
        )
        cluster.service_account(*account.user.split(":")[2:], rules)
        cluster.wait("ExternalModel", namespace, "acme", READY)
