"""What each remedy for a repetition loop in reasoning achieves, on a live llama.cpp server.

    python -m benchmarks.loop_remedies prefilled --base-url URL --model MODEL --results prefilled.jsonl
    python -m benchmarks.loop_remedies natural --base-url URL --model MODEL --results natural.jsonl

`prefilled` appends a repeated sentence to the start of the model's own reasoning, and keeps the questions on which the
model goes on repeating it. `natural` keeps the questions on which the model loops unaided at temperature 0.

A variant whose name starts with `guard` sends the looping request through the installed `GuardedClient`. To compare
releases, run it under each with the same result file and another name. A truncated answer counts as no answer.

Each remedy is tried once, unstreamed, with a cap of 768. The guard's tokens include the loop. A prefilled loop shows a
remedy's cost and whether it gives an answer, but not whether the loop would recur.
"""

import json
import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import httpx2
from openai import OpenAI

from benchmarks.live import TIMEOUT_S, Question, ResultFile, Row, build_parser, print_table
from benchmarks.reasoning_limits import build_questions
from reasoning_guard import GuardedClient, TruncatedError

# Lazy, so that the `guard` variants also run under 0.2.0, which has neither name.
lazy from reasoning_guard.apis.repetition import find_trailing_loop
lazy from reasoning_guard.preflight.reasoning import CLOSING_PHRASE

REMEDY_CAP = 768
CALLER_CAPS = {"prefilled": 256, "natural": REMEDY_CAP}
LONG_REASONING_INSTRUCTION = "Think at length. List many numbered steps, and check each one."
START_TOKENS = 48
CHECK_TOKENS = 32
LOOP_SENTENCE = " Wait, let me check that again."
LOOP_COPY_COUNT = 12
DEFAULT_VARIANTS = ["continue", "resample-0", "resample-0.6", "force", "guard"]
SHORT_QUESTIONS = [
    Question("What is 14 times 6?", "84"),
    Question("How many minutes are in 3.5 hours?", "210"),
    Question("What is 15% of 80?", "12"),
    Question("I had 52 stamps, gave away 17 and bought 8. How many do I have?", "43"),
    Question("How many legs do 3 spiders and 2 hens have?", "28"),
    Question("If 4 tickets cost $36, what do 7 cost?", "63"),
    Question("What is the next number: 3, 6, 12, 24?", "48"),
    Question("Ada is taller than Ben, and Cy is shorter than Ben. Who is shortest?", "Cy", "Ada|Ben|Cy"),
    Question("Which is heavier, 2 kg of sand or 1,500 g of iron?", "sand", "sand|iron"),
    Question("Is 91 prime? Answer yes or no.", "no", "yes|no"),
]


def build_long_questions() -> list[Question]:
    """Return 16 questions that do not ask for only the answer, with an instruction that makes loops more likely."""
    questions = SHORT_QUESTIONS + build_questions()[:12:2]
    return [question._replace(prompt=f"{question.prompt} {LONG_REASONING_INSTRUCTION}") for question in questions]


def add_prefill(request: Row, reasoning: str, text: str = "") -> Row:
    messages = [*request["messages"], {"role": "assistant", "content": text, "reasoning_content": reasoning}]
    return request | {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}


def send_request(client: OpenAI, request: Row) -> Row:
    response = client.chat.completions.create(model=request["model"], messages=request["messages"], extra_body=request)
    choice = response.choices[0]
    answer, reasoning = choice.message.content or "", getattr(choice.message, "reasoning_content", None) or ""
    loop = find_trailing_loop(answer or reasoning, is_visible=False) if choice.finish_reason == "length" else None
    return {
        "answer": answer if choice.finish_reason == "stop" else "",
        "reasoning": reasoning,
        "output_tokens": response.usage.completion_tokens,
        "loop_length": loop.length if loop else 0,
    }


def provoke_natural_loop(client: OpenAI, request: Row) -> Row:
    row = send_request(client, request | {"max_tokens": CALLER_CAPS["natural"]})
    is_loop = row["loop_length"] > 0
    return row | {"is_loop": is_loop, "before_loop": row["reasoning"][: -row["loop_length"]], "prefill": None}


def provoke_prefilled_loop(client: OpenAI, request: Row) -> Row:
    start = send_request(client, request | {"max_tokens": START_TOKENS})["reasoning"]
    start = start[: max(start.rfind(". "), start.rfind(".\n"), start.rfind("? ")) + 1]
    prefill = start + LOOP_SENTENCE * LOOP_COPY_COUNT
    row = send_request(client, add_prefill(request, prefill) | {"max_tokens": CHECK_TOKENS})
    is_loop = row["reasoning"].count(LOOP_SENTENCE) >= LOOP_COPY_COUNT + 3
    # The detector keeps a loop's first copy, so the remedies do too.
    return row | {"is_loop": is_loop, "before_loop": start + LOOP_SENTENCE, "prefill": prefill}


