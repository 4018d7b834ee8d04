# Each target creates .venv if it is missing, and installs again when the dependency files change.
# Pass options on with ARGS: make demo ARGS="--peers 2", make test ARGS="tests/compression".

PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable
DEPENDENCY_FILES := setup.cfg pyproject.toml constraints.txt

.PHONY: demo test lint bench
.NOTPARALLEL:

demo: .venv/installed
	$(BIN)/hivetrain demo $(ARGS)

# More workers than two cores would suggest, since many tests mostly wait for a deadline.
# The tests start hundreds of processes, and none should compile the package again.
test: lint .venv/seaweedfs-tried
	env -u PYTHONDONTWRITEBYTECODE $(BIN)/pytest --numprocesses 4 --dist worksteal $(ARGS)

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks --data "$(DATA)" $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: $(DEPENDENCY_FILES) | $(BIN)/pip
	$(INSTALL) .
	@touch $@

.venv/installed-dev: $(DEPENDENCY_FILES) | $(BIN)/pip
	$(INSTALL) ".[dev]"
	@touch $@ .venv/installed

# The tests' S3 server. Without micromamba, or a `weed` on the PATH, they use moto's.
.venv/seaweedfs-tried: | $(BIN)/pip
	@command -v weed >/dev/null || \
		{ command -v micromamba >/dev/null && micromamba create --yes --quiet --prefix "$(CURDIR)/.venv/seaweedfs" --channel conda-forge seaweedfs=4.18; } || \
		echo "SeaweedFS is not installed; the bucket tests will use moto's server." >&2
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "hivetrain needs Python 3.11 or newer. Name one, as in: make demo PYTHON=python3.11" >&2; exit 1; }
	$(PYTHON) -m venv .venv
