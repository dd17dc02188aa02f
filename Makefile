# Each target sets up the virtual environment that it needs. Pass flags with ARGS="...".
PYTHON ?= python3
VENV ?= .venv
CONFIG ?= configs/text.py
BIN := $(VENV)/bin

# These run on the lowest stated versions, and on the newest Python and JAX.
CORE_TESTS := tests/test_laws.py tests/audio tests/video tests/image tests/streams/test_groups.py \
	tests/formats/test_access.py tests/compatibility/test_golden.py tests/infeed/test_infeed.py \
	tests/text/test_tokenize.py tests/remote/test_serving.py \
	tests/storage/test_gcs.py::test_folders_patterns_and_names_without_leave_to_list
NEWEST_PYTHON ?= python3.14

.PHONY: train test test-slow test-oldest test-newest lint docs bench soak clean

train: $(VENV)/.train
	$(BIN)/python scripts/train.py $(if $(filter --config=%,$(ARGS)),,--config=$(CONFIG)) $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses=2 --dist=loadfile -m "not slow" $(ARGS)

test-slow: $(VENV)/.dev $(VENV)/transformers
	$(BIN)/python -m pytest --numprocesses=2 --dist=loadfile -m slow $(ARGS)

test-oldest: $(VENV)/oldest/.stamp
	$(<D)/bin/python -m pytest --numprocesses=2 --dist=loadfile -m "not slow" $(CORE_TESTS) $(ARGS)

test-newest: $(VENV)/newest/.stamp
	$(<D)/bin/python -m pytest --numprocesses=2 --dist=loadfile -m "not slow" $(CORE_TESTS) $(ARGS)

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

# Each "name>=version" of pyproject.toml becomes a constraint. `train` raises a bound, so it is left out.
$(VENV)/oldest/.stamp: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	grep -Ev '^(train|dev|peers) =' $< | grep -Eo '[A-Za-z][A-Za-z0-9_.-]+>=[0-9.]+' | sed 's/>=/==/' > $(@D)/bounds.txt
	$(@D)/bin/python -m pip install --quiet --constraint $(@D)/bounds.txt --editable ".[core-tests]"
	touch $@

$(VENV)/newest/.stamp: pyproject.toml
	$(NEWEST_PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --editable ".[core-tests]"
	touch $@

# A stamp file for each extra of pyproject.toml.
$(VENV)/.train $(VENV)/.dev $(VENV)/.docs $(VENV)/.peers: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
