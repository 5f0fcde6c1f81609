PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
READY := .venv/.ready
# Test files run two at a time, unless they would have to share a GPU.
TEST_JOBS ?= $(if $(shell command -v nvidia-smi),0,2)
export PATH := $(BIN):$(PATH)

.PHONY: setup quickstart test lint test-long test-docs faults lock

setup: $(READY)

# One set of pins serves machines with and without a GPU. The plugin lets vLLM's official wheel run on a CPU.
$(READY): requirements.txt requirements-dev.txt pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	test -x $(BIN)/uv || $(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode \
		-r requirements.txt -r requirements-dev.txt -e . tests/support/vllm-cpu-plugin
	touch $@

quickstart: $(READY)
	$(BIN)/flowbal train recipes/quickstart.yaml

test: $(READY)
	OMP_WAIT_POLICY=passive tests/isolated $(BIN)/pytest -q -n $(TEST_JOBS) --dist loadfile --no-loadscope-reorder $(ARGS)

test-long: $(READY)
	tests/isolated $(BIN)/pytest -q -m long $(ARGS)

test-docs: $(READY)
	tests/isolated $(BIN)/pytest -q -m long tests/manual $(ARGS)

faults: $(READY)
	tests/isolated $(BIN)/pytest -q -s -m long tests/run/test_kills.py

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

lock:
	$(BIN)/uv pip compile --quiet --no-header --no-annotate pyproject.toml -o requirements.txt
	$(BIN)/uv pip compile --quiet --no-header --no-annotate pyproject.toml --extra dev -c requirements.txt \
		| grep -vxFf requirements.txt > requirements-dev.txt
