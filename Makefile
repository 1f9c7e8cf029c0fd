PYTHON ?= python3
BIN = .venv/bin
# Beside mypy, or else each of pytest's workers would spend that time on it.
COMPILE = $(BIN)/python -c "from hashindex.scan.kernel import compiled; compiled()"

.PHONY: demo test datasets

demo: .venv/demo.installed
	$(BIN)/python -m examples.docstrings $(if $(Q),"$(Q)")

test: .venv/test.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(COMPILE) & $(BIN)/mypy && wait $$!
	$(BIN)/pytest -q -n 2 --dist loadgroup

datasets: .venv/datasets.installed
	$(BIN)/python -m datasets

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet torch==2.13.0 --editable ".[$*]"
	touch $@
