"""The probe's checks. Each records findings with their evidence, and none compares the lengths of two responses."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from reasoning_guard.apis.continuation import PartialOutput
from reasoning_guard.apis.controls import EFFORT
from reasoning_guard.apis.dialect import Fields
from reasoning_guard.apis.wire import Json, as_count, as_objects
from reasoning_guard.policy.policy import Policy
from reasoning_guard.probe.endpoint import MIN_CAP, Endpoint, ProbeError, Sample
from reasoning_guard.registry.facts import EFFORTS, Model
from reasoning_guard.registry.host_facts import Host
from reasoning_guard.registry.hosts import COMPATIBLE, find_host, load_server_kinds
from reasoning_guard.registry.models import find_model

FINDING_NAMES = (
    *("server", "cap_names", "efforts", "reasons", "reasons_by_default", "reasoning_is_counted", "reasoning_is_shown"),
    *("levels_are_acted_on", "off_switches", "budget_field", "continues", "context_window", "default_cap"),
)
_BUDGET, _BUDGET_CAP, _ANSWER_CAP, _OVERSIZED_CAP = 16, 48, 256, 100_000_000
_BUDGET_MESSAGE = "Time is up."
_CHARS_PER_TOKEN = 4
_PREFIX, _PREFIX_CONTINUATION = "First I count up to 80: 70, 71, 72, 73,", "74"
_KINDS_BY_OWNER = {"vllm": "vllm", "sglang": "sglang", "llamacpp": "llama.cpp", "library": "ollama"}
_CONTEXT_FIELDS = Fields(["max_model_len", "meta.n_ctx", "context_length", "context_window"])
_STATED_CONTEXT = re.compile(r"(?:context (?:length|window|size)|max_model_len)\D{0,24}(\d[\d,]{2,})", re.I)
_STATED_MIN_BUDGET = re.compile(r"budget.*?(?:>=|at least|greater than or equal to|between) (\d+)", re.I)


class Finding(NamedTuple):
    value: Any = None
    """`None` is unknown."""
    evidence: str = "not checked"


class Probe:
    def __init__(self, endpoint: Endpoint, policy: Policy) -> None:
        self.endpoint, self._policy = endpoint, policy
        self.findings = dict.fromkeys(FINDING_NAMES, Finding())
        self.host_facts: Json = {}
        """Keys of the `hosts` table that are not derived from a finding."""
        self.stop_reason: str | None = None
        self._model_entry: Json = {}
        self._effort_samples: dict[str, Sample] = {}
        self._reasoning_fields: Json | None = None
        """The request fields that enable reasoning: empty if it is on by default, and `None` if none is known."""

    @property
    def host(self) -> Host:
        return find_host(self.endpoint.address, self._policy.hosts, self.endpoint.kind)

    @property
    def model(self) -> Model:
        return find_model(self.endpoint.model, (self._policy.models, self.host.models), self.host)

    def run_checks(self, on_progress: Callable[[str], None]) -> None:
        """Raise `ProbeError` if no request was answered. A later failure sets `stop_reason`."""
        checks = {
            "the cap": self._check_cap,
            "efforts": self._check_efforts,
            "reasoning": self._check_reasoning,
            "levels": self._check_levels,
            "off switches": self._check_switches,
            "the reasoning budget": self._check_budget,
            "continuation": self._check_continuation,
            "the context window": self._check_limits,
        }
        try:
            for number, (name, check) in enumerate(checks.items(), 1):
                on_progress(f"[{number}/{len(checks)}] Checking {name} ({self.endpoint.spent_tokens:,} tokens spent)")
                check()
        except ProbeError as error:
            if self.findings["server"].value is None:
                raise
            self.stop_reason = str(error)

    def _record_finding(self, name: str, value: Any, evidence: str) -> None:
        self.findings[name] = Finding(value, evidence)

    def _check_cap(self) -> None:
        endpoint, samples = self.endpoint, {}
        for name in sorted(endpoint.api.cap_names, key=lambda name: name != self.host.cap_name):
            endpoint.cap_name = name
            samples[name] = endpoint.send_request()
        if all(sample.rejection for sample in samples.values()):
            raise ProbeError(f"The server rejected a minimal request: {samples[endpoint.cap_name].rejection}")
        entries = as_objects(endpoint.fetch_metadata("models").get("data"))
        self._model_entry = self._find_entry(entries, "id")
        endpoint.kind = endpoint.kind or _KINDS_BY_OWNER.get(str(self._model_entry.get("owned_by")))
        is_unlisted = entries and not self._model_entry
        evidence = "its address and responses" + (f"; /models does not list {endpoint.model}" if is_unlisted else "")
        self._record_finding("server", find_host(endpoint.address, {}, endpoint.kind).kind, evidence)

        outcomes = {name: _describe_cap(sample) for name, sample in samples.items()}
        working_names = [name for name, outcome in outcomes.items() if outcome in ("holds", "is not reached")]
        evidence = f"at {MIN_CAP} tokens, " + ", ".join(f"{name} {outcome}" for name, outcome in outcomes.items())
        self._record_finding("cap_names", None if "is not reached" in outcomes.values() else working_names, evidence)
        if not working_names:
            if any(sample.is_truncated and sample.text and sample.has_reasoning for sample in samples.values()):
                self.host_facts["cap_bounds_reasoning"] = False
            raise ProbeError("No cap limits this endpoint's output, so the spending limit cannot be enforced.")
        endpoint.cap_name = min(working_names, key=lambda name: outcomes[name] != "holds")
        if samples[endpoint.cap_name].has_reasoning:
            self._reasoning_fields = {}
        if len(samples) > 1 and "stream_options" not in endpoint.optional_fields:
            self.host_facts["stream_usage"] = False

    def _check_efforts(self) -> None:
        samples = {effort: self.endpoint.send_request({self.endpoint.api.effort_param: effort}) for effort in EFFORTS}
        self._effort_samples = {effort: sample for effort, sample in samples.items() if not sample.rejection}
        rejected = ", ".join(effort for effort in EFFORTS if effort not in self._effort_samples)
        self._record_finding("efforts", list(self._effort_samples), f"rejected: {rejected or 'no effort'}")

    def _check_reasoning(self) -> None:
        endpoint = self.endpoint
        levels = [{endpoint.api.effort_param: e} for e, sample in self._effort_samples.items() if sample.has_reasoning]
        # Unstreamed, since a gateway may add a count to streams only. A whole response shows a lone closing tag too.
        sample = endpoint.send_request(cap=_ANSWER_CAP if self._reasoning_fields is None else MIN_CAP, stream=False)
        if self._reasoning_fields is None and sample.has_reasoning:
            self._record_finding("reasons", True, "a whole response has reasoning")
            raise ProbeError("A truncated response does not show its reasoning. Enable the server's reasoning parser.")
        if self._reasoning_fields is None:
            switches = [{path: not off} for path, off in self.host.thinking_off.items() if isinstance(off, bool)]
            enabling = (fields for fields in switches if endpoint.send_request(fields).has_reasoning)
            self._reasoning_fields = levels[-1] if levels else next(enabling, None)
        fields = self._reasoning_fields
        if fields is None:
            # A model may skip reasoning on this question, and a prompt that an effort changes shows that it can reason.
            prompt_sizes = {each.input_tokens for each in self._effort_samples.values()}
            is_conclusive = sample.text and not (sample.is_truncated or len(prompt_sizes) > 1 or self.model.reasoning)
            evidence = "no reasoning by default, at any effort or with any switch"
            self._record_finding("reasons", False if is_conclusive else None, evidence)
            return
        sample = endpoint.send_request(fields, stream=False) if fields else sample
        self._record_finding("reasons", True, f"reasoning with {fields or 'no control'}")
        self._record_finding("reasons_by_default", not fields, "a request with no control")
        if sample.output_tokens is not None and sample.has_reasoning:
            count = sample.reasoning_tokens
            evidence = "usage has no reasoning count" if count is None else f"usage counts {count} reasoning tokens"
            self._record_finding("reasoning_is_counted", bool(count), evidence)
            self._record_finding("reasoning_is_shown", bool(sample.thinking), f"{len(sample.thinking)} characters")
            if sample.is_counted_in_total:
                self.host_facts["reasoning_in_total"] = True
            elif count is not None:
                self.host_facts["counts_reasoning"] = count > 0

    def _check_levels(self) -> None:
        if self._reasoning_fields is not None:
            self._record_finding("levels_are_acted_on", *self._find_level_evidence())

    def _find_level_evidence(self) -> tuple[bool | None, str]:
        endpoint, host = self.endpoint, self.host
        levels = [sample for effort, sample in self._effort_samples.items() if effort != "none"]
        if not levels:
            return False, "every level is rejected"
        if len({sample.input_tokens for sample in levels if sample.has_reasoning and sample.input_tokens}) > 1:
            return True, "the prompt's token count differs between levels"
        if endpoint.kind == "llama.cpp":
            path = "chat_template_caps.supports_reasoning_effort"
            if found := Fields([path]).find(endpoint.fetch_metadata("../props")):
                return bool(found[path]), f"{path} in /props"
        if endpoint.kind == "ollama":
            details = endpoint.fetch_metadata("../api/show", {"model": endpoint.model})
            template = str(details.get("template"))
            if ".Think" in template and "\nRENDERER " not in str(details.get("modelfile")):
                return ".ThinkLevel" in template, "whether the template in /api/show reads .ThinkLevel"
        if host.kind != COMPATIBLE and (host.effort_levels != "template" or self.model.efforts):
            return host.effort_levels != "ignored", "the registry; not measured"
        if not endpoint.send_request({endpoint.api.effort_param: "invalid"}).rejection:
            return None, "an invalid effort is accepted too"
        if self.model.efforts:
            return True, "an invalid effort is rejected, and the registry lists levels for the model"
        return None, "an invalid effort is rejected, but the chat template may still ignore a level"

    def _check_switches(self) -> None:
        if self._reasoning_fields != {}:
            return
        switches = dict.fromkeys((*self.host.thinking_switches, EFFORT, *self.host.thinking_off))
        working = list(filter(self._try_switch, switches))
        self._record_finding("off_switches", working, f"{len(switches) - len(working)} others are ignored or rejected")

    def _try_switch(self, switch: str) -> bool:
        """Return whether two responses have no reasoning. A model may skip it once by chance."""
        samples = (self.endpoint.send_request(self._build_switch_fields(switch)) for _ in range(2))
        return all(sample.text.strip() and not sample.has_reasoning for sample in samples)

    def _build_switch_fields(self, switch: str) -> Json:
        return (
            {self.endpoint.api.effort_param: "none"} if switch == EFFORT else {switch: self.host.thinking_off[switch]}
        )

    def _check_budget(self) -> None:
        host, reasons = self.host, self._reasoning_fields is not None
        if reasons and self.endpoint.send_request(self._reasoning_fields or {}, cap=_BUDGET_CAP).text.strip():
            self._record_finding("budget_field", None, f"reasoning ends within {_BUDGET_CAP} tokens without one")
            return
        paths = dict.fromkeys(filter(None, (host.thinking_budget, *host.thinking_budget_fields)))
        if not any(map(self._try_budget_field, paths)) and reasons:
            # A server whose budget switches reasoning on may silently raise a small one to its minimum.
            value = None if host.budget_enables_thinking else False
            self._record_finding("budget_field", value, f"no known field stops reasoning near {_BUDGET} tokens")

    def _try_budget_field(self, path: str) -> bool:
        """Return whether the server reads a budget from `path`, and record the findings if it does."""
        endpoint, host = self.endpoint, self.host
        owner = next(
            (kind for kind in (host, *load_server_kinds().values()) if kind.thinking_budget == path),
            load_server_kinds()[COMPATIBLE],
        )
        fields, facts = {**owner.thinking_budget_request, path: _BUDGET}, {}
        if owner.thinking_budget_message:
            fields[owner.thinking_budget_message] = _BUDGET_MESSAGE
        sample = endpoint.send_request(fields, cap=_BUDGET_CAP)
        if self._reasoning_fields != {} and sample.has_reasoning:
            facts["budget_enables_thinking"] = True
        elif self._reasoning_fields and not sample.rejection:
            sample = endpoint.send_request(fields | self._reasoning_fields, cap=_BUDGET_CAP)

        token_count = len(sample.thinking) / _CHARS_PER_TOKEN or sample.reasoning_tokens or 0
        if minimum := _STATED_MIN_BUDGET.search(sample.rejection or ""):
            self.host_facts["min_thinking_budget"] = int(minimum[1])
            self._record_finding("budget_field", path, f"its error states a minimum of {minimum[1]}; not measured")
        elif sample.text.strip() and _BUDGET / 3 <= token_count <= 2 * _BUDGET:
            self._record_finding("budget_field", path, f"reasoning stops near a budget of {_BUDGET} tokens")
            level = next((effort for effort in self._effort_samples if effort != "none"), None)
            if level and endpoint.send_request(fields | {endpoint.api.effort_param: level}).rejection:
                self.host_facts["excludes_effort"] = list(host.excludes_effort) or [path]
        else:
            return False
        self.host_facts |= facts
        if owner.thinking_budget_request != host.thinking_budget_request:
            self.host_facts["thinking_budget_request"] = owner.thinking_budget_request
        if _BUDGET_MESSAGE in sample.thinking:
            self.host_facts["thinking_budget_message"] = owner.thinking_budget_message
        if self._reasoning_fields is None:
            self._record_finding("reasons", sample.has_reasoning or None, "the server takes a reasoning budget")
            self._record_finding("reasons_by_default", False, "a request with no control")
        return True

    def _check_continuation(self) -> None:
        api, reasons = self.endpoint.api, self._reasoning_fields is not None
        if reasons and not self.findings["reasoning_is_shown"].value:
            self._record_finding("continues", None, "there is no reasoning text to continue")
            return
        prefix = PartialOutput(thinking=_PREFIX) if reasons else PartialOutput(text=_PREFIX)
        known = (host.continuation for host in (self.host, *load_server_kinds().values()) if host.continuation)
        candidates = {
            repr(api.append_prefix({}, prefix, how)): how for how in reversed(list(known)) if api.name in how.apis
        }
        for how in sorted(candidates.values(), key=lambda how: how != self.host.continuation):
            sample = self.endpoint.send_request(self._reasoning_fields or {}, cap=2 * MIN_CAP, prefix=(prefix, how))
            output = sample.thinking if reasons and how.thinking_field else sample.thinking + sample.text
            if output.strip().removeprefix(_PREFIX).lstrip().startswith(_PREFIX_CONTINUATION):
                self._record_finding("continues", True, "it completes a sentence that was sent as a prefix")
                if how != self.host.continuation:
                    unverified = {"apis", "keeps_format"}
                    fields = how.model_dump(exclude_defaults=True, exclude=unverified)
                    self.host_facts["continuation"] = {"apis": [api.name], **fields}
                return
        self._record_finding("continues", False, "it completes no prefix in a known format")

    def _check_limits(self) -> None:
        endpoint, entry, source = self.endpoint, self._model_entry, "/models"
        self._record_finding("default_cap", None, "the server does not state one")
        if endpoint.kind == "ollama":
            loaded_models = as_objects(endpoint.fetch_metadata("../api/ps").get("models"))
            entry, source = self._find_entry(loaded_models, "name"), "/api/ps"
            parameters = endpoint.fetch_metadata("../api/show", {"model": endpoint.model}).get("parameters")
            if found := re.search(r"num_predict\s+([1-9]\d*)", str(parameters)):
                self._record_finding("default_cap", int(found[1]), "num_predict in /api/show")
        window = next(filter(None, map(as_count, _CONTEXT_FIELDS.find(entry).values())), None)
        switches = self.findings["off_switches"].value
        # A server may accept the oversized cap. With reasoning off, the answer is short all the same.
        if not window and (switches or self._reasoning_fields != {}):
            fields = self._build_switch_fields(switches[0]) if switches else {}
            rejection = endpoint.send_request(fields | {endpoint.cap_name: _OVERSIZED_CAP}).rejection
            stated = [int(number.replace(",", "")) for number in _STATED_CONTEXT.findall(rejection or "")]
            window, source = next((n for n in stated if n < _OVERSIZED_CAP), None), "the error for an oversized cap"
        self._record_finding("context_window", window, source if window else "the server does not state it")

    def _find_entry(self, entries: list[Json], key: str) -> Json:
        names = (self.endpoint.model, f"{self.endpoint.model}:latest")
        return next((entry for entry in entries if entry.get(key) in names), {})


def _describe_cap(sample: Sample) -> str:
    if sample.rejection:
        return "is rejected"
    return "is exceeded" if sample.exceeds_cap else "holds" if sample.is_truncated else "is not reached"
