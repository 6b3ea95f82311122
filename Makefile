PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
# Extra pip options, such as an index for a CPU-only torch.
PIP_OPTIONS ?=

.PHONY: demo test test-cuda lint install null-gpu

demo: install
	$(BIN)/python jobs/tiny.py run.name=demo-$$(date +%Y%m%d-%H%M%S) cluster.min_workers=2 cluster.max_workers=2

test: install
	$(BIN)/python -m pytest --numprocesses 2 --dist loadgroup $(TESTS)

test-cuda: null-gpu
	tests/cuda/null_gpu/run .venv $(BIN)/python -m pytest --numprocesses 2 --dist loadfile tests/cuda $(TESTS)

null-gpu: install
	tests/cuda/null_gpu/build .venv

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install $(PIP_OPTIONS) --constraint constraints.txt --editable '.[dev]'
	touch $@
