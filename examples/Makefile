TKC ?= tkc
PYTHON ?= python
MODULES := $(patsubst %.tk,%.py,$(wildcard *.tk))

.PHONY: all first fit_forces clean
all: $(MODULES)

%.py: %.tk
	$(TKC) compile $< -o $@ $(TKCFLAGS)

lennard_jones.py: TKCFLAGS += --order 2

first: gauss.py
	$(PYTHON) first.py

fit_forces: lennard_jones.py
	$(PYTHON) fit_forces.py

clean:
	rm -f $(MODULES)
