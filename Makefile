# Each target sets up what it needs, the first time.
#
#   make demo     catch a planted fault in a 2-rank job, live
#   make check    lint, and the unit and rule tests: for every day
#   make test     lint, and the tests; ARGS="-k merge" narrows them
#   make test-all   the same, with the tests that are marked slow
#   make lowest   the demo, its views and each framework, on the lowest versions that pyproject.toml allows
#   make bench    the benchmarks; ARGS names some
#   make soak     twenty minutes of healthy jobs on real data, which must raise no alarm; ARGS names some
#   make gpu-check  the checks and timings that need a GPU. It sets nothing up: see docs/gpu.md

PYTHON ?= python3
BIN := .venv/bin
PYTEST := pytest --numprocesses 2 --dist worksteal
DEMO := runs/demo-$(shell date +%Y%m%d-%H%M%S)
OUTER_PATH := $(PATH)
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo check test test-all lint lowest bench soak gpu-check python-packages test-packages

demo: .venv/.demo
	smdebug-stream run --out $(DEMO) -- torchrun --master-addr 127.0.0.1 --nproc-per-node 2 examples/digits.py
	smdebug-stream alerts $(DEMO)

check: lint
	$(PYTEST) --quiet --durations=5 tests/unit tests/rules $(ARGS)

test: test-packages lint .venv/.peers
	$(PYTEST) -m "not slow" $(ARGS)

test-all: test-packages lint .venv/.peers
	$(PYTEST) $(ARGS)

lint: .venv/.dev
	ruff check .
	ruff format --check .
	mypy
	lint-imports

lowest: .venv/.dev
	python tests/lowest.py $(ARGS)

bench: .venv/.dev
	$(BIN)/pip install --quiet --editable '.[bench]'
	python -m benchmarks $(ARGS)

soak: .venv/.dev
	$(BIN)/pip install --quiet --editable '.[soak]'
	PYTHONPATH=tests python -m soak $(ARGS)

# With the job's own Python, and not that of .venv, whose torch may be a CPU's.
gpu-check:
	PATH="$(OUTER_PATH)" PYTHONPATH="tests:$$PYTHONPATH" $(PYTHON) -m gpu_check $(ARGS)

python-packages:
	@PYTHON=$(PYTHON) tools/system_packages.sh python

test-packages:
	@PYTHON=$(PYTHON) tools/system_packages.sh tests

.venv/.demo: pyproject.toml | python-packages
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable '.[torch,fast,demo]'
	touch $@

# tf-keras would bring in the full tensorflow beside tensorflow-cpu.
.venv/.dev: .venv/.demo
	$(BIN)/pip install --quiet --upgrade pip setuptools
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps tf-keras
	touch $@

# The other programs that the tests run. All are kept in ~/.cache/smdebug-stream.
.venv/.peers: .venv/.dev $(wildcard tools/*.py) | test-packages
	python tools/build_horovod.py
	python tools/environment.py mxnet
	python tools/environment.py smdebug
	python tools/environment.py triton
	python tools/environment.py deepspeed
	python tools/environment.py jax
	python tools/environment.py mlflow
	python tools/conda_forge.py minio
	touch $@
