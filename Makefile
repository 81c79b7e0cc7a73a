# Each target installs what it needs into .venv. To use an environment of your own: make test VENV=path INSTALLED=
PYTHON ?= python3
VENV ?= .venv
DEVICE ?= cpu
CUDA ?= 13
BASE ?= HEAD

BIN := $(abspath $(VENV))/bin
INSTALLED := $(VENV)/installed-
needs = $(if $(INSTALLED),$(addprefix $(INSTALLED),$(1)))
project = .$(if $(filter base,$(1)),,[$(1)])
tests = $(patsubst %,tests/%.py,$(1))

LOWEST := $(VENV)-lowest
LOWEST_TARGETS := $(addprefix test-lowest-,base torch jax dask cuda12 cuda13)
TESTS_base := -k "not cuda and not simulator" $(call tests,runtime/call/test_api runtime/passes/test_blas language/test_cases commands/test_cli runtime/cpu/test_launch syntax/test_diagnostics language/test_edges syntax/test_syntax)
TESTS_torch := $(call tests,runtime/frameworks/test_torch runtime/frameworks/test_dtensor)
TESTS_jax := $(call tests,runtime/frameworks/test_jax)
TESTS_dask := $(call tests,runtime/frameworks/test_dask)
TESTS_cuda12 := $(call tests,runtime/cuda/test_extras runtime/cuda/test_launch runtime/llvm/test_math_functions)
TESTS_cuda13 := $(TESTS_cuda12)

.PHONY: example test test-gpu test-lowest $(LOWEST_TARGETS) lint bench replay clean

example: $(call needs,base)
	$(MAKE) -C examples first TKC=$(BIN)/tkc PYTHON=$(BIN)/python

test: $(call needs,dev)
	$(BIN)/python -m pytest -n auto --dist worksteal $(ARGS)

test-gpu: $(call needs,dev cuda$(CUDA))
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal --require-gpu $(ARGS)

# tkc alone and with each extra, at the oldest versions that pyproject.toml allows. It downloads several GB.
test-lowest: $(LOWEST_TARGETS)

$(LOWEST_TARGETS): test-lowest-%: | $(LOWEST)/bin/uv
	$(LOWEST)/bin/uv venv --quiet --clear --python $(LOWEST)/bin/python $(LOWEST)/$*
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST)/$* pytest hypothesis
	$(LOWEST)/bin/uv pip install --python $(LOWEST)/$* --resolution lowest-direct --editable "$(call project,$*)"
	$(LOWEST)/$*/bin/python -m pytest $(TESTS_$*) $(ARGS)

lint: $(call needs,dev)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: $(call needs,dev $(if $(filter cuda,$(DEVICE)),cuda$(CUDA)))
	$(BIN)/python -m benchmarks --device $(DEVICE) $(ARGS)

# Compares the code that the working tree generates with that of the commit BASE.
replay: $(call needs,dev)
	$(BIN)/python -m benchmarks.replay --base $(BASE) $(ARGS)

clean:
	$(MAKE) -C examples clean
	rm -rf .venv .venv-lowest .hypothesis .mypy_cache .pytest_cache .ruff_cache build dist

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(LOWEST)/bin/uv:
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/python -m pip install --quiet uv

$(VENV)/installed-%: pyproject.toml | $(VENV)/bin/python
	$(BIN)/python -m pip install --quiet --editable "$(call project,$*)"
	touch $@
