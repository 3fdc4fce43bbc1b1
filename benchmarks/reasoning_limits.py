"""Output tokens and accuracy under `max_reasoning_tokens`, through the real client on a live llama.cpp server.

    python -m benchmarks.reasoning_limits --base-url URL --model MODEL --results limits.jsonl

A variant is `none`, `server-N` (the server enforces a limit of N tokens) or `client-N` (the guard enforces it).

There are 16 numeric, 8 classification and 6 extraction prompts, fixed before the run, and each is sent once at
temperature 0. A response that is still reasoning at the `max_cap` of 2,000 counts as wrong. Reasoning tokens are the
server tokenizer's count, with the closing phrase. The documented figures are for SmolLM3-3B at 4 bits and `server-N`;
`client-N` is unmeasured.
"""

import logging
import random
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import date, timedelta
from functools import partial

from benchmarks.live import TIMEOUT_S, Question, ResultFile, Row, build_parser, count_tokens, print_table
from reasoning_guard import GuardedClient, report

MAX_CAP = 2000
DEFAULT_VARIANTS = ["none", "server-256", "server-128", "server-64"]
REASONING_TAG = re.compile(r"</?think>")
DELIBERATION = re.compile(r"\b(wait|hmm+|okay|alright|let me|I need to|I should|I think|double-check)\b", re.IGNORECASE)
"""An answer that matches is counted as continued reasoning. A worked solution without these words is not."""

TEXT_QUESTIONS = [
    Question(f"{task} '{text}'", expected, pattern)
    for task, pattern, examples in [
        (
            "Which team gets this ticket: security, sales or hardware?",
            "security|sales|hardware",
            [
                ("Someone signed in to my laptop account from abroad last night.", "security"),
                ("Our trial of the firewall went well. What would 200 seats cost?", "sales"),
                ("The badge reader you sold us has a cracked screen and will not power on.", "hardware"),
            ],
        ),
        (
            "Does the customer want a refund, an exchange or a repair?",
            "refund|exchange|repair",
            [
                ("Keep the money, just send the same boots one size up.", "exchange"),
                ("You have fixed it twice already. Put the amount back on my card.", "refund"),
                ("I do not want a new watch, I want this one ticking again.", "repair"),
            ],
        ),
        (
            "Is the request accepted or rejected?",
            "accepted|rejected",
            [
                ("Much as we admire the proposal, our funds are committed elsewhere.", "rejected"),
                ("The board saw no reason to uphold its earlier refusal, so go ahead.", "accepted"),
            ],
        ),
        (
            "In which city is the meeting?",
            "Oslo|Lyon|Porto",
            [
                ("We moved it from Oslo to Lyon, considered Porto, then undid the move.", "Oslo"),
                ("Ines flies from Lyon via Oslo to meet us at her Porto office.", "Porto"),
            ],
        ),
        (
            "Who is on call on Friday?",
            "Omar|Lena|Yuki",
            [
                ("Omar has Thursday, Lena Friday and Yuki Sunday. Lena then swapped with Yuki.", "Yuki"),
                ("Yuki, Omar and Lena rotate daily in that order. Yuki is on call on Monday.", "Omar"),
            ],
        ),
        (
            "Which order is still open?",
            r"K\d+",
            [
                ("K204 shipped. K317 was cancelled and replaced by K552, which awaits stock.", "K552"),
                ("Of K118, K630 and K975, the first and the last were delivered.", "K630"),
            ],
        ),
    ]
    for text, expected in examples
]


