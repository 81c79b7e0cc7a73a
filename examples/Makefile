TKC ?= tkc
PYTHON ?= python
RUNTIME := tkc_runtime
MODULES := $(patsubst %.tk,%.py,$(wildcard *.tk))

.PHONY: all first fit_forces sinkhorn gaussian_process graph_network waveform_inversion channel_flow language_model clean
all: $(MODULES)

%.py: %.tk
	$(TKC) compile $< -o $@ --runtime $(RUNTIME) $(TKCFLAGS)

first: gauss.py
	$(PYTHON) first.py

fit_forces: lennard_jones.py
	$(PYTHON) fit_forces.py

sinkhorn: transport.py
	$(PYTHON) sinkhorn.py

gaussian_process: covariance.py
	$(PYTHON) gaussian_process.py

graph_network: neighbours.py
	$(PYTHON) graph_network.py

waveform_inversion: acoustics.py
	$(PYTHON) waveform_inversion.py

channel_flow: lattice.py
	$(PYTHON) channel_flow.py

language_model: layers.py
	$(PYTHON) language_model.py

clean:
	rm -rf $(MODULES) $(RUNTIME)
