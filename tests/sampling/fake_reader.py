"""A fake reader: it recognises the reader's request, and responds in that request's schema."""

import json

from reasoning_guard.testing import Turn


def is_reader_request(request):
    return "Never answer the question yourself" in json.dumps(request.body)


def get_reader_requests(rig):
    return [request for request in rig.model.requests if is_reader_request(request)]


def get_reader_texts(request):
    return list(json.loads(request.prompt)["responses"].values())


def build_reader_turn(request, reader):
    """`reader` is a `Turn`, or a function or a mapping from one response's text to the reader's result for it.

    A result is a label, a quote that is also its standard value, a `(quote, value)` pair, or `None` for no answer.
    """
    if isinstance(reader, Turn):
        return reader
    data, pairs = json.loads(request.prompt), {}
    for number, text in data["responses"].items():
        result = (reader(text) if callable(reader) else reader.get(text)) or ""
        pairs[number] = result if isinstance(result, tuple) else (result, result)
    labels = {number: value for number, (_, value) in pairs.items()}
    return Turn(text=json.dumps(labels) if "choices" in data else format_readings(pairs.values()), thinking=5)


def format_readings(pairs):
    """Return the reader's output for a `(quote, value)` pair per response."""
    numbered = dict(enumerate(pairs, start=1))
    quotes, values = ({number: pair[index] for number, pair in numbered.items()} for index in (0, 1))
    return json.dumps({"short_answers": quotes, "values": values})