def generate_numeric_questions(rng: random.Random) -> list[Question]:
    a, b, c = rng.randint(12, 29), rng.randint(31, 59), rng.randint(3, 9)
    start_date = date(2026, rng.randint(3, 10), rng.randint(10, 28))
    scores = [rng.randint(55, 95) for _ in range(3)]
    questions = [
        (f"A rack holds {a} servers. We have {c} full racks and retire {b} servers. How many remain?", a * c - b),
        (f"A plan costs ${b} a month plus a ${a} setup fee. What do {c} months cost?", b * c + a),
        (f"A coat costs ${a * 20} after a 20% discount. What was the original price?", a * 25),
        (f"A bus seats {a}. How many buses do {b * c} people need?", -(-b * c // a)),
        (f"Three scores are {', '.join(map(str, scores))}. What fourth score makes the mean 75?", 300 - sum(scores)),
        (f"Two cables total {2 * b + a} m. One is {a} m longer. How long is the shorter one?", b),
        (f"A job ran for {c} hours {a} minutes, {b} minutes of it idle. How many minutes was it busy?", c * 60 + a - b),
        (f"How many days after {start_date:%B %d} is {start_date + timedelta(b):%B %d}?", b),
    ]
    return [Question(prompt, str(expected)) for prompt, expected in questions]


def build_questions() -> list[Question]:
    """Return 16 numeric, 8 classification and 6 extraction questions. Half of them ask for only the answer."""
    rng = random.Random(1)
    first, second = generate_numeric_questions(rng), generate_numeric_questions(rng)
    questions = [*(question for pair in zip(first, second, strict=True) for question in pair), *TEXT_QUESTIONS]
    return [
        question._replace(prompt=f"{question.prompt} Reply with only the answer.") if index % 2 else question
        for index, question in enumerate(questions)
    ]


def measure_call(base_url: str, model: str, variant: str, question: Question) -> Row:
    enforcer, _, limit = variant.partition("-")
    route = {"max_cap": MAX_CAP, "raise_on": "never"}
    route |= {"max_reasoning_tokens": int(limit)} if limit else {"truncation_retries": 0, "stop_loops": False}
    host = {"like": "llama.cpp"} | ({"thinking_budget": ""} if enforcer == "client" else {})
    policy = {"defaults": route, "hosts": {base_url: host}}
    with GuardedClient(base_url=base_url, api_key="none", timeout=TIMEOUT_S, policy=policy) as client:
        response = client.chat.completions.create(model=model, messages=question.build_messages(), temperature=0)
    message, call_report = response.choices[0].message, report(response)
    reasoning = getattr(message, "reasoning_content", None) or ""
    return {
        "answer": message.content or "",
        "reasoning": reasoning,
        "output_tokens": call_report.usage.output_tokens,
        "reasoning_tokens": count_tokens(base_url, reasoning),
        "reported_reasoning_tokens": call_report.usage.reasoning_tokens,
        "attempt_count": len(call_report.attempts),
        "causes": [change.cause for change in call_report.changes],
    }


def summarize_variant(variant: str, questions: list[Question], rows: list[Row]) -> list[object]:
    answers = [row["answer"] for row in rows]
    return [
        variant,
        sum(row["output_tokens"] for row in rows),
        sum(row["reasoning_tokens"] for row in rows),
        f"{sum(map(Question.check_answer, questions, answers, strict=True))} of {len(rows)}",
        sum(not answer.strip() for answer in answers),
        sum(bool(REASONING_TAG.search(answer)) for answer in answers),
        sum(bool(DELIBERATION.search(answer)) for answer in answers),
    ]


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--variants", nargs="+", default=DEFAULT_VARIANTS)
    args = parser.parse_args()
    logging.getLogger("reasoning_guard").setLevel(logging.ERROR)
    questions, results = build_questions(), ResultFile(args.results)

    def measure_question(question: Question) -> list[Row]:
        """The variants of one prompt run in sequence, so that they share the server's prompt cache."""
        measure = partial(measure_call, args.base_url, args.model, question=question)
        return [results.get_or_measure(variant, question, partial(measure, variant)) for variant in args.variants]

    with ThreadPoolExecutor(args.concurrency) as executor:
        rows_by_variant = zip(*executor.map(measure_question, questions), strict=True)
    print_table(
        ["Limit", "Output tokens", "Reasoning tokens", "Correct", "No answer", "Reasoning tag", "Continued reasoning"],
        (summarize_variant(rows[0]["variant"], questions, list(rows)) for rows in rows_by_variant),
    )


if __name__ == "__main__":
    main()
