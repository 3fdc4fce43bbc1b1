"""Scripts and route histories that several test modules use."""

from contextlib import suppress

import pytest

from reasoning_guard import TruncatedError
from reasoning_guard.testing import StandIn, Turn
from tests.rig import APIS, MODELS, Rig

ENDLESS = Turn(thinking=10**7)
both_apis = pytest.mark.parametrize("api", APIS)


def warm_route(rig, route):
    """Add a response of 10,000 tokens to the route's history. Another account makes the call, on another stand-in."""
    model = StandIn(Turn(thinking=9999, visible_tokens=1, input_tokens=0), models=MODELS)
    client = rig.client.with_options(api_key="warm-up", http_client=model.options()["http_client"])
    rig.ask(client=client.route(route))
    rig.reports.clear()


def create_warm_rig(script=None, *, warm_routes=("default",), **rules):
    """The history of each of `warm_routes` increases a lower cap to 25,000. All the rig's clients share it."""
    rig = Rig(script, headroom_factor=2.5, **rules)
    rig.guard_options["store"] = None
    rig.client = rig.new_client()
    for route in warm_routes:
        warm_route(rig, route)
    return rig


def send_calls(rig, call_count, *arguments, **request):
    """Read each response to its end, and ignore `TruncatedError`."""
    for _ in range(call_count):
        with suppress(TruncatedError):
            list(rig.ask(*arguments, **request))
