"""A call's label set, and its attributes under the OpenTelemetry GenAI conventions."""

from typing import NamedTuple

DEFAULT_EFFORT = "default"
"""The `effort` label of a call that names none, to a model whose default is unknown."""
_PROVIDER_NAMES = {
    "aws": "aws.bedrock",
    "azure": "azure.ai.openai",
    "google": "gcp.gemini",
    "mistral": "mistral_ai",
    "x-ai": "x_ai",
}
"""Those that the conventions spell differently from `genai-prices`."""


class Labels(NamedTuple):
    route: str
    model: str
    effort: str
    provider: str
    host: str


def build_attributes(labels: Labels, *, is_standard: bool = True) -> dict[str, str]:
    """Each attribute adds to the cost of every record, so the guard's own metrics get only the first three."""
    attributes = {"reasoning_guard.route": labels.route, "gen_ai.request.model": labels.model}
    if labels.effort != DEFAULT_EFFORT:
        attributes["gen_ai.request.reasoning.level"] = labels.effort
    if not is_standard:
        return attributes
    address = labels.host.partition("/")[0]
    address = address[1 : address.find("]")] if address.startswith("[") else address.partition(":")[0]
    is_vertex = labels.provider == "google" and "aiplatform" in address
    provider = "gcp.vertex_ai" if is_vertex else _PROVIDER_NAMES.get(labels.provider, labels.provider)
    return attributes | {"gen_ai.operation.name": "chat", "gen_ai.provider.name": provider, "server.address": address}
