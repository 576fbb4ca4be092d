PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
# torchft has wheels only up to Python 3.13, so its tests and the benchmarks use a second environment.
TORCHFT_VENV ?= build/venv-torchft
TORCHFT_PYTHON ?= $(if $(shell command -v micromamba),build/python-3.13/bin/python3.13,python3.13)
PACKAGES := checkpoint configs goodput launch recovery trainer
# Editors, mypy and import-linter need the packages under their installed names, so they get a tree of links.
LINKS := build/links

# Or every command that the tests and benchmarks start would compile everstep again.
unexport PYTHONDONTWRITEBYTECODE
BENCHMARKS := $(addprefix bench-,plot recovery faults chaos checkpoints steps scale cluster)

.PHONY: demo test test-unit test-torchft test-gpu test-slurm test-kubernetes soak lint s3-server distilgpt2 bench bench-gpu $(BENCHMARKS)

demo: $(VENV)/installed
	$(BIN)/everstep demo

# Four at a time keep two cores busy, because many tests wait for a timeout.
test: $(VENV)/installed
	$(BIN)/pytest -n 4 --dist worksteal $(ARGS)

test-unit: $(VENV)/installed
	$(BIN)/pytest -n 2 tests/unit $(ARGS)

test-torchft: $(TORCHFT_VENV)/installed
	$(TORCHFT_VENV)/bin/python -c 'import torchft'
	$(TORCHFT_VENV)/bin/pytest -n 4 --dist worksteal tests/integration/recovery/test_kills.py tests/integration/recovery/test_communicator.py \
		tests/integration/recovery/test_process_groups.py $(ARGS)

test-gpu: $(VENV)/installed
	EVERSTEP_TEST_GPU=1 $(BIN)/pytest -n 2 -m gpu -rs $(ARGS)

# As root, with Debian's slurmctld, slurmd, slurm-client, munge and iproute2.
test-slurm: $(VENV)/installed
	$(BIN)/pytest tests/system/test_slurm.py $(ARGS)

test-kubernetes: $(VENV)/installed build/kubernetes/bin/kube-apiserver
	$(BIN)/pytest tests/system/test_kubernetes.py $(ARGS)

build/kubernetes/bin/kube-apiserver:
	micromamba create --yes --quiet --prefix $(CURDIR)/build/kubernetes --channel conda-forge \
		etcd kubernetes-client 'kubernetes-server>=1.34'

soak: $(VENV)/installed
	$(BIN)/python tests/simulation/simulation.py 4000
	$(BIN)/pytest --capture=no -m soak tests/unit tests/simulation tests/integration tests/system/test_soak.py tests/system/test_soak_transient.py $(ARGS)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy $(addprefix -p everstep.,$(PACKAGES))
	PYTHONPATH=$(LINKS) $(BIN)/lint-imports --no-cache

# It rewrites the figures in the docs. One part alone only prints, unless you give RECORD=1.
bench: export RECORD = 1
bench: $(BENCHMARKS)

bench-scale: distilgpt2

$(BENCHMARKS) bench-gpu: bench-%: $(TORCHFT_VENV)/installed
	$(TORCHFT_VENV)/bin/python benchmarks/$*.py $(ARGS)

# SeaweedFS, for the tests of S3. Without it, they are skipped.
s3-server: build/s3/bin/weed

build/s3/bin/weed:
	micromamba create --yes --quiet --prefix $(CURDIR)/build/s3 --channel conda-forge seaweedfs

# For the tests of the Hugging Face examples. Without it, they are skipped.
distilgpt2: build/distilgpt2/downloaded

# Setups for Hub mirrors often set this timeout to years, which overflows in the HTTP client.
build/distilgpt2/downloaded: | $(VENV)/installed
	HF_HUB_ETAG_TIMEOUT=300 $(BIN)/hf download distilbert/distilgpt2 --local-dir $(@D) \
		config.json generation_config.json tokenizer.json tokenizer_config.json model.safetensors
	touch $@

build/python-3.13/bin/python3.13:
	micromamba create --yes --quiet --prefix $(CURDIR)/build/python-3.13 --channel conda-forge python=3.13

$(LINKS):
	mkdir -p $@/everstep
	for package in $(PACKAGES); do ln -sfn ../../../$$package $@/everstep/$$package; done

$(TORCHFT_VENV)/installed: override PYTHON = $(TORCHFT_PYTHON)
$(TORCHFT_VENV)/installed: | $(filter build/%,$(TORCHFT_PYTHON))

$(sort $(VENV)/installed $(TORCHFT_VENV)/installed): pyproject.toml constraints.txt | $(LINKS)
	test -e $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
