PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP_INSTALL := -m pip install --quiet --constraint constraints.txt
# One thread for each of pytest's workers.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest

.PHONY: demo lint test test-quick test-full test-versions shards

$(VENV)/installed: pyproject.toml requirements.txt setup.py constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python $(PIP_INSTALL) "tensorflow-cpu; platform_machine == 'x86_64' and sys_platform == 'linux'"
	$(BIN)/python $(PIP_INSTALL) --editable ".[dev]"
	touch $@

demo: $(VENV)/installed
	$(BIN)/python samples/resnet50.py

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/deptry .
	$(BIN)/mypy

test-quick: $(VENV)/installed
	$(PYTEST) -n 2 -m "not slow and not full"

test: lint .venv-mediapipe/installed
	$(PYTEST) -n 2 -m "not full"

# A shard runs the tests that are marked full(shard="NAME"). A file in shards/ adds one that needs a setup of its own.
SHARDS := architectures files llm modules nightly opinfo opinfo-integers opinfo-dynamic zoo
-include shards/*.mk

test-full: test $(SHARDS:%=shard-%)

shards:
	@echo $(SHARDS)

shard-%: $(VENV)/installed
	$(PYTEST) -n 2 --dist loadgroup -m "full(shard='$*')"

shard-nightly: $(VENV)/installed
	$(BIN)/python scripts/check_versions.py tf-nightly --tests tests/test_smoke.py

test-versions: $(VENV)/installed
	$(BIN)/python scripts/check_versions.py
