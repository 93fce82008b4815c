PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST := $(VENV)/oldest

# Little of what is installed is ever imported, so Python compiles on first use, and must be free to keep the result.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-oldest test-install test-vllm gpu-check lint docs

demo: $(VENV)/.library
	$(BIN)/python examples/demo.py

test: $(VENV)/.development
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not exhaustive"

test-all: $(VENV)/.development
	$(BIN)/python -m pytest -q -n 2 --dist worksteal

# The trainers override private Trainer hooks, so they are also tested on the oldest dependencies that we support.
test-oldest: $(VENV)/.development $(OLDEST)/.installed
	PYTHONPATH=$(abspath $(OLDEST)) $(BIN)/python tests/oldest.py
	PYTHONPATH=$(abspath $(OLDEST)) $(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not launch and not exhaustive" --ignore tests/trainers/test_learning.py
	PYTHONPATH=$(abspath $(OLDEST)) $(BIN)/python -m pytest -q -n 2 -m "not exhaustive" -k "zero2 or fsdp2" tests/distributed/test_backends.py tests/trl/test_ranks.py

test-install: $(VENV)/.development
	tests/install.sh $(abspath $(BIN))/python

# vLLM pins torch and transformers, so it gets an environment of its own.
test-vllm: $(VENV)/vllm/.installed
	$(VENV)/vllm/bin/python -m pytest -q -rP tests/real_vllm/test_vllm.py $(FLAGS)

# In the caller's Python, since a GPU machine has its own build of torch and may have no network.
gpu-check:
	@PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) benchmarks/gpu.py $(FLAGS)

lint: $(VENV)/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Regenerates docs/options.md and docs/api.md, and builds the site in build/site. A broken link fails the build.
docs: $(VENV)/.development
	$(BIN)/python docs/scripts/reference.py
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

$(VENV)/.library: setup.cfg constraints.txt
	$(PYTHON) -c "import sys; sys.exit(0 if sys.version_info >= (3, 11) else 'Python 3.11 or newer is needed.')"
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --constraint constraints.txt --editable .
	touch $@

$(VENV)/.development: $(VENV)/.library
	$(INSTALL) --constraint constraints.txt --editable ".[dev]"
	touch $@

$(VENV)/vllm/.installed: setup.cfg tests/real_vllm/install.sh
	tests/real_vllm/install.sh $(VENV)/vllm $(PYTHON)
	touch $@

# torch comes with the libraries that its build for this platform needs. The rest use those of the main environment.
$(OLDEST)/.installed: constraints-oldest.txt $(VENV)/.library
	rm -rf $(OLDEST)
	$(INSTALL) --target $(OLDEST) --constraint constraints-oldest.txt torch
	grep -v ^torch== constraints-oldest.txt > $(OLDEST)/others.txt
	$(INSTALL) --target $(OLDEST) --no-deps --upgrade --requirement $(OLDEST)/others.txt
	touch $@
