PYTHON ?= python3
BIN := .venv/bin
# The versions that CI tests. Any torch from 2.11 works: make TORCH="torch torchvision" ...
TORCH ?= torch==2.14.1 torchvision==0.29.1

.PHONY: install demo test lint docs check-install check-benchmarks benchmarks gpu

install: .venv/installed

# The plain-path editable mode lets our packages win over a folder of weights named models/.
.venv/installed: setup.cfg pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH) --editable ".[dev]" --config-settings editable_mode=compat
	touch $@

demo: install
	$(BIN)/mansard demo

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

docs: install
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

check-install: install
	$(BIN)/python scripts/check_install.py

# Each benchmark once, untimed.
check-benchmarks: install
	$(BIN)/pytest benchmarks --benchmark-disable --quiet

benchmarks: install
	$(BIN)/pytest benchmarks --benchmark-only

# The CUDA tests, and then a table of times.
gpu: install
	$(BIN)/python -m benchmarks.gpu
