"""What the providers at one host wait for, and which of them hear of a change."""

import math

import pytest

from payload_processor.catalog.resources import TLS_ANNOTATION
from payload_processor.controllers.hosts import GRACE_SECONDS, Hosts
from payload_processor.demo.manifests import provider
from payload_processor.sources.kubernetes import api
from payload_processor.sources.kubernetes.world import Difference, observe

HOST = "acme.example.com"


def plain_provider(reason):
    manifest = provider("plain", endpoint=HOST, auth={"type": "none"})
    manifest["metadata"]["annotations"] = {TLS_ANNOTATION: "false"}
    return api.PROVIDERS, manifest | {"status": {"conditions": [{"type": "Ready", "reason": reason}]}}


def rule(mode, name="gone"):
    spec = {"host": HOST, "trafficPolicy": {"tls": {"mode": mode}}}
    return api.DESTINATION_RULES, {"metadata": {"namespace": "other", "name": name}, "spec": spec}


def note(hosts, type, old, new):
    before, after = (
        one and observe(type, one | {"metadata": one["metadata"] | {"resourceVersion": "1"}})
        for one in (old, new)
    )
    return hosts.note(Difference(type, after.key, before, after), 0)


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
    """A process that never saw a host's TLS provider must still keep plaintext from it for a while."""
    hosts = Hosts()
    for type, manifest in listed:
        note(hosts, type, None, manifest)
    assert hosts[HOST].tls_until == until


def test_a_corrected_rule_concerns_only_its_provider_and_those_that_wait_for_tls():
    hosts, secure = Hosts(), provider("secure", endpoint=HOST)
    for type, manifest in (plain_provider("Reconciled"), rule("DISABLE", "a"), rule("DISABLE", "b")):
        note(hosts, type, None, manifest)
    assert {key.name for key in note(hosts, api.PROVIDERS, None, secure)} == {"plain", "secure"}
    for name in "ab":
        woken = note(hosts, *rule("DISABLE", name), rule("SIMPLE", name)[1])
        assert {key.name for key in woken} == {name, "secure"}
