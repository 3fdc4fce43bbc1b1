"""Holds what the guard counted against what the callers saw and the stand-in billed."""

from collections import Counter
from math import isclose

from benchmarks.soak.models import LEFT_TOKENS
from benchmarks.soak.rig import BUDGETS
from reasoning_guard.stores.status import read_status


def mismatches(rig):
    """Each count that is off, as what it is and what it should be."""
    counted = _prometheus(rig.registry) | _otel(rig.otel) | _accounts(rig.store)
    with rig.usage_log.open("rb") as lines:
        counted["log lines"] = sum(1 for _ in lines)
    outcomes, bill = rig.seen, Counter(rig.model.bill())
    bill.subtract(rig.billed_before)
    selections, continues = outcomes.pop("selections", 0), rig.path.dialect == "llama.cpp"
    charged = counted.get("cost_usd_total", 0) + counted.get("estimated_cost_usd_total", 0)
    wanted = {
        **outcomes,
        **dict.fromkeys(("calls_total", "otel calls", "log lines"), outcomes.total()),
        "otel durations": outcomes.total() - counted.get("refusals_total", 0),
        "spans": outcomes.total() + selections if rig.path.traced else 0,
        "selections_total": selections,
        "output_tokens_total": bill["output_tokens"] - LEFT_TOKENS * outcomes["abandoned"],  # never reported
        "reasoning_tokens_total": 0 if continues else bill["reasoning_tokens"],  # llama.cpp gives no count
        "wasted_tokens_total": 0 if continues else bill["cut_tokens"],
        "faults_total": 0,
        "spent by all": charged,
        "spent by tenants": charged - rig.shadow_usd,
        "held": 0,
    }
    if "shadow" in rig.path.rules:
        wanted["shadows_total"] = counted.get("shadows_total") or 1
    if cause := rig.path.cause:
        wanted[cause] = counted.get(cause) or 1
    pairs = {name: (counted.get(name, 0), value) for name, value in wanted.items()}
    return {name: pair for name, pair in pairs.items() if not isclose(*pair, rel_tol=0, abs_tol=1e-4)}


def _prometheus(registry):
    sums = Counter()
    for sample in (sample for family in registry.collect() for sample in family.samples):
        name = sample.name.removeprefix("reasoning_guard_")
        sums[name] += sample.value
        if name == "calls_total":
            sums[sample.labels["outcome"]] += sample.value
        elif name == "changes_total" and sample.labels["applied"] == "true":
            sums[sample.labels["cause"]] += sample.value
    return dict(sums)


def _otel(otel):
    scopes = otel.reader.get_metrics_data().resource_metrics[0].scope_metrics
    points = {metric.name: metric.data.data_points for scope in scopes for metric in scope.metrics}
    return {
        "otel calls": sum(point.value for point in points["reasoning_guard.calls"]),
        "otel durations": sum(point.count for point in points["gen_ai.client.inference.duration"]),
        "spans": otel.spans(),
    }


def _accounts(store):
    accounts = read_status(f"sqlite:///{store}").budgets
    spent = {f"spent by {name}": sum(a.spent_usd for a in accounts if a.name == name) for name in BUDGETS}
    return spent | {"held": sum(account.reserved_usd for account in accounts)}
