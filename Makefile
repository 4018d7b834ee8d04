# Each target but gpu-check creates .venv if it is missing, and installs again when the dependency files change.
# Pass options on with ARGS: make demo ARGS="--peers 2", make test ARGS="tests/compression".

PYTHON ?= python3
VENV := .venv
OLDEST_VENV := .venv-oldest
CONSTRAINTS := constraints.txt
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --constraint $(CONSTRAINTS) --editable
DEPENDENCY_FILES := setup.cfg pyproject.toml $(CONSTRAINTS)
# The tests start hundreds of processes, and none should compile the package again.
TEST_PYTHON := env -u PYTHONDONTWRITEBYTECODE $(BIN)/python

.PHONY: demo test test-quick test-cpu test-cuda test-oldest gpu-check lint bench
.NOTPARALLEL:

demo: $(VENV)/installed
	$(BIN)/hivetrain demo $(ARGS)

test: lint test-cpu test-cuda

# The logic that needs no daemon, and the simulator's run of the whole swarm.
QUICK_TESTS := $(addprefix tests/,compression config data fuzz loggers plan protocol replica test_simulator.py)
test-quick: $(VENV)/installed-dev
	$(TEST_PYTHON) -m pytest --numprocesses 2 --dist worksteal -m "not cuda" $(QUICK_TESTS) $(ARGS)

# More workers than two cores would suggest, since many tests mostly wait for a deadline.
test-cpu: $(VENV)/installed-dev $(VENV)/seaweedfs-tried
	$(TEST_PYTHON) -m pytest --numprocesses 4 --dist worksteal -m "not cuda" $(ARGS)

# On the card, or else on a simulated one. Status 5 means that ARGS chose no cuda test.
test-cuda: $(VENV)/installed-dev
	$(TEST_PYTHON) -m tests.support.simulated_cuda --if_no_card -m pytest --numprocesses 2 --only_cuda $(ARGS) $(if $(ARGS),|| [ $$? = 5 ])

# The same tests, with each dependency at its lower bound in setup.cfg.
test-oldest:
	$(MAKE) test-cpu test-cuda VENV=$(OLDEST_VENV) CONSTRAINTS=constraints-oldest.txt

# It installs nothing into the Python that it uses. See docs/volunteer.md.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m tests.gpu_check $(ARGS)

bench: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks --data "$(DATA)" $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/installed: $(DEPENDENCY_FILES) | $(BIN)/pip
	$(INSTALL) .
	@touch $@

$(VENV)/installed-dev: $(DEPENDENCY_FILES) | $(BIN)/pip
	$(INSTALL) ".[dev]"
	@touch $@ $(VENV)/installed

# The tests' S3 server. Without micromamba, or a `weed` on the PATH, they use moto's.
$(VENV)/seaweedfs-tried: | $(BIN)/pip
	@command -v weed >/dev/null || \
		{ command -v micromamba >/dev/null && micromamba create --yes --quiet --prefix "$(abspath $(VENV))/seaweedfs" --channel conda-forge seaweedfs=4.18; } || \
		echo "SeaweedFS is not installed; the bucket tests will use moto's server." >&2
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "hivetrain needs Python 3.11 or newer. Name one, as in: make demo PYTHON=python3.11" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)
