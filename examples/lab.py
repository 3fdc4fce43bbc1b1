"""The whole lab with no key: measure three settings, get a policy, and try it for real.

    python examples/lab.py [DIRECTORY]

The model is a fake server whose accuracy is set below, so the figures say nothing of any real model.
"""

import logging
import math
import random
import sys
import tempfile
from pathlib import Path

from openai import OpenAI

from reasoning_guard import lab
from reasoning_guard.lab.report import lab_text
from reasoning_guard.testing import Received, StandIn, Turn

SETTINGS = ["gpt-5.4-mini:low@8000", "gpt-5.4:low@8000", "gpt-5.4:high@8000"]
SKILL = {("gpt-5.4-mini", "low"): 2.0, ("gpt-5.4", "low"): 3.0, ("gpt-5.4", "high"): 5.0}

rng = random.Random(0)
pairs = [(rng.randrange(12, 999), rng.randrange(12, 999)) for _ in range(100)]
products = {f"What is {a} times {b}?": a * b for a, b in pairs}
difficulties = {question: rng.gauss(0, 1) for question in products}


def build_turn(request: Received) -> Turn:
    """Harder questions take longer and go wrong more often, and the errors often agree."""
    difficulty = difficulties[request.prompt]
    is_right = rng.random() < 1 / (1 + math.exp(2.5 * difficulty - SKILL[request.model, request.effort]))
    answer = products[request.prompt] + (0 if is_right else rng.choice([10, 10, -10, 100, 1000]))
    thinking = (2200 if request.effort == "high" else 500) * rng.lognormvariate(0.35 * difficulty, 0.4)
    return Turn(text=f"The answer is {answer}.", thinking=round(thinking))


def main(directory: Path) -> None:
    logging.getLogger("reasoning_guard").setLevel(logging.ERROR)
    client = OpenAI(**StandIn(build_turn, keep_requests=False).options())
    questions = [lab.Question(text, str(product)) for text, product in products.items()]

    experiment = lab.Experiment(directory, questions, SETTINGS, repeats=9, client=client)
    print(f"At most ${sum(part.maximum.usd for part in experiment.estimate()):.2f} of simulated spend.")
    # One call at a time keeps the seeded fake server repeatable. Against a real server, leave this out.
    print(lab_text.describe_status(experiment.run(max_usd=100, concurrency=1)))

    analysis = lab.analyse(directory, tolerance=0.02, route="products")
    for setting in analysis.settings:
        accuracy, cost = lab_text.format_percent(setting.accuracy), lab_text.format_amount(setting.cost, "usd")
        print(f"{setting.setting}: {accuracy} at {cost}")
    advice = "\n".join([lab_text.format_headline(analysis), *lab_text.explain_recommendation(analysis)])
    print(f"\n{advice}\n\n{analysis.recommendation.block}\n")

    accuracy = lab.Trial(directory, analysis, repeats=2, client=client).run(concurrency=1).accuracy
    print(f"Simulated {lab_text.format_percent(accuracy.simulated)}, real {lab_text.format_percent(accuracy.real)}.")
    # The same samples with the known answers set aside: how far does each setting agree with the strongest?
    against = lab.compare(directory, reference=SETTINGS[-1])
    for setting in against.settings:
        if setting.gap:
            print(
                f"{setting.setting} loses {lab_text.format_points(setting.gap)} of agreement with {against.reference}."
            )

    analysis.write_html(directory / "lab.html")
    print(f"Open {directory / 'lab.html'}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else tempfile.mkdtemp(prefix="lab-")))
