# Each target installs what it needs into .venv. To use an environment of your own: make test VENV=path INSTALLED=
PYTHON ?= python3
VENV ?= .venv
DEVICE ?= cpu
CUDA ?= 13

BIN := $(abspath $(VENV))/bin
INSTALLED := $(VENV)/installed-
FRAMEWORK_FREE := api blas cases cli cpu_routines diagnostics edges syntax
needs = $(if $(INSTALLED),$(addprefix $(INSTALLED),$(1)))

.PHONY: example test test-gpu test-lowest lint bench clean

example: $(call needs,base)
	$(MAKE) -C examples first TKC=$(BIN)/tkc PYTHON=$(BIN)/python

test: $(call needs,dev)
	$(BIN)/python -m pytest -n auto --dist worksteal $(ARGS)

test-gpu: $(call needs,dev cuda$(CUDA))
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal --require-gpu $(ARGS)

# The tests that need no framework, with the oldest dependencies that pyproject.toml allows.
test-lowest: | $(VENV)-lowest/bin/python
	$(BIN:/bin=-lowest/bin)/python -m pip install --quiet --editable . pytest hypothesis \
		$$(sed -n '/^dependencies/{s/.*\[//; s/[]",]//g; s/>=/==/g; p;}' pyproject.toml)
	$(BIN:/bin=-lowest/bin)/python -m pytest -k "not cuda and not simulator" $(FRAMEWORK_FREE:%=tests/test_%.py) $(ARGS)

lint: $(call needs,dev)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: $(call needs,dev $(if $(filter cuda,$(DEVICE)),cuda$(CUDA)))
	$(BIN)/python -m benchmarks --device $(DEVICE) $(ARGS)

clean:
	$(MAKE) -C examples clean
	rm -rf .venv .venv-lowest .hypothesis .mypy_cache .pytest_cache .ruff_cache build dist

$(VENV)/bin/python $(VENV)-lowest/bin/python:
	$(PYTHON) -m venv $(@:/bin/python=)

$(VENV)/installed-%: pyproject.toml | $(VENV)/bin/python
	$(BIN)/python -m pip install --quiet --editable ".$(if $(filter base,$*),,[$*])"
	touch $@
