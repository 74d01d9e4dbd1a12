PYTHON ?= python3
HAS_GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)
comma := ,

ifdef HAS_GPU
DEMO_EXTRAS := examples,cuda13
TEST_EXTRAS := notebooks,test,triton,cuda13
else
DEMO_EXTRAS := examples
TEST_EXTRAS := notebooks,test$(if $(filter Linux,$(shell uname)),$(comma)plugin$(comma)triton)
export JAX_PLATFORMS ?= cpu
endif

# Without a GPU the tests keep the CUDA plugin apart, since JAX complains of it at every start.
TEST_VENV := $(if $(HAS_GPU),.venv,.venv-test)
PYTEST := $(TEST_VENV)/bin/python -m pytest -q
# These need the card to themselves, so a whole run on a GPU does them apart.
ALONE := $(if $(ARGS),,$(if $(HAS_GPU),tests/gpu/test_huge.py))

.PHONY: demo test quick
demo: .venv/demo-installed
	.venv/bin/python examples/generate.py $(ARGS)

test: $(TEST_VENV)/test-installed
	$(PYTEST) --numprocesses auto --maxprocesses 8 --dist worksteal $(ALONE:%=--deselect %) $(ARGS)
ifneq ($(ALONE),)
	$(PYTEST) $(ALONE)
endif

quick: $(TEST_VENV)/test-installed
	$(PYTEST) --numprocesses auto --maxprocesses 8 --dist worksteal -m 'not gpu and not slow' \
	  -k 'not vmap' tests/kernels/test_mainloops.py tests/kernels/test_golden.py tests/test_layout.py \
	  tests/runtime/test_choice.py tests/runtime/test_errors.py

define install
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 12) or sys.exit("Needs Python 3.12 or later: pass PYTHON=python3.12")'
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable '.[$(1)]'
	touch $@
endef

.venv/demo-installed: pyproject.toml
	$(call install,$(DEMO_EXTRAS))

$(TEST_VENV)/test-installed: pyproject.toml
	$(call install,$(TEST_EXTRAS))
