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

# On a machine with a GPU, with no install: checks, tests, the sanitizer and the benchmark, in under ten minutes.
gpu:
	PYTHONPATH=.:kernels$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m benchmarks.gpu_run $(OPTIONS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.user: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/.user
