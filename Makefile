# Each target makes its own virtual environment. PYTHON must be 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
DEMO_VENV ?= .venv-demo
# ttnn needs an older NumPy than JAX does, and Python 3.10 or 3.12 on Linux.
TTNN_VENV ?= .venv-ttnn
TTNN_PYTHON ?= python3.12
WITH_TTNN = TESSELLA_TTNN_PYTHON=$(abspath $(TTNN_VENV))/bin/python
TORCH_VENV ?= .venv-torch
# What pip is given for PyTorch. Add the index of its CPU builds to save a download of CUDA.
TORCH ?= torch==2.13.0
# Extra requirements for pip, such as 'jax==0.10.*'.
PINS ?=
# The path of uv, which installs sooner than pip but does not read pip's settings.
UV ?=
# Extra options for pytest, such as --x64.
TEST_OPTIONS ?=
IN_PARALLEL = --numprocesses=auto --maxprocesses=4 --dist=worksteal $(TEST_OPTIONS)
PYTEST = $(VENV)/bin/pytest tests $(IN_PARALLEL)
TORCH_PYTEST = $(TORCH_VENV)/bin/pytest tests/pytorch tests/test_examples.py $(IN_PARALLEL)

# Bytecode is written on first import. Without it, every process spends seconds compiling JAX.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-extended test-both-jax test-xla test-ports test-torch test-slow test-lowest lint benchmark notebooks

demo: $(DEMO_VENV)/installed
	$(DEMO_VENV)/bin/tessella norm
	@echo
	$(DEMO_VENV)/bin/tessella norm --device bow --residual

test: $(VENV)/installed
	$(PYTEST) -m 'not extended and not slow and not ttnn and not torch'

test-extended: $(VENV)/installed
	$(PYTEST) -m 'extended and not slow and not torch'

test-both-jax: $(VENV)/installed
	$(PYTEST) -m 'both_jax and not slow'

test-xla: $(VENV)/installed
	TESSELLA_CPU_BACKEND=xla $(PYTEST) -m 'both_backends and not slow'

test-ports: $(VENV)/installed $(TTNN_VENV)/installed
	$(WITH_TTNN) $(PYTEST) -m 'ttnn and not slow'

test-torch: $(TORCH_VENV)/installed
	$(TORCH_PYTEST) -m 'torch and not slow'

test-slow: $(VENV)/installed $(TTNN_VENV)/installed $(TORCH_VENV)/installed
	$(WITH_TTNN) $(PYTEST) -m '(extended or slow or ttnn) and not torch'
	$(WITH_TTNN) $(TORCH_PYTEST) -m torch

# pip cannot choose the lowest versions.
test-lowest:
	$(MAKE) test VENV=.venv-lowest UV=$(or $(UV),uv) PINS=--resolution=lowest-direct

lint: $(VENV)/installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

benchmark: $(VENV)/installed $(TORCH_VENV)/installed
	$(TORCH_VENV)/bin/python benchmarks/norm_speed.py
	$(VENV)/bin/python benchmarks/profile_speed.py
	$(VENV)/bin/python benchmarks/models.py
	$(VENV)/bin/python benchmarks/port_speed.py
	$(VENV)/bin/python benchmarks/fused_kernels.py
	$(VENV)/bin/python benchmarks/tile_map_speed.py
	$(TORCH_VENV)/bin/python benchmarks/chip_values_speed.py
	$(VENV)/bin/python benchmarks/against_release.py
	$(TORCH_VENV)/bin/python benchmarks/interfaces.py
	$(TORCH_VENV)/bin/python benchmarks/hub_models.py
	$(VENV)/bin/python benchmarks/decode_speed.py
	$(VENV)/bin/python benchmarks/language_models.py
	$(VENV)/bin/python benchmarks/train_recipes.py

notebooks: $(TORCH_VENV)/installed
	PATH=$(abspath $(TORCH_VENV))/bin:$$PATH python notebooks/refresh.py notebooks/*.ipynb

PIP_INSTALL = $(@D)/bin/python -m pip install --disable-pip-version-check --no-compile --no-user
ifeq ($(UV),)
INSTALL = $(PIP_INSTALL)
else
INSTALL = $(UV) pip install --python $(@D)/bin/python
endif

define make_environment
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Tessella needs Python 3.11 or newer; run make PYTHON=/path/to/python")'
	$(PYTHON) -m venv $(if $(UV),--without-pip) $(@D)
	$(INSTALL) --quiet --editable '$(1)' $(PINS)
	@touch $@
endef

$(DEMO_VENV)/installed: pyproject.toml
	$(call make_environment,.[fast])

# Later versions open no mock card without Tenstorrent's compiler.
$(TTNN_VENV)/installed:
	$(TTNN_PYTHON) -m venv $(if $(UV),--without-pip) $(@D)
	$(INSTALL) --quiet ttnn==0.66.0
	@touch $@

# PyTorch comes by pip in any case, since pip's settings may name a CPU build.
$(TORCH_VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(PIP_INSTALL) --quiet --no-deps $(TORCH)
	$(INSTALL) --quiet --editable '.[dev,torch]' $(PINS)
	@touch $@

$(VENV)/installed: pyproject.toml
	$(call make_environment,.[dev])
