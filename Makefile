# vLLM, Ray and ONNX Runtime have no build for a later Python.
PYTHON_VERSION := $(file < .python-version)
PYTHON ?= python$(PYTHON_VERSION)
# The official vLLM where an NVIDIA GPU answers, and its CPU build elsewhere.
PLATFORM ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo cuda || echo cpu)
# Test processes. Each runs servers of its own, which on a GPU would compete for its memory.
WORKERS ?= $(if $(filter cuda,$(PLATFORM)),0,2)

BIN := .venv/bin
INSTALLED := .venv/installed-$(PLATFORM)
SOURCES := $(CURDIR)/clients:$(CURDIR)/kernels:$(CURDIR)/proto:$(CURDIR)/server
PROTO_OUT ?= proto
EXTRAS := --extra dali --extra decord --extra metrics --extra ocr --extra ray
LOCK := $(BIN)/uv pip compile --quiet --universal --python-version $(PYTHON_VERSION) \
	--generate-hashes --no-header --no-annotate
# tests/support/shared_servers.py makes the groups and puts them in order.
PYTEST := $(BIN)/pytest --numprocesses $(WORKERS) --dist loadgroup --no-loadscope-reorder

.PHONY: install demo lint unit check test test-all bench gpu proto lock

install: $(INSTALLED)

$(BIN)/uv: .python-version
	@$(PYTHON) -V 2>/dev/null | grep -qF ' $(PYTHON_VERSION).' || { \
		echo 'telecine needs Python $(PYTHON_VERSION): install it, or name it with PYTHON=PATH' >&2; \
		exit 1; }
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --require-hashes -r requirements/uv.txt

$(INSTALLED): .python-version pyproject.toml requirements/$(PLATFORM).txt | $(BIN)/uv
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
	PYTHONPATH="$(SOURCES):$$PYTHONPATH" $(or $(wildcard $(BIN)/python),python3) \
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
