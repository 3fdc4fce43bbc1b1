"""The same traffic through `OpenAI()` and `GuardedClient()`, side by side.

python examples/demo.py           against a fake server on loopback; needs no key
python examples/demo.py --real    against the API, with your OPENAI_API_KEY; this spends money
"""

import logging
import random
import re
import sys
from collections import Counter
from contextlib import nullcontext
from urllib.request import urlopen

import openai
from prometheus_client import start_http_server

from reasoning_guard import GuardedClient, GuardError, NoAnswerError
from reasoning_guard.testing import StandIn, Turn

MODEL = "gpt-6.2-sol"
USE_REAL_API = "--real" in sys.argv
QUESTION_COUNT = 6 if USE_REAL_API else 60


def generate_requests():
    """Yield requests written for an older model: a low cap, and sometimes a parameter that this model rejects."""
    for number in range(QUESTION_COUNT):
        request = {"model": MODEL, "input": f"What is {1000 + number} times 37? Give only the number."}
        invalid_params = {0: {"temperature": 0.2}, 3: {"reasoning": {"effort": "minimal"}}}.get(number % 6, {})
        yield {**request, "max_output_tokens": 1200, **invalid_params}


def create_fake_server():
    """Its reasoning lengths are seeded, and three answers in four are correct."""
    rng = random.Random(3)

    def build_turn(request):
        a, b = map(int, re.findall(r"\d+", request.prompt))
        return Turn(text=str(a * b + rng.choice([0, 0, 0, 0, 0, 0, 10, -100])))

    return StandIn(build_turn)


def run_unguarded(client):
    totals = Counter()
    for request in generate_requests():
        try:
            response = client.responses.create(**request)
        except openai.BadRequestError:
            totals["400s"] += 1
            continue
        usage = response.usage
        totals["answers" if response.output_text else "empty responses"] += 1
        totals["wasted tokens"] += 0 if response.output_text else usage.output_tokens
        totals["cost"] += (usage.input_tokens * 2 + usage.output_tokens * 10) / 1e6  # the model's list price
    return totals


def run_guarded(client, reports):
    totals = Counter()
    for request in generate_requests():
        try:
            totals["answers" if client.responses.create(**request).output_text else "empty responses"] += 1
        except openai.BadRequestError:
            totals["400s"] += 1
        except GuardError:
            totals["empty responses"] += 1
    totals["wasted tokens"] = sum(report.wasted_tokens or 0 for report in reports)
    totals["cost"] = sum(report.cost_usd or 0 for report in reports)
    return totals


def print_comparison(*runs):
    print(f"\n{f'{QUESTION_COUNT} calls':18}{'OpenAI()':>12}{'GuardedClient()':>18}")
    rows = {
        name: [f"{run[name]:,}" for run in runs] for name in ("answers", "empty responses", "400s", "wasted tokens")
    }
    rows["cost"] = [f"${run['cost']:.2f}" for run in runs]
    rows["cost per answer"] = [f"${run['cost'] / run['answers']:.4f}" if run["answers"] else "-" for run in runs]
    for name, (unguarded, guarded) in rows.items():
        print(f"{name:18}{unguarded:>12}{guarded:>18}")


def print_sampling(client):
    request = {"model": MODEL, "input": "What is 123 times 456? Give only the number.", "concurrency": 1}
    print(f"\n{request['input']}")
    try:
        vote = client.vote(**request, n=9)
        agreement_text = f"agreement {vote.agreement:.0%}{', TIED' if vote.tied else ''}"
        print(f"  vote:      {vote.answer}, tally {vote.tally}, {agreement_text}, ${vote.cost_usd:.4f}")
        best = client.best_of(**request, n=8, verifier=lambda sample: sample.answer == str(123 * 456))
        print(f"  best-of-n: {best.answer}, accepted after {len(best.samples)} of at most 8, ${best.cost_usd:.4f}")
    except NoAnswerError as error:
        print(f"  {error}")


def print_metrics():
    server, _ = start_http_server(0, addr="127.0.0.1")
    with urlopen(f"http://127.0.0.1:{server.server_port}/metrics") as page:
        lines = page.read().decode().splitlines()
    print("\nSome of /metrics, as scraped:")
    metric_pattern = re.compile(
        r'reasoning_guard_(calls|reasoning_tokens|cost_usd|changes|floor_tokens)(_total)?\{.*"triage"'
    )
    print(*(f"  {line}" for line in lines if metric_pattern.match(line) and not line.endswith(" 0.0")), sep="\n")


def main():
    logging.basicConfig(format="  guard: %(message)s", stream=sys.stdout)
    if not USE_REAL_API:
        print(f"A fake server simulates {MODEL}: its reasoning lengths are seeded, and costs use list prices.")
        print("To use the real API: OPENAI_API_KEY=... python examples/demo.py --real\n")
    with nullcontext() if USE_REAL_API else create_fake_server().serve() as url:
        options = {} if USE_REAL_API else {"base_url": url, "api_key": "none"}
        unguarded = run_unguarded(openai.OpenAI(**options))
    with nullcontext() if USE_REAL_API else create_fake_server().serve() as url:
        options, reports = {} if USE_REAL_API else {"base_url": url, "api_key": "none"}, []
        client = GuardedClient(**options, policy={"defaults": {"on_invalid": "repair"}}, on_call=reports.append)
        print_comparison(unguarded, run_guarded(client.route("triage"), reports))
        print_sampling(client.route("sums"))
    print_metrics()


if __name__ == "__main__":
    main()
