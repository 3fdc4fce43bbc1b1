# Each target sets up what it needs. VENV and PYTHON choose the environment and the interpreter.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

# Tests start many interpreters, and without cached bytecode each one compiles the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-integration test-timing test-frameworks test-real lint docs bench bench-arena bench-traces

$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

demo: $(READY)
	$(BIN)/python examples/demo.py

test: $(READY)
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal

test-integration: $(READY)
	$(BIN)/python -m pytest -m integration

test-timing: $(READY)
	$(BIN)/python -m pytest -m timing

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict reasoning_guard
	$(BIN)/lint-imports --no-cache

# The frameworks pin versions of their own, so they get an environment of their own.
.venv-frameworks/.ready: pyproject.toml tests/frameworks/requirements.txt
	$(PYTHON) -m venv .venv-frameworks
	.venv-frameworks/bin/python -m pip install --quiet --editable . pytest -r tests/frameworks/requirements.txt
	touch $@

test-frameworks: .venv-frameworks/.ready
	REASONING_GUARD_TEST_FRAMEWORKS=1 .venv-frameworks/bin/python -m pytest tests/frameworks

test-real: $(READY)
	@test -n "$(GGUF)" || { echo "usage: make test-real GGUF=model.gguf [LLAMA_SERVER=path] [OLLAMA=path] [LITELLM=path] [TEMPLATE=chat.jinja] [OLLAMA_TEMPLATE=chat.gotmpl] [THREADS=1] [RECORD=1]"; exit 2; }
	GGUF="$(GGUF)" TEMPLATE="$(TEMPLATE)" LLAMA_SERVER="$(LLAMA_SERVER)" THREADS="$(THREADS)" RECORD="$(RECORD)" \
		OLLAMA="$(OLLAMA)" OLLAMA_TEMPLATE="$(OLLAMA_TEMPLATE)" LITELLM="$(LITELLM)" \
		$(BIN)/python -m pytest -s tests/real

docs: $(READY)
	$(BIN)/python -m tools.reference
	$(BIN)/python -m tools.resolved_table
	$(BIN)/python -m tools.dashboard

bench: $(READY)
	$(BIN)/python -m benchmarks.overhead
	$(BIN)/python -m benchmarks.tenants
	$(BIN)/python -m benchmarks.batch

bench-arena: $(READY)
	$(BIN)/python -m benchmarks.arena --jobs 2

bench-traces: $(READY)
	@test -n "$(DATA)" || { echo "usage: make bench-traces DATA=directory (it holds traces/ and recorded/; see docs/benchmarks.md)"; exit 2; }
	$(BIN)/python -m benchmarks.shadows recorded "$(DATA)"
	for name in recorded caps loops vote_rules votes answers lab; do $(BIN)/python -m benchmarks.$$name "$(DATA)" || exit; done
