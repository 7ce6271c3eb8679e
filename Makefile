PYTHON ?= python3
VENV ?= .venv
# Empty for the newest versions.
CONSTRAINTS ?= -c constraints.txt
BIN := $(VENV)/bin

.PHONY: quickstart install test test-slow lint

quickstart: install
	$(BIN)/gfcr train quickstart --workdir runs/quickstart

install: $(VENV)/installed

# --no-deps, because JetStream requires TensorFlow (2 GB) for a tokenizer that is never used here.
$(VENV)/installed: pyproject.toml requirements.txt requirements-dev.txt constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Use Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -r requirements.txt -r requirements-dev.txt $(CONSTRAINTS)
	$(BIN)/python -m pip install --quiet --no-deps google-jetstream==0.2.2 --editable .
	touch $@

test: install
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m "not (slow or hub or torch or full)"

# Needs a network, and what .ci/run installs. It lists the tests that skip.
test-slow: install
	$(BIN)/python -m pytest --numprocesses 2 -rs -m "(slow or torch) and not hub"
	$(BIN)/python -m pytest -m hub

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
