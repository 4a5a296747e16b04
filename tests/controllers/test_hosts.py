"""A process that never saw a host's TLS provider must still keep plaintext from that host for a while."""

import math

import pytest

from payload_processor.catalog.resources import TLS_ANNOTATION, Key
from payload_processor.controllers.hosts import GRACE_SECONDS, Hosts
from payload_processor.demo.manifests import provider
from payload_processor.sources.kubernetes import api
from payload_processor.sources.kubernetes.world import Difference, observe

HOST = "acme.example.com"


def plain_provider(reason):
    manifest = provider("plain", endpoint=HOST, auth={"type": "none"})
    manifest["metadata"]["annotations"] = {TLS_ANNOTATION: "false"}
    return api.PROVIDERS, manifest | {"status": {"conditions": [{"type": "Ready", "reason": reason}]}}


def rule(mode):
    spec = {"host": HOST, "trafficPolicy": {"tls": {"mode": mode}}}
    return api.DESTINATION_RULES, {"metadata": {"namespace": "other", "name": "gone"}, "spec": spec}


@pytest.mark.parametrize(
    ("listed", "until"),
    [
        ([plain_provider("Reconciled"), rule("SIMPLE")], GRACE_SECONDS),
        ([rule("SIMPLE"), plain_provider("Reconciled")], GRACE_SECONDS),
        ([plain_provider("InsecureTransport")], GRACE_SECONDS),
        ([plain_provider("HostInUse")], GRACE_SECONDS),
        ([plain_provider("Reconciled"), rule("DISABLE")], -math.inf),
    ],
)
def test_traces_of_tls_in_the_first_list_start_the_wait(listed, until):
    hosts = Hosts()
    for type, manifest in listed:
        metadata = manifest["metadata"] | {"resourceVersion": "1"}
        observed = observe(type, manifest | {"metadata": metadata})
        hosts.note(Difference(type, Key(metadata["namespace"], metadata["name"]), None, observed), 0)
    assert hosts[HOST].tls_until == until
