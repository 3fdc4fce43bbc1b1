"""Seeded answers of many kinds, and near misses of them."""

import json
import re
import string

WORDS = ["harbor", "winter", "garden", "signal", "copper", "meadow", "ledger", "violet"]


def generate_identifier(random):
    return random.choice(["id_", "Ab", "x-"]) + "".join(random.choices(string.ascii_letters + string.digits, k=5))


TEXT_GENERATORS = {
    "identifier": generate_identifier,
    "integer": lambda random: str(random.randint(-999, 9999)),
    "decimal": lambda random: f"{random.uniform(0, 5000):{random.choice(['.1f', ',.2f', '07.1f'])}}",
    "version": lambda random: ".".join(str(random.randint(1, 12)) for _ in range(random.randint(2, 3))),
    "quantity": lambda random: f"{random.randint(1, 900)} {random.choice(['mg', 'MB', 'km', 'ms', '%'])}",
    "flags": lambda random: " ".join(f"-{letter}" for letter in random.sample("rRdDvf", random.randint(1, 3))),
    "list": lambda random: ", ".join(map(str, random.sample(range(20), 3))),
    "date": lambda random: f"{random.randint(1990, 2040)}-{random.randint(1, 12):02}-{random.randint(1, 28):02}",
    "url": lambda random: f"https://example.com/{random.choice(WORDS)}/{generate_identifier(random)}?page=2",
    "sql": lambda random: "SELECT {} FROM {} WHERE {} > 10".format(*random.sample(WORDS, 3)),
    "expression": lambda random: "{}[1:] * 2**{}".format(*random.sample(WORDS, 2)),
    "title": lambda random: "The {} of St. {} with the {}".format(*map(str.title, random.sample(WORDS, 3))),
    "cjk": lambda random: "".join(random.sample("東京大阪の駅前会議室한국어", 5)) + f"{random.randint(1, 30)}号",
    "accented": lambda random: " ".join(random.sample(["Crème", "brûlée", "São", "Straße", "Łódź", "año"], 3)),
    "code": lambda random: "def {0}({1}):\n    {2} = {1} + 1\n    return {2}".format(*random.sample(WORDS, 3)),
    "paragraphs": lambda random: "The {} opened at 9. It was full.\n\nThe {} stayed shut.".format(
        *random.sample(WORDS, 2)
    ),
}


def generate_text(random):
    return random.choice(list(TEXT_GENERATORS.values()))(random)


def generate_record(random, depth=2):
    return {key: _generate_value(random, depth) for key in random.sample(WORDS, random.randint(1, 4))}


def encode_canonically(value):
    """Unlike `==`, it tells `True` from 1."""
    return json.dumps(value, sort_keys=True)


def shuffle_keys(random, value):
    if isinstance(value, dict):
        return {key: shuffle_keys(random, value[key]) for key in random.sample(list(value), len(value))}
    return [shuffle_keys(random, item) for item in value] if isinstance(value, list) else value


def generate_near_miss(random, value):
    """Return `value` with one small change."""
    while encode_canonically(mutated := _mutate_value(random, value)) == encode_canonically(value):
        pass
    return mutated


def _generate_value(random, depth):
    match random.choice(["text", "text", "number", "constant", *["object", "array"] * bool(depth)]):
        case "text":
            return generate_text(random)
        case "number":
            return random.choice([random.randint(0, 99), random.randint(0, 99) + 0.25])
        case "constant":
            return random.choice([True, False, None])
        case "object":
            return generate_record(random, depth - 1)
    return [_generate_value(random, depth - 1) for _ in range(random.randint(0, 3))]


def _mutate_value(random, value):
    if isinstance(value, str):
        return _mutate_text(random, value)
    if isinstance(value, dict):
        key = random.choice(list(value))
        without_key = {name: item for name, item in value.items() if name != key}
        changed = value | {key: _mutate_value(random, value[key])}
        return random.choice([without_key, value | {"extra": None}, changed, changed, changed])
    if isinstance(value, list):
        changed = [_mutate_value(random, item) for item in value[:1]] + value[1:]
        return random.choice([value[::-1], value[:-1], [*value, None], changed])
    if value is None or isinstance(value, bool):
        return random.choice([not value, int(bool(value)), json.dumps(value)])
    return random.choice([value + 1, value * 10, -value, str(value)])


def _mutate_text(random, text):
    def replace_match(pattern, replace):
        match = random.choice(list(re.finditer(pattern, text)) or [None])
        return text[: match.start()] + replace(match) + text[match.end() :] if match else text

    return random.choice(
        [
            replace_match(r"[^\W\d]", lambda match: match[0].swapcase()),
            replace_match(r"(\w+)([ ,.-]+)(\w+)", lambda match: match[3] + match[2] + match[1]),
            replace_match(r"\d", lambda match: str((int(match[0]) + 1) % 10)),
            replace_match(r"\d\b", lambda match: match[0] + random.choice(["0", ".0", " kg", "%"])),
            replace_match(r"(?<=\d) (mg|MB|km|ms|%)", lambda match: random.choice(["", " g"])),
            replace_match(r"[èûéãóñ]", lambda match: "e"),
            replace_match(r"[一-龥]", lambda match: "西"),
        ]
    )
