PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test lint reference benchmark gpu

install: $(INSTALLED)

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[all,dev]'
# The wheel of torchattacks holds an old RobustBench, so the real one must come last.
	$(BIN)/python -m pip install --constraint constraints.txt --force-reinstall --no-deps robustbench
	touch $@

demo: install
	$(BIN)/fw-plugins demo

test: install
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist worksteal

reference: install
	$(BIN)/python docs/write_reference.py

benchmark: install
	$(BIN)/python benchmarks/headline.py $(ARGS)

gpu: install
	$(BIN)/python benchmarks/gpu.py $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
