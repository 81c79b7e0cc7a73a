# Each target installs what it needs into .venv. To use an environment of your own: make test VENV=path INSTALLED=
PYTHON ?= python3
VENV ?= .venv
DEVICE ?= cpu
CUDA ?= 13

BIN := $(abspath $(VENV))/bin
INSTALLED := $(VENV)/installed-
needs = $(if $(INSTALLED),$(addprefix $(INSTALLED),$(1)))
project = .$(if $(filter base,$(1)),,[$(1)])
tests = $(patsubst %,tests/test_%.py,$(1))

LOWEST := $(VENV)-lowest
LOWEST_TARGETS := $(addprefix test-lowest-,base torch jax dask cuda12 cuda13)
TESTS_base := -k "not cuda and not simulator" $(call tests,api blas cases cli cpu_routines diagnostics edges syntax)
TESTS_torch := $(call tests,torch dtensor)
TESTS_jax := $(call tests,jax)
TESTS_dask := $(call tests,dask)
TESTS_cuda12 := $(call tests,cuda_extras cuda_routines elementary)
TESTS_cuda13 := $(TESTS_cuda12)

.PHONY: example test test-gpu test-lowest $(LOWEST_TARGETS) lint bench clean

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
