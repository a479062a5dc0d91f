PYTHON ?= python3
BIN := .venv/bin
PLATFORMS := x86_64-manylinux_2_28 aarch64-manylinux_2_28 aarch64-apple-darwin x86_64-pc-windows-msvc
EXTRAS := backbones codecs lightning pot

.PHONY: demo test lint docs platforms benchmark gpu

demo: .venv/.user
	$(BIN)/cwtorch demo

# One thread each, also for NumPy and for the tests' own subprocesses, which would spin on the other worker's core.
test: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/.dev
	$(BIN)/mkdocs build --strict

# Whether the package and its extras resolve, from wheels alone, on each platform. It needs uv.
platforms:
	for platform in $(PLATFORMS); do for python in 3.11 3.13; do \
	  echo "$$platform, Python $$python"; \
	  MACOSX_DEPLOYMENT_TARGET=14.0 uv pip compile pyproject.toml --quiet --only-binary :all: --no-binary cwtorch \
	    $(addprefix --extra ,$(EXTRAS)) --python-platform $$platform --python-version $$python >/dev/null || exit 1; \
	done; done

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
