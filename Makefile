PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test lint bench

demo: .venv/.demo
	smdebug-stream run -- torchrun --master-addr 127.0.0.1 --nproc-per-node 2 examples/digits.py

test: lint .venv/.peers
	pytest --numprocesses 2 --dist worksteal $(ARGS)

lint: .venv/.dev
	ruff check .
	ruff format --check .
	mypy
	lint-imports

bench: .venv/.dev
	$(BIN)/pip install --quiet --editable '.[bench]'
	python -m benchmarks $(ARGS)

.venv/.demo: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable '.[torch,fast,demo]'
	touch $@

# tf-keras would bring in the full tensorflow beside tensorflow-cpu.
.venv/.dev: .venv/.demo
	$(BIN)/pip install --quiet --upgrade pip setuptools
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps tf-keras
	touch $@

.venv/.peers: .venv/.dev $(wildcard tools/*.py)
	python tools/build_horovod.py
	python tools/environment.py mxnet
	python tools/environment.py smdebug
	touch $@
