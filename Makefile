PYTHON ?= python3
# The torch that a new .venv gets. For no GPU: TORCH_INDEX=https://download.pytorch.org/whl/cpu
TORCH ?= torch==2.13.0
TORCH_INDEX ?=
BIN := .venv/bin

.PHONY: study test test-gpu lint benchmarks python-version

study: .venv/installed
	$(BIN)/scaling study $(ARGS)

test: .venv/installed-dev
	$(BIN)/pytest $(ARGS)

test-gpu: .venv/installed-dev
	$(BIN)/pytest -m gpu $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks: .venv/installed
	$(BIN)/python -m benchmarks $(ARGS)

python-version:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
	"error: Python 3.11 or later is needed, and $(PYTHON) is %d.%d: name another, as in make PYTHON=python3.12" % sys.version_info[:2])'

.venv/installed: pyproject.toml | python-version
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -c 'import torch' 2>/dev/null || \
		$(BIN)/pip install --quiet '$(TORCH)' $(if $(TORCH_INDEX),--index-url '$(TORCH_INDEX)')
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
