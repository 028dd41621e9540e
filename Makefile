# Each target sets up what it needs in .venv, so only Python 3.11 or newer is required.

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --editable
PYTEST := $(BIN)/python -m pytest -n auto --dist worksteal
COMMA := ,
DEVICE ?= opencl

.PHONY: demo test test-device extras lint benchmark
# Two installations into one environment must not run at once.
.NOTPARALLEL:

demo: $(VENV)/installed
	$(BIN)/python examples/demo.py

test: $(VENV)/installed-test
	$(PYTEST) $(ARGS)

# Some of the general tests, with their kernels on DEVICE.
test-device: extras
	INLOCO_TEST_SEEDS=0:3 $(PYTEST) --device $(DEVICE) --compile-for 90 \
		tests/compiler/test_random_graphs.py tests/sparse/test_cases.py tests/operators/test_check_numerics.py \
		tests/compiler/test_loop_failures.py \
		tests/compiler/test_in_place_loops.py::test_states_trade_memory_and_come_home_after_any_number_of_steps $(ARGS)

# Once these are there, `make test` also tests each GPU back end whose driver is present.
extras: $(VENV)/installed-test,opencl,cuda

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports

benchmark: $(VENV)/installed-benchmark
	@# OpenVINO's own requirements would bring in its telemetry.
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps openvino
	$(BIN)/python -m benchmarks $(ARGS)

$(VENV)/created:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
		echo "inloco needs Python 3.11 or newer, but $(PYTHON) is $$($(PYTHON) --version 2>/dev/null || echo missing)."; \
		echo "Name another, as in: make $(MAKECMDGOALS) PYTHON=python3.12"; exit 1; } >&2
	$(PYTHON) -m venv $(VENV)
	@touch $@

$(VENV)/installed: $(VENV)/created pyproject.toml
	$(INSTALL) .
	@touch $@

$(VENV)/installed-%: $(VENV)/created pyproject.toml
	$(INSTALL) '.[$*]'
	@touch $@ $(addprefix $(VENV)/installed-,$(subst $(COMMA), ,$*))
