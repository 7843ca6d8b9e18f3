PYTHON ?= python3
BIN := .venv/bin
PROTO := proto/splitaudit_core/wire/splitaudit.proto
# Stubs from later releases of the compiler need a newer protobuf than Flower allows.
PROTOC := .venv-protoc/bin/python -m grpc_tools.protoc -Iproto
TWO_CORES := --numprocesses 2 --dist worksteal

.PHONY: demo test test-slow test-unit lint benchmark stubs check-stubs

demo: .venv/installed
	$(BIN)/splitaudit demo

test: .venv/installed
	$(BIN)/pytest $(TWO_CORES) -m 'not slow'

test-slow: .venv/installed
	$(BIN)/pytest $(TWO_CORES) -m slow

test-unit: .venv/installed
	$(BIN)/pytest tests/unit

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/installed
	$(BIN)/python -m benchmarks

stubs: .venv-protoc/installed
	$(PROTOC) --python_out=core --pyi_out=core --grpc_python_out=core $(PROTO)

check-stubs: .venv-protoc/installed
	fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && \
	$(PROTOC) --python_out="$$fresh" --pyi_out="$$fresh" --grpc_python_out="$$fresh" $(PROTO) && \
	for stub in $$(cd "$$fresh" && find . -type f); do \
		diff -u "core/$$stub" "$$fresh/$$stub" || { echo "The stubs are out of date: run make stubs"; exit 1; }; \
	done

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

.venv-protoc/installed:
	$(PYTHON) -m venv .venv-protoc
	.venv-protoc/bin/python -m pip install --quiet grpcio-tools==1.81.1
	touch $@
