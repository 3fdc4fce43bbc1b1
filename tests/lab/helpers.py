"""Questions that a fake server can answer from the prompt alone."""

from openai import OpenAI

from reasoning_guard import lab
from reasoning_guard.testing import StandIn, Turn

PRICES = {"models": {"own": {"reasoning": True, "prices": {"input": 0, "output": 1000}}}}
"""A tenth of a cent for each output token."""


def build_questions(count):
    return [lab.Question(f"Double {number}", str(2 * number)) for number in range(count)]


def answer_correctly(request, **turn):
    return Turn(
        **{
            "text": str(2 * int(request.prompt.split()[1])),
            "thinking": 99,
            "visible_tokens": 1,
            "input_tokens": 9,
            **turn,
        }
    )


def create_experiment(directory, asked, script, settings=("own@200",), **options):
    model = StandIn(script)
    options = {"repeats": 1, "policy": PRICES, "client": OpenAI(**model.options()), **options}
    return lab.Experiment(directory, asked, settings, **options), model


def create_doubling_experiment(directory, script=answer_correctly, settings=("own@200",), count=4, **options):
    return create_experiment(directory, build_questions(count), script, settings, **{"repeats": 2, **options})