def measure_remedy(client: OpenAI, request: Row, variant: str, before_loop: str) -> Row:
    requests = {
        "continue": add_prefill(request, before_loop),
        "resample-0": request,
        "resample-0.6": request | {"temperature": 0.6, "seed": 1},
        "force": add_prefill(request, before_loop + CLOSING_PHRASE, "\n"),
    }
    return send_request(client, requests[variant] | {"max_tokens": REMEDY_CAP})


class PrefillTransport(httpx2.HTTPTransport):
    """Adds `prefill` to the reasoning of the first request only. The server repeats it in its response."""

    def __init__(self, prefill: str | None) -> None:
        super().__init__(limits=httpx2.Limits(max_keepalive_connections=0))
        self._prefill = prefill

    def handle_request(self, request: Any) -> Any:
        if self._prefill:
            body, self._prefill = add_prefill(json.loads(request.content), self._prefill), None
            request = httpx2.Request("POST", request.url, json=body, extensions=request.extensions)
        return super().handle_request(request)


def measure_guard(base_url: str, request: Row, prefill: str | None, cap: int) -> Row:
    """`max_cap` bounds the cost of a loop that is continued."""
    reports = []
    with GuardedClient(
        base_url=base_url,
        api_key="none",
        timeout=TIMEOUT_S,
        policy={"defaults": {"max_cap": 3 * cap}, "hosts": {base_url: {"like": "llama.cpp"}}},
        http_client=httpx2.Client(transport=PrefillTransport(prefill)),
        on_call=reports.append,
    ) as client:
        try:
            choice = client.chat.completions.create(**request, max_tokens=cap).choices[0]
            answer = choice.message.content if choice.finish_reason == "stop" else ""
        except TruncatedError:
            answer = ""
    return {
        "answer": answer or "",
        "output_tokens": reports[0].usage.output_tokens,
        "attempt_tokens": [attempt.usage.output_tokens for attempt in reports[0].attempts],
        "causes": [change.cause for change in reports[0].changes],
    }


def summarize_variant(variant: str, questions: list[Question], rows: list[Row]) -> list[object]:
    answers = [row["answer"] for row in rows]
    return [
        variant,
        f"{sum(bool(answer.strip()) for answer in answers)} of {len(rows)}",
        sum(map(Question.check_answer, questions, answers, strict=True)),
        "" if variant.startswith("guard") else sum(row["loop_length"] > 0 for row in rows),
        round(sum(row["output_tokens"] for row in rows) / len(rows)),
    ]


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("source", choices=["prefilled", "natural"])
    parser.add_argument("--variants", nargs="*", default=DEFAULT_VARIANTS)
    args = parser.parse_args()
    logging.getLogger("reasoning_guard").setLevel(logging.ERROR)
    client, results = OpenAI(base_url=args.base_url, api_key="none", timeout=TIMEOUT_S), ResultFile(args.results)
    is_prefilled = args.source == "prefilled"
    questions = SHORT_QUESTIONS if is_prefilled else build_long_questions()
    provoke_loop = provoke_prefilled_loop if is_prefilled else provoke_natural_loop

    def measure_question(question: Question) -> dict[str, Row] | None:
        request = {"model": args.model, "messages": question.build_messages(), "temperature": 0}
        loop = results.get_or_measure(args.source, question, partial(provoke_loop, client, request))
        if not loop["is_loop"]:
            return None

        def measure_variant(variant: str) -> Row:
            if variant.startswith("guard"):
                return measure_guard(args.base_url, request, loop["prefill"], CALLER_CAPS[args.source])
            return measure_remedy(client, request, variant, loop["before_loop"])

        return {name: results.get_or_measure(name, question, partial(measure_variant, name)) for name in args.variants}

    with ThreadPoolExecutor(args.concurrency) as executor:
        outcomes = zip(questions, executor.map(measure_question, questions), strict=True)
        looped = {question: rows for question, rows in outcomes if rows is not None}
    print(f"The model looped on {len(looped)} of {len(questions)} questions.\n")
    if looped:
        print_table(
            ["Remedy", "Answered", "Correct", "Looped again", "Mean output tokens"],
            (summarize_variant(name, list(looped), [rows[name] for rows in looped.values()]) for name in args.variants),
        )


if __name__ == "__main__":
    main()
