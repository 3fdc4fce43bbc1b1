import pytest

from reasoning_guard.apis.token_estimate import estimate_tokens

# Each text, with its token count by SmolLM3's tokenizer.
SAMPLES = {
    "prose": (
        "Okay, so the user wants to know how long the trip takes. The train leaves at noon, and it doesn't stop.\n\n",
        26,
    ),
    "latex": (
        "Thus $\\frac{a^2 + b^2}{2} \\ge \\sqrt{ab}$, and $x_{n+1} = 3x_n - 14$, so the answer is $\\boxed{204}$.",
        49,
    ),
    "json": ('{"name": "Ada", "age": 36, "tags": ["admin", "editor"], "address": {"city": "London"}}', 30),
    "code": (
        "def get_total(rows):\n    total = 0\n    for row in rows:\n        total += row.price * 2\n    return total\n",
        30,
    ),
    "markdown": (
        "## Summary\n\n- **Speed:** about twice as fast\n- **Cost:** the same\n\n| Name | Value |\n| a | 1 |\n",
        30,
    ),
    "digits": ("1024, 77, 31415, 8, 600, 2718, 99, 123456, 5, 4096, 13, 250", 39),
    "chinese": ("好的，用户想知道这次旅行需要多长时间。火车中午出发，中途不停，所以我们先计算两个城市之间的距离。", 34),  # noqa: RUF001
}


@pytest.mark.parametrize("name", SAMPLES)
def test_the_estimate_is_near_the_tokenizer_count(name):
    text, token_count = SAMPLES[name]
    assert estimate_tokens(text) == pytest.approx(token_count, rel=0.15)


def test_the_estimates_of_batches_add_up():
    text = "".join(text for text, _ in SAMPLES.values()) * 20
    total = sum(estimate_tokens(text[start : start + 250]) for start in range(0, len(text), 250))
    assert total == pytest.approx(estimate_tokens(text), rel=0.01)


def test_empty_text_and_a_lone_surrogate_are_accepted():
    assert (estimate_tokens(""), estimate_tokens("\ud83d")) == (0, 1)
