PYTHON ?= python3
# The official vLLM where an NVIDIA GPU answers, and its CPU build elsewhere.
PLATFORM ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo cuda || echo cpu)
# Test processes. Each runs servers of its own, which on a GPU would compete for its memory.
WORKERS ?= $(if $(filter cuda,$(PLATFORM)),0,2)

BIN := .venv/bin
INSTALLED := .venv/installed-$(PLATFORM)
SOURCES := $(CURDIR)/clients:$(CURDIR)/kernels:$(CURDIR)/proto:$(CURDIR)/server
PROTO_OUT ?= proto
EXTRAS := --extra dali --extra decord --extra metrics --extra ocr --extra ray
LOCK := $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --generate-hashes \
	--no-header --no-annotate
# tests/support/shared_servers.py makes the groups and puts them in order.
PYTEST := $(BIN)/pytest --numprocesses $(WORKERS) --dist loadgroup --no-loadscope-reorder

.PHONY: install demo lint unit check test test-all bench gpu proto lock

install: $(INSTALLED)

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"telecine needs Python 3.11 or later: name one, as in make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --require-hashes -r requirements/uv.txt

$(INSTALLED): pyproject.toml requirements/$(PLATFORM).txt | $(BIN)/uv
	rm -f .venv/installed-*
	$(BIN)/uv pip sync --quiet --python $(BIN)/python --require-hashes --compile-bytecode \
		requirements/$(PLATFORM).txt
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --no-build-isolation -e .
	touch $@

demo: install
	$(BIN)/telecine demo

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

unit: install
	$(PYTEST) -m "not full" tests/unit

check: install
	$(MAKE) --no-print-directory --jobs 2 --output-sync --old-file install lint unit

test: lint
	$(PYTEST) -m "not full"

test-all: lint
	$(PYTEST)

bench: install
	$(BIN)/python -m benchmarks.decode
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.overheads
	$(BIN)/python -m benchmarks.fairness
	$(BIN)/python -m benchmarks.features
	$(BIN)/python -m benchmarks.speech
	$(BIN)/python -m benchmarks.replicas
	$(BIN)/python -m benchmarks.client_rate
	$(BIN)/python -m benchmarks.versus

# Installs nothing, so that it also runs on a GPU host that has only its own Python.
gpu:
	PYTHONPATH="$(SOURCES):$$PYTHONPATH" $(or $(wildcard $(BIN)/python),$(PYTHON)) \
		-m benchmarks.gpu $(ARGS)

proto:
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m grpc_tools.protoc -Iproto \
		--python_out=$(PROTO_OUT) --grpc_python_out=$(PROTO_OUT) \
		--mypy_out=quiet:$(PROTO_OUT) --mypy_grpc_out=quiet:$(PROTO_OUT) \
		proto/telecine_proto/telecine/v1/inference.proto

lock: | $(BIN)/uv
	$(LOCK) --group bootstrap -o requirements/uv.txt
	$(LOCK) pyproject.toml --extra vllm $(EXTRAS) --group dev -o requirements/cuda.txt
	$(LOCK) pyproject.toml $(EXTRAS) --group dev --group cpu \
		--override requirements/overrides.txt -o requirements/cpu.txt
