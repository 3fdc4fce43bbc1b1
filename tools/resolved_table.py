"""Writes what every model and server resolves to, so that a diff shows the whole effect of a data edit.

python -m tools.resolved_table
"""

from pathlib import Path

from reasoning_guard.registry.facts import ModelFacts
from reasoning_guard.registry.hosts import COMPATIBLE, load_server_kinds
from reasoning_guard.registry.models import find_model, load_model_ids

SNAPSHOT = Path(__file__).parents[1] / "tests" / "registry" / "resolved.txt"
METADATA_KEYS = {"kind", "addresses", "header_patterns", "response_patterns", "evidence", "source", "checked"}
HOSTED_NAMES = """
    openai/gpt-6.2-sol openai/gpt-5:online azure/gpt-5.5 openai.gpt-5.5 us.openai.gpt-5.6-luna openai-gpt-4.1
    openai/gpt-oss-120b openai/gpt-oss-120b:groq gpt-oss:20b gpt-oss:120b-cloud openai.gpt-oss-20b-1:0
    databricks-gpt-oss-120b @cf/openai/gpt-oss-20b accounts/fireworks/models/gpt-oss-120b gpt-oss-20b-Q4_K_M.gguf
    deepseek-ai/DeepSeek-R1 deepseek-r1:8b deepseek-r1:latest us.deepseek.r1-v1:0 deepseek-r1-distill-llama-70b
    deepseek-chat deepseek-v4-flash Qwen/QwQ-32B qwen3 qwen3:0.6b qwen/qwen3-32b Qwen/Qwen3-4B-Thinking-2507
    Qwen/Qwen3-4B-Instruct-2507 qwen3-coder:30b qwen3-max Qwen/Qwen2.5-VL-72B-Instruct zai-org/GLM-4.7 zai-glm-4.7
    moonshotai/Kimi-K2-Thinking kimi-k2.5 minimax/minimax-m2:free magistral-medium-2507 mistral-large-latest
    HuggingFaceTB/SmolLM3-3B gemma-4-31b-it gemma3:12b llama-3.3-70b-versatile anthropic/claude-sonnet-4.6
""".split()  # noqa: SIM905


def resolved_table() -> str:
    lines = []
    for name in (*sorted(load_model_ids()), *HOSTED_NAMES):
        model = find_model(name)
        facts = model.model_dump(mode="json", exclude_defaults=True, include=set(ModelFacts.model_fields))
        is_verified = any(model.is_verified(fact) for fact in facts)
        weak = (
            f"weak={','.join(model.weak)}"
            if is_verified and model.weak
            else ""
            if is_verified or not facts
            else "all weak"
        )
        lines.append(f"{name} -> {model.family}: {_pairs(facts)} {weak}".rstrip())

    common = load_server_kinds()[COMPATIBLE].model_dump(mode="json", exclude=METADATA_KEYS)
    lines.append(f"\n{COMPATIBLE}:")
    lines += [f"  {key} = {value}" for key, value in common.items()]
    for name, kind in load_server_kinds().items():
        facts = kind.model_dump(mode="json", include=set(common))
        if own := [f"  {key} = {value}" for key, value in facts.items() if value != common[key]]:
            lines += [f"{name}:", *own]
    return "\n".join(lines) + "\n"


def _pairs(facts: dict) -> str:
    return " ".join(f"{key}={','.join(value) if isinstance(value, list) else value}" for key, value in facts.items())


if __name__ == "__main__":
    SNAPSHOT.write_text(resolved_table(), "utf-8")
