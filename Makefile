PYTHON ?= python3
TORCH = torch==2.13.0
BIN = .venv/bin

.PHONY: train test lint

# Settings go in ARGS, as in: make train ARGS="dataset.train=my.fasta"
train: .venv/.installed
	$(BIN)/accelerate launch train.py $(ARGS)

test: lint
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet $(TORCH) -e .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet $(TORCH) -e ".[dev]"
	touch $@ .venv/.installed
