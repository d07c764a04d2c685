PYTHON ?= python3
VENV ?= .venv
ATOLL_MODELS ?= .models
BIN := $(VENV)/bin

.PHONY: run test test-slow test-arm test-wheels test-oldest models test-corpus test-clients test-recordings lint bench

run: $(VENV)/.run
	$(BIN)/atoll run

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n auto -m "not slow"

# Long sweeps and soaks.
test-slow: $(VENV)/.dev
	$(BIN)/python -m pytest -n auto -m slow

# Under qemu-user, unless this is an Arm machine.
test-arm: $(VENV)/.dev
	PYTHON=$(BIN)/python .ci/arm

# Both wheels, outside the checkout. On x86-64 this needs the Arm Python that `test-arm` unpacks.
test-wheels: $(VENV)/.dev
	PYTHON=$(BIN)/python .ci/wheels

# With the oldest llvmlite that pyproject.toml accepts.
test-oldest: $(VENV)/.dev
	PYTHON=$(BIN)/python .ci/oldest

# Downloads about 1 GB, once, for the next two.
models: $(VENV)/.dev $(VENV)/.clients
	ATOLL_MODELS="$(ATOLL_MODELS)" $(BIN)/python .ci/gather.py

# Real ONNX models, beside ONNX Runtime.
test-corpus: models
	ATOLL_MODELS="$(ATOLL_MODELS)" $(BIN)/python -m pytest -n auto --dist worksteal tests/formats/onnx/test_corpus.py

# Real programs that use atoll unchanged. They are heavy, so `make test` skips them.
test-clients: models
	ATOLL_MODELS="$(ATOLL_MODELS)" ATOLL_CLIENTS=1 $(BIN)/python -m pytest tests/clients

# TRACES is a folder of recordings of libedgetpu. The models that they name are under ATOLL_SHARED.
test-recordings: $(VENV)/.dev
	$(if $(TRACES),ATOLL_TRACES="$(TRACES)") $(BIN)/python -m pytest tests/edgetpu/test_recordings.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks.models

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	$(BIN)/python -m compileall -q src
	touch $@

$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	$(BIN)/python -m compileall -q src
	touch $@
