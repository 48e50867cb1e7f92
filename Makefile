PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint gpu install

demo: install
	test -d demo || $(BIN)/rayjobs init lm demo
	$(BIN)/rayjobs tune demo/sweep.yaml --out demo/runs/sweep

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

gpu: install
	$(BIN)/python -m benchmarks --gpu

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
