"""Giving way to a pod of the release before endpoint Services, which changes two of our objects back.

Its versions serve both releases. So we leave them for a while, and then try whether it has gone.
"""

import math
from typing import cast

import trio

from payload_processor.controllers.children import is_endpoint_name, service_name
from payload_processor.controllers.model_plan import ModelPlan
from payload_processor.controllers.routes import backend_name
from payload_processor.sources.kubernetes import api
from payload_processor.sources.kubernetes.world import Observed

# Short beside a rolling upgrade. One that follows another at once is twice as long: that pod may stay.
FIRST_SECONDS, LONGEST_SECONDS = 30.0, 480.0


class Truce:
    def __init__(self) -> None:
        self.ends = -math.inf
        self._seconds = FIRST_SECONDS

    def begin(self) -> None:
        if (now := trio.current_time()) >= self.ends:
            again = now < self.ends + FIRST_SECONDS
            self._seconds = min(2 * self._seconds, LONGEST_SECONDS) if again else FIRST_SECONDS
            self.ends = now + self._seconds


def is_route_changed_back(old: Observed, new: Observed) -> bool:
    """The route serves the same destinations, but through a provider's Service in place of an endpoint's."""
    if old.resource != new.resource:
        return False
    before, after = _services(old), _services(new)
    return len(before) == len(after) and any(map(is_endpoint_name, after, before))


def _services(route: Observed) -> list[str]:
    rules = route.manifest()["spec"].get("rules") or ()
    return [backend["name"] for rule in rules for backend in rule.get("backendRefs") or ()]


def earlier_rules(plan: ModelPlan) -> object:
    """The route's rules as releases before endpoint Services write them: with the providers' Services."""
    names = {backend_name(target): service_name(target.provider.name) for target in plan.targets}
    rules = cast(list[api.Manifest], plan.route.spec["rules"])
    return [
        rule | {"backendRefs": [one | {"name": names[one["name"]]} for one in rule["backendRefs"]]}
        if "backendRefs" in rule
        else rule
        for rule in rules
    ]


def is_entry_changed_back(old: Observed, new: Observed) -> bool:
    """The ServiceEntry has lost all its ports but one."""
    return len(ports_of(new)) == 1 and ports_of(new) < ports_of(old)


def ports_of(entry: Observed) -> set[int]:
    return {port["number"] for port in (entry.manifest().get("spec") or {}).get("ports") or ()}
