PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test lint bench

demo: .venv/.demo
	smdebug-stream run -- torchrun --master-addr 127.0.0.1 --nproc-per-node 2 examples/digits.py

test: lint
	pytest $(ARGS)

lint: .venv/.dev
	ruff check .
	ruff format --check .
	mypy
	lint-imports

.venv/.demo: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable '.[torch,fast,demo]'
	touch $@

.venv/.dev: .venv/.demo
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
