"""Starts each server whose program `make test-real` is given, and replays the recordings of the others."""

import json
import os
import secrets
import shutil
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
import openai
import pytest

from tests.real.exchanges import RECORDINGS_DIRECTORY, Player, Recorder
from tests.servers import free_port, wait_until

API_KEY = f"sk-{secrets.token_hex(32)}"  # the litellm proxy does not start without one
REPLAY_URL = "http://127.0.0.1:9/v1"
# Without these, litellm downloads its data files.
_LITELLM_DATA = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")


@pytest.fixture
def server():
    """A module overrides it to run on `ollama` and `litellm` too."""
    return "llama"


@pytest.fixture
def is_live(server):
    return bool(os.environ.get("GGUF") and (server == "llama" or os.environ.get(server.upper())))


@pytest.fixture
def http_client(request, is_live, tmp_path_factory):
    name = request.node.name.removeprefix("test_").replace("[", ".").replace("]", "")
    recording = RECORDINGS_DIRECTORY / f"{name}.jsonl.gz"
    if not is_live and not recording.exists():
        pytest.skip("it has no recording, and no model is named: run make test-real GGUF=file")
    transport = Recorder() if is_live else Player(recording)
    with httpx2.Client(transport=transport, timeout=600) as client:
        yield client
    if is_live and os.environ.get("RECORD"):
        transport.save_exchanges(recording, [_get_file("GGUF"), tmp_path_factory.getbasetemp()])


@pytest.fixture
def bare(request, server, is_live, http_client):
    url = request.getfixturevalue(f"{server}_url") if is_live else REPLAY_URL
    return openai.OpenAI(base_url=url, api_key=API_KEY, http_client=http_client)


@pytest.fixture
def count_tokens(request, is_live, http_client):
    """With the model's own tokenizer, which llama-server exposes."""
    url = httpx2.URL(request.getfixturevalue("llama_url") if is_live else REPLAY_URL).join("/tokenize")
    return lambda text: len(http_client.post(url, json={"content": text}).json()["tokens"])


@pytest.fixture(scope="session")
def llama_url(tmp_path_factory):
    port = free_port()
    command = [_find_program("LLAMA_SERVER", "llama-server"), "--model", _get_file("GGUF"), "--alias", "local"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--offline", "--jinja"]
    command += ["--ctx-size", "2048", "--parallel", "1", "--threads", _get_thread_count()]
    if os.environ.get("TEMPLATE"):
        command += ["--chat-template-file", _get_file("TEMPLATE")]
    with _run_server(command, port, tmp_path_factory.mktemp("llama")) as url:
        yield url


@pytest.fixture(scope="session")
def ollama_url(tmp_path_factory):
    program, port, directory = _find_program("OLLAMA"), free_port(), tmp_path_factory.mktemp("ollama")
    variables = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_MODELS": str(directory / "models"), "OLLAMA_NO_CLOUD": "1"}
    # Ollama does not read the chat template in a GGUF file.
    template = Path(os.environ.get("OLLAMA_TEMPLATE") or Path(__file__).with_name("smollm3.gotmpl")).read_text()
    (directory / "Modelfile").write_text(
        f'FROM {_get_file("GGUF")}\nTEMPLATE """{template}"""\n'
        f"PARAMETER num_ctx 4096\nPARAMETER num_thread {_get_thread_count()}\n"
    )
    try:
        with _run_server([program, "serve"], port, directory, variables) as url:
            environment = os.environ | variables | {"HOME": str(directory)}
            subprocess.run(
                [program, "create", "local"], cwd=directory, env=environment, check=True, capture_output=True
            )
            yield url
    finally:
        shutil.rmtree(directory / "models", ignore_errors=True)  # it holds a copy of the model


@pytest.fixture(scope="session")
def litellm_url(llama_url, tmp_path_factory):
    port, directory = free_port(), tmp_path_factory.mktemp("litellm")
    parameters = {"model": "openai/local", "api_base": llama_url, "api_key": "none"}
    config = {"model_list": [{"model_name": "local", "litellm_params": parameters}]}
    (directory / "config.yaml").write_text(json.dumps(config))
    variables = {"LITELLM_MASTER_KEY": API_KEY, "LITELLM_TELEMETRY": "False"}
    variables |= {f"LITELLM_LOCAL_{name}": "True" for name in _LITELLM_DATA}
    command = [_find_program("LITELLM"), "--config", "config.yaml", "--host", "127.0.0.1", "--port", str(port)]
    with _run_server(command, port, directory, variables) as url:
        yield url


@contextmanager
def _run_server(command, port, directory, variables=None):
    url, log = f"http://127.0.0.1:{port}/v1", directory / "server.log"
    options = {"cwd": directory, "env": os.environ | {"HOME": str(directory), **(variables or {})}, "process_group": 0}
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output, **options) as process:
        try:
            wait_until(lambda: process.poll() is not None or _is_ready(url), seconds=300)
            assert process.poll() is None, f"{command[0]} did not start:\n{log.read_text()}"
            yield url
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # Ollama runs the model in a child process


def _is_ready(url):
    try:
        return httpx2.get(f"{url}/models", headers={"authorization": f"Bearer {API_KEY}"}, trust_env=False).is_success
    except httpx2.TransportError:
        return False


def _find_program(variable, default=None):
    name = os.environ.get(variable) or default
    if (program := shutil.which(name)) is None:
        pytest.fail(f"{name} was not found: put it on PATH, or name it in {variable}")
    return str(Path(program).absolute())


def _get_file(variable):
    path = Path(os.environ[variable])
    if not path.is_file():
        pytest.fail(f"{variable} names {path}, which is not a file")
    return str(path.absolute())


def _get_thread_count():
    """One by default: more threads spin against each other on a busy machine."""
    return os.environ.get("THREADS") or "1"
