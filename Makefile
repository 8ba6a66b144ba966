# Each target installs what it needs into $(VENV). For another Python, name another folder:
#   make test PYTHON=python3.13 VENV=.venv-3.13
PYTHON ?= python3
VENV ?= .venv
PYTEST_ARGS ?= -n 2
BENCH_ARGS ?=

# protoc 25 writes code without a version check, which protobuf 5.29 and later import silently.
# Its package needs an older protobuf than ours, so it lives apart. It has wheels up to Python 3.12.
PROTOC_PYTHON ?= $(PYTHON)
PROTOC_VENV ?= .venv-protoc
PROTOC_PACKAGE := grpcio-tools==1.62.3

BIN := $(VENV)/bin
PIP_INSTALL := -m pip install --quiet --disable-pip-version-check
PROTOC := $(PROTOC_VENV)/bin/python -m grpc_tools.protoc -Imixedprec/config=protos protos/*.proto

.PHONY: demo test bench lint protos check-protos clean

demo: $(VENV)/.has-base
	$(BIN)/python examples/demo.py

test: $(VENV)/.has-test
	$(BIN)/python -m pytest $(PYTEST_ARGS)

bench: $(VENV)/.has-bench
	$(BIN)/python benchmarks/run.py $(BENCH_ARGS)

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

protos: $(PROTOC_VENV)/.has-protoc
	$(PROTOC) --python_out=. --pyi_out=.

check-protos: $(PROTOC_VENV)/.has-protoc
	rm -rf build/protos && mkdir -p build/protos/committed
	$(PROTOC) --python_out=build/protos --pyi_out=build/protos
	cp mixedprec/config/*_pb2.py* build/protos/committed
	@diff -r build/protos/committed build/protos/mixedprec/config \
		|| { echo "The generated protobuf code is out of date: run 'make protos'."; exit 1; }

clean:
	rm -rf build dist .mypy_cache .pytest_cache .ruff_cache .import_linter_cache .hypothesis

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' \
		|| { echo "mixedprec needs Python 3.11 or later: run 'make PYTHON=python3.11 ...'."; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-base: pyproject.toml | $(BIN)/python
	$(BIN)/python $(PIP_INSTALL) --editable .
	@touch $@

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python $(PIP_INSTALL) --editable '.[$*]'
	@touch $@

$(PROTOC_VENV)/.has-protoc: Makefile
	$(PROTOC_PYTHON) -m venv $(PROTOC_VENV)
	$(PROTOC_VENV)/bin/python $(PIP_INSTALL) --no-deps $(PROTOC_PACKAGE)
	@touch $@
