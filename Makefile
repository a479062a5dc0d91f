PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint benchmark gpu

demo: .venv/.user
	$(BIN)/cwtorch demo

test: .venv/.dev
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: .venv/.dev
	$(BIN)/python -m benchmarks

# On a machine with a GPU: the self-check, the tests, the kernels under compute-sanitizer, and the benchmark.
gpu: .venv/.dev
	$(BIN)/cwtorch check --device cuda
	$(BIN)/pytest -q
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 $(BIN)/cwtorch check --device cuda
	$(BIN)/python -m benchmarks audit --device cuda

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.user: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/.user
