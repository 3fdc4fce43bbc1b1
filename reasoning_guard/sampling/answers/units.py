"""Units and scale words that may follow a number."""

import re

SCALES = {
    "dozen": 12,
    "hundred": 100,
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
    "trillion": 10**12,
}
CURRENCIES = {"$": "dollars", "€": "euros", "£": "pounds", "¥": "yen", "₹": "rupees"}

_SPELLINGS = (
    "mm millimeter millimetre|cm centimeter centimetre|m meter metre|km kilometer kilometre|in inch inches|"
    "ft foot feet|yd yard|mi mile|mg milligram|g gram|kg kilogram|lb pound|oz ounce|ml milliliter millilitre|"
    "l liter litre|ms millisecond|s sec second|min minute|h hr hour|day|week|month|yr year|deg degree|"
    "rad radian|percent|usd dollar|eur euro|cent|sq square|unit|am|pm|kb|mb|gb|tb|hz|kw|kj|ev|mph"
)
_CANONICAL = {name: names.split()[0] for names in _SPELLINGS.split("|") for name in names.split()}
# These change the number they follow, so dropping them as a unit would change the answer.
_NOT_UNITS = re.compile(
    r"or|and|not|to|at|more|less|fewer|plus|minus|times|over|mod|squared|cubed|factorial|root|sqrt|pi|"
    r"sin|cos|tan|log|half|halves|(?:third|quarter|fourth|fifth|sixth|eighth|tenth|hundredth)s?|"
    rf"bce?|below|{'s?|'.join(SCALES)}s?"
)
_TRAILING = re.compile(r"(?<![\\A-Za-z])[A-Za-z]+(?:[ /][A-Za-z]+){0,3}(?:\^\{?[23]\}?)?$")


def get_canonical_unit(word: str) -> str | None:
    """Return `None` if `word` is not a common unit."""
    word = word.lower()
    return _CANONICAL.get(word) or (_CANONICAL.get(word.removesuffix("s")) if len(word) > 2 else None)


def split_unit(text: str) -> tuple[str, str]:
    """Split `150 kilometers` into `150` and `km`. The unit is empty when there is none."""
    found = _TRAILING.search(text)
    if not found or not re.search(r"(?:[\d})]|\\pi) ?$", text[: found.start()]):
        return text, ""
    amount = text[: found.start()]
    words = re.findall(r"[a-z]+|[23]", found[0].lower().replace(" per ", "/"))
    if words[0] in SCALES:
        amount, words = f"{amount}{words[0]} ", words[1:]
    if not words or any(_NOT_UNITS.fullmatch(word) for word in words):
        return text, ""
    # `2m` and `3 xy` are algebra; `2 m`, `2cm` and `3 apples` are quantities.
    is_spaced, first = amount.endswith(" "), words[0]
    if len(first) == 1 and not re.fullmatch(r"[-\d., ]+ ", amount):
        return text, ""
    if not (get_canonical_unit(first) or (is_spaced and len(first) > 2)):
        return text, ""
    names = [get_canonical_unit(word) or word.removesuffix("s") for word in words]
    if names[0] in ("sq", "cubic"):
        names = [*names[1:], "2" if names[0] == "sq" else "3"]
    return amount.strip(), " ".join(names)
