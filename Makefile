# Each target sets up the virtual environment that it needs. Pass flags with ARGS="...".
PYTHON ?= python3
VENV ?= .venv
CONFIG ?= configs/text.py
BIN := $(VENV)/bin

.PHONY: train test test-slow lint docs bench soak clean

train: $(VENV)/.train
	$(BIN)/python scripts/train.py $(if $(filter --config=%,$(ARGS)),,--config=$(CONFIG)) $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses=2 --dist=loadfile -m "not slow" $(ARGS)

test-slow: $(VENV)/.dev $(VENV)/transformers
	$(BIN)/python -m pytest --numprocesses=2 --dist=loadfile -m slow $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.docs
	PATH="$(abspath $(BIN)):$$PATH" zensical build --clean --strict

bench: $(VENV)/.peers $(VENV)/transformers
	$(BIN)/python scripts/benchmark.py --chart=.bench-data/chart.svg $(ARGS)

soak: $(VENV)/.dev
	$(BIN)/python scripts/soak.py $(ARGS)

clean:
	rm -rf $(VENV) .bench-data .cache .tools site

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# transformers needs tokenizers 0.x, so the test of those two runs with this folder on its path.
$(VENV)/transformers: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --target $@.partial transformers
	mv $@.partial $@

# A stamp file for each extra of pyproject.toml.
$(VENV)/.train $(VENV)/.dev $(VENV)/.docs $(VENV)/.peers: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
