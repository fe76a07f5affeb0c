PYTHON ?= python3
BIN := .venv/bin
# The install is editable, so only these need it to run again.
BUILT_FROM := pyproject.toml CMakeLists.txt $(wildcard csrc/*)

.PHONY: demo test test-slow lint docs bench gpu

demo: .venv/demo.installed
	$(BIN)/translution demo

bench: .venv/demo.installed
	$(BIN)/translution bench

test: .venv/dev.installed
	$(BIN)/pytest -m "not slow"

test-slow: .venv/dev.installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -m slow --numprocesses 2 --dist worksteal

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/dev.installed
	$(BIN)/python docs/generate.py
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

$(BIN)/python:
	$(PYTHON) -m venv .venv

# A user gets the portable backend if the kernels do not build, and a developer gets the error.
.PRECIOUS: .venv/%.installed
.venv/%.installed: $(BUILT_FROM) | $(BIN)/python
	TRANSLUTION_REQUIRE_KERNELS=$(if $(filter dev,$*),1) $(BIN)/python -m pip install --editable ".[$*]"
	touch $@

# Needs no network and installs nothing: see docs/gpu.md.
gpu:
	PYTHONPATH=src:tools $(PYTHON) -m gpu_figures.run --tests tests/triton_backend --out gpu-figures.json
