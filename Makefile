PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL = pip install --quiet --disable-pip-version-check $(PIP_FLAGS)
STUDY ?= leaves cats_dogs flowers flower_color
PEERS ?= .venv-peers

.PHONY: demo test test-all lint reproduce bench

# Six runs on scikit-learn's digits, their table and their curves.
demo: $(VENV)/.core
	$(BIN)/fieldguide train -m experiment=demo model=mlp,cnn seed=0,1,2

test: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 -m "not slow"

# Also the tests that start clusters, a browser and many processes.
test-all: $(VENV)/.dev
	$(BIN)/pytest -q -n 2

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Stopped at any point, it goes on from there. ARGS takes overrides, such as a launcher.
reproduce: $(foreach study,$(STUDY),$(addsuffix -$(study),published scratch default best))

leaves := leaves/cnn,leaves/cnn_augmented
cats_dogs := cats_dogs/cnn,cats_dogs/cnn_augmented,cats_dogs/cnn_scaled,cats_dogs/mobilenet
flowers := flowers/cnn
flower_color := flower_color/mlp,flower_color/cnn,flower_color/cnn_augmented
protocol = $(if $(filter flower_color,$*),data.folds=10,$(SEEDS))
SEEDS := seed=0,1,2

published-%: $(VENV)/.core
	$(call study,published,experiment=$($*) $(protocol))

scratch-%: $(VENV)/.core
	$(call study,scratch,experiment=$*/scratch $(protocol))

best-%: $(VENV)/.core
	$(call study,best,experiment=$*/best data.folds=5)

default-%: $(VENV)/.core
	$(call study,default,data=$* data.folds=5)

# Runs the sweep $(2) and saves its tables under the name $(1).
define study
	$(BIN)/fieldguide train -m $(2) out=runs/$*/$(1) $(ARGS)
	$(BIN)/fieldguide table runs/$*/$(1) --out experiments/$*/results/$(1).md
	$(BIN)/fieldguide table runs/$*/$(1) --out experiments/$*/results/$(1).tex
	$(BIN)/fieldguide table runs/$*/$(1) --per-run --out experiments/$*/results/$(1)_runs.csv
endef

# OPTIONS go to the two contests, as in OPTIONS="--device cuda".
bench: $(VENV)/.dev $(PEERS)/.ready
	$(BIN)/python experiments/benchmarks/epochs.py --peers $(PEERS)/bin/python $(OPTIONS)
	$(BIN)/python experiments/benchmarks/commands.py --peers $(PEERS)/bin/python $(OPTIONS)
	$(BIN)/python experiments/benchmarks/measures.py
	$(BIN)/python experiments/benchmarks/kernels.py
	$(BIN)/python experiments/benchmarks/lime_speed.py
	$(BIN)/python experiments/benchmarks/width.py

$(PEERS)/.ready:
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/$(INSTALL) keras tensorflow-cpu fastai timm
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/pip
	$(BIN)/$(INSTALL) -e .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/$(INSTALL) -e ".[dev]"
	touch $@ $(VENV)/.core
