"""Votes on generated 15-field records in which each field is wrong 5% of the time, through the real client.

python -m benchmarks.records

The errors are independent, and a free-text field is in `ignore`.
"""

import argparse
import json
import logging
from random import Random
from typing import Any

import pydantic

from reasoning_guard import GuardedClient
from reasoning_guard.testing import StandIn, Turn

ERROR_RATE = 0.05


class Vendor(pydantic.BaseModel):
    name: str
    address: str
    postcode: str


class Item(pydantic.BaseModel):
    sku: str
    quantity: int
    price: float


class Invoice(pydantic.BaseModel):
    number: str
    is_paid: bool
    total: float
    vendor: Vendor
    items: list[Item]
    reason: str


def generate_record(rng: Random) -> dict[str, Any]:
    """Fifteen fields, with three in each of three items."""
    items = [
        {"sku": f"S-{rng.randrange(9999)}", "quantity": rng.randint(1, 5), "price": rng.randint(1, 999) / 4}
        for _ in range(3)
    ]
    vendor = {
        "name": f"Maker {rng.randrange(99)}",
        "address": f"{rng.randrange(99)} Long Street, Leeds",
        "postcode": f"0{rng.randrange(1000, 9999)}",
    }
    return {
        "number": f"R{rng.randrange(10**6)}",
        "is_paid": rng.random() < 0.5,
        "total": rng.randint(100, 9999),
        "vendor": vendor,
        "items": items,
    }


def add_errors(value: Any, rng: Random, ways: int) -> Any:
    """Each field can go wrong in this many ways."""
    if isinstance(value, dict):
        return {key: add_errors(inner, rng, ways) for key, inner in value.items()}
    if isinstance(value, list):
        return [add_errors(inner, rng, ways) for inner in value]
    if rng.random() >= ERROR_RATE:
        return value
    if isinstance(value, bool):
        return not value
    way = rng.randint(1, ways)
    return f"{value}{way}" if isinstance(value, str) else value * 10**way


def score_votes(records: int, n: int, ways: int) -> tuple[float, float, float]:
    """Return the share of records that are wholly right, and the mean numbers of samples and of the reader's calls."""
    rng, truth = Random(f"{n} {ways}"), {}
    sample_counts: list[int] = []

    def script(sent: Any) -> Turn:
        if sent.prompt != "Read it.":
            return Turn(text="{}", thinking=0)  # the reader finds no two values alike
        sample_counts.append(1)
        reason = f"Read from page {rng.randrange(1000)} of the scan."
        return Turn(text=json.dumps({**add_errors(truth, rng, ways), "reason": reason}), thinking=100)

    model = StandIn(script, keep_requests=False)
    client, right = GuardedClient(**model.options(), store="memory://"), 0
    for _ in range(records):
        truth = generate_record(rng)
        answer = client.vote(model="gpt-6.2-sol", input="Read it.", text_format=Invoice, n=n, ignore=["reason"]).answer
        right += answer.model_dump(exclude={"reason"}) == truth
    return right / records, len(sample_counts) / records, (model.bill.calls - len(sample_counts)) / records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--records", type=int, default=2000)
    records = parser.parse_args().records
    logging.getLogger("reasoning_guard").setLevel(logging.ERROR)
    print("| At most | A field's errors | Wholly right | Samples | Reader calls |\n|---|---|---|---|---|")
    for n, ways, errors in (
        (1, 3, "Of three kinds"),
        (5, 3, "Of three kinds"),
        (9, 3, "Of three kinds"),
        (9, 1, "Always the same"),
    ):
        right, samples, reader_calls = score_votes(records, n, ways)
        print(f"| {n} | {errors} | {right:.1%} | {samples:.2f} | {reader_calls:.2f} |", flush=True)


if __name__ == "__main__":
    main()
