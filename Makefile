PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo test test-large lint bench

demo: .venv/installed
	$(BIN)/plmforge demo --overwrite

test: .venv/installed-dev
	$(BIN)/pytest -q

test-large: .venv/installed-dev
	$(BIN)/pytest -q -m large

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks $(DATA)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e .
	@touch $@

.venv/installed-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e ".[$*]"
	@touch $@ .venv/installed
