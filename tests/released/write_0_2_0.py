"""Wrote the fixtures in `0_2_0/`. Run it only with the code of release 0.2.0, from that release's root directory."""

import json
import re
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import httpx2
from openai import OpenAI

from reasoning_guard import BudgetExceededError, GuardedClient, GuardError, lab, report, scope
from reasoning_guard.testing import Refusal, StandIn, Turn
from tests.servers import redis_server

FIXTURES = Path(__file__).with_name("0_2_0")
POLICY = FIXTURES / "policy.toml"
MODEL = "gpt-6.2-sol"


def choose_turn(request):
    if request.prompt == "triage":
        team = "shipping" if request.effort == "medium" else "billing"
        return Turn(text=json.dumps({"team": team}), thinking={"high": 900, "medium": 500, "low": 200}[request.effort])
    if request.prompt == "error":
        return Turn(error=Refusal())
    return Turn(text=f"after {request.prompt}", thinking=int(request.prompt), input_tokens=100, visible_tokens=10)


def run_cli(*arguments):
    command = [sys.executable, "-m", "reasoning_guard.cli", *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def dump_sqlite(path, name):
    with closing(sqlite3.connect(path)) as database:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        lines = [*database.iterdump(), f"PRAGMA user_version = {version};", "PRAGMA journal_mode = WAL;"]
    (FIXTURES / name).write_text("\n".join(lines) + "\n")


def quote_for_redis(value):
    if isinstance(value, float | int):
        return repr(value)
    if all(32 <= byte < 127 and byte not in b"'\\" for byte in value):
        return f"'{value.decode()}'"
    return '"' + re.sub(rb'[^ -~]|["\\\\]', lambda match: b"\\x%02x" % match[0][0], value).decode() + '"'


def dump_redis(client, name):
    commands = []
    for key in sorted(client.keys()):
        match client.type(key):
            case b"string":
                commands.append(("SET", key, client.get(key)))
            case b"hash":
                commands += [("HSET", key, *item) for item in sorted(client.hgetall(key).items())]
            case b"zset":
                commands += [("ZADD", key, score, item) for item, score in client.zrange(key, 0, -1, withscores=True)]
            case other:
                raise ValueError(f"Cannot dump {key} of type {other}.")
        if (ttl := client.ttl(key)) > 0:
            commands.append(("EXPIRE", key, ttl))
    lines = (" ".join([command, *map(quote_for_redis, arguments)]) for command, *arguments in commands)
    (FIXTURES / name).write_text("\n".join(lines) + "\n")


def populate_store(url):
    """Return the server's final response to the pending background call, by path."""
    server = StandIn(choose_turn)
    with GuardedClient(**server.options(), policy=POLICY, store=url) as client:
        for tenant, tokens in [("acme", 1000), ("acme", 3000), ("globex", 2000), ("globex", 9000), (None, 500)]:
            with scope(tenant=tenant):
                options = {"model": MODEL, "max_output_tokens": 8000, "reasoning": {"effort": "low"}}
                with suppress(GuardError):  # 9,000 reasoning tokens exceed max_cap
                    client.route("chat").responses.create(input=str(tokens), **options)
        client.budgets.credit("customers", "acme", usd=2)
        client.budgets.set_limit("customers", "globex", usd=0.75)
        with scope(tenant="acme"):
            pending = client.route("research").responses.create(
                model=MODEL, input="4000", max_output_tokens=5000, background=True
            )
        for _ in range(60):
            response = client.route("triage").responses.create(
                model=MODEL, input="triage", reasoning={"effort": "high"}
            )
            client.wait_for_shadows()
        assert "setting_adopted" in [change.cause for change in report(response).changes]
    time.sleep(2)  # the store's flush interval is 1 s
    http_client = httpx2.Client(transport=server.transport())
    path = f"/v1/responses/{pending.id}"
    return {path: [http_client.get(f"http://127.0.0.1:9{path}").text for _ in range(2)][-1]}


def write_stores(directory):
    responses = {"sqlite": populate_store(f"sqlite:///{directory}/store.db")}
    dump_sqlite(directory / "store.db", "store.sql")
    with redis_server() as redis:
        time.sleep(4)  # a new server refuses reservations for 3 s
        responses["redis"] = populate_store(redis.url)
        dump_redis(redis.client, "store.redis")
    return responses


def write_batches(directory):
    """Stop one batch in each state. Return the server's final batch objects and files, by path."""
    server = StandIn(choose_turn)
    bodies = {
        "short": {"input": "1000", "max_output_tokens": 500},
        "long": {"input": "30000", "max_output_tokens": 500},
        "invalid": {"input": "1000", "reasoning": {"effort": "high"}, "temperature": 0.5},
        "rejected": {"input": "error", "max_output_tokens": 500},
    }
    lines = [
        {"custom_id": name, "method": "POST", "url": "/v1/responses", "body": {"model": MODEL, **body}}
        for name, body in bodies.items()
    ]
    stop_conditions = {
        "round_1": lambda batch: True,
        "round_2": lambda batch: batch.progress.resubmitted,
        "finished": lambda batch: batch.done,
    }
    for name, should_stop in stop_conditions.items():
        store = directory / f"{name}.db"
        with GuardedClient(**server.options(), policy=POLICY, store=f"sqlite:///{store}") as client:
            nightly = client.route("nightly")
            with scope(tenant="acme", max_usd=3):
                while not should_stop(nightly.run_batch(lines, folder=directory / name, wait=False)):
                    pass
        time.sleep(2)
        dump_sqlite(directory / name / "batch.db", f"batch_{name}.sql")
        dump_sqlite(store, f"batch_{name}_store.sql")
    http_client, responses = httpx2.Client(transport=server.transport(), base_url="http://127.0.0.1:9"), {}
    for batch in server.batches:
        if batch["status"] != "completed":
            path = f"/v1/batches/{batch['id']}"
            responses[path] = [http_client.get(path).text for _ in range(3)][-1]
            for file_id in filter(None, map(json.loads(responses[path]).get, ("output_file_id", "error_file_id"))):
                responses[f"/v1/files/{file_id}/content"] = http_client.get(f"/v1/files/{file_id}/content").text
    return responses


def write_usage_log(directory):
    path = directory / "usage.jsonl"
    options = {"policy": POLICY, "store": "memory://", "usage_log": path}
    with GuardedClient(**StandIn(choose_turn).options(), **options) as client:
        with scope(tenant="acme"):
            client.route("reports").responses.create(model=MODEL, input="30000", max_output_tokens=500)
            list(
                client.chat.completions.create(model=MODEL, messages=[{"role": "user", "content": "700"}], stream=True)
            )
        with scope(tenant="globex"):
            client.route("votes").vote(model=MODEL, input="300", n=2, choices=["after 300", "other"])
        with suppress(BudgetExceededError), scope(max_usd=0):
            client.responses.create(model=MODEL, input="100")
        for _ in range(2):
            client.route("triage").responses.create(model=MODEL, input="triage", reasoning={"effort": "high"})
            client.wait_for_shadows()
    shutil.copy(path, FIXTURES.with_name("usage_0_2_0.jsonl"))


def write_lab_run(directory):
    def choose_lab_turn(request):
        is_wrong = request.effort == "low" and request.prompt[-1] in "37"
        return Turn(text="shipping" if is_wrong else "billing", thinking=200 if request.effort == "low" else 900)

    run_directory, client = directory / "lab", OpenAI(**StandIn(choose_lab_turn).options())
    questions = [lab.Question(f"Ticket's n\N{DEGREE SIGN} {number}", "billing") for number in range(10)]
    settings = [f"{MODEL}:low@8000", f"{MODEL}:high@8000"]
    options = {"instructions": "Name the team.", "request": {"seed": 7}, "choices": ["billing", "shipping"]}
    lab.Experiment(run_directory, questions, settings, repeats=2, client=client, **options).run(max_usd=20)
    analysis = lab.analyse(run_directory)
    for strategy in (None, f"{settings[0]} x2, then {settings[1]} x1"):
        lab.Trial(run_directory, analysis, strategy=strategy, client=client).run(max_usd=20)
    shutil.copytree(run_directory, FIXTURES / "lab", ignore=shutil.ignore_patterns("lock"))
    for name, arguments in {"analysis": [], "reference_analysis": ["--reference", settings[1]]}.items():
        output = run_cli("lab", "analyse", run_directory, "--json", *arguments)
        (FIXTURES / f"lab_{name}.json").write_text(json.dumps(json.loads(output)) + "\n")


def choose_prose_turn(request):
    if '"replies"' in request.prompt:
        texts = json.loads(request.prompt)["replies"]
        return Turn(text=json.dumps({n: "Huxley" if "Huxley" in text else "Orwell" for n, text in texts.items()}))
    if request.prompt == "Book 1?":
        return Turn(text="Answer: Orwell.", thinking=9)
    name = "Huxley" if request.effort == "low" else "Orwell"
    return Turn(text=f"Having thought it over, I would say that it has to be {name}, all told.", thinking=9)


def write_lab_readings(directory):
    run_directory, client = directory / "lab_readings", OpenAI(**StandIn(choose_prose_turn).options())
    questions = [lab.Question(f"Book {number}?", "Orwell") for number in range(2)]
    options = {"reference": f"{MODEL}:high@8000", "repeats": 2, "client": client}
    lab.Experiment(run_directory, questions, [f"{MODEL}:low@8000"], **options).run(max_usd=20)
    shutil.copytree(run_directory, FIXTURES / "lab_readings", ignore=shutil.ignore_patterns("lock"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = Path(temporary_directory)
        write_lab_run(work_directory)
        write_lab_readings(work_directory)
        write_usage_log(work_directory)
        recording = {"batches": write_batches(work_directory), **write_stores(work_directory)}
    (FIXTURES / "server.json").write_text(json.dumps({"written_at": int(time.time()), **recording}, indent=1) + "\n")
