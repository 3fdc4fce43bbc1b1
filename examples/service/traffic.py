"""Sends the service a mix of requests. If the service has USE_REAL_API=1, each one is billed."""

import argparse
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from itertools import cycle, islice
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

TEXTS = {
    "triage": "I was charged twice this month.",
    "summarize": "The deploy at noon doubled latency. We rolled back at one, and latency recovered.",
    "solve": "What is the sum of the first six even numbers, starting at 2?",
    "report": "The trade-offs between SQLite and Redis for a shared counter.",
}
ROUTE_MIX = ("triage", "summarize", "triage", "solve", "triage", "summarize", "triage", "report")
opener = build_opener(ProxyHandler({}))


def post_text(url: str, route: str) -> int:
    """Return the HTTP status, or 0 if the stream was interrupted."""
    try:
        with opener.open(f"{url}/{route}", TEXTS.get(route, TEXTS["report"]).encode(), timeout=600) as response:
            response.read()
            return response.status
    except HTTPError as error:
        with error:
            return error.code
    except HTTPException:
        return 0


def send_traffic(url: str, request_count: int, concurrency: int = 8) -> Counter[tuple[str, int]]:
    with ThreadPoolExecutor(concurrency) as pool:
        return Counter(pool.map(lambda route: (route, post_text(url, route)), islice(cycle(ROUTE_MIX), request_count)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--requests", type=int, default=200)
    arguments = parser.parse_args()
    for (route, status), count in sorted(send_traffic(arguments.url, arguments.requests).items()):
        print(f"{route:<10} {status} x {count}")
