# Every target sets up what it needs in .venv. To use an environment of your own instead, with the
# extras installed, name its interpreter: make test PYTHON=python

ifneq ($(shell uname -s),Linux)
$(error torchops_ds builds only on Linux. On Windows, work within WSL 2. On macOS, use a Linux container)
endif

VENV := .venv
INSTALLED_PYTHON := $(or $(PYTHON),$(shell command -v python3))
ifdef PYTHON
needs =
else
PYTHON := $(VENV)/bin/python
needs = $(foreach extra,$(1),$(VENV)/.installed-$(extra))
endif

# ninja, clang-format and torchrun live beside the interpreter.
export PATH := $(abspath $(dir $(shell command -v $(PYTHON) || echo $(PYTHON)))):$(PATH)
export PYTHONPATH := $(CURDIR)

NATIVE_SOURCES = $(shell find csrc tests benchmarks examples -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: build demo test test-slow lint format bench gpu-check dist clean
.NOTPARALLEL:

build: $(call needs,build)
	$(PYTHON) setup.py --quiet build_ext --inplace

demo: build $(call needs,examples)
	$(PYTHON) examples/finetune.py $(ARGS)

test: build $(call needs,test)
	$(PYTHON) -m pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

test-slow: build $(call needs,test)
	$(PYTHON) -m pytest -m slow $(ARGS)

bench: build $(call needs,bench)
	$(PYTHON) -m benchmarks $(ARGS)

# The wheel is built from the sdist. torch's libraries stay out of it: `import torch` loads them.
dist: $(call needs,dist)
	rm -rf dist build/unrepaired
	PYTHONPATH= $(PYTHON) -m build --no-isolation --skip-dependency-check --outdir build/unrepaired
	$(PYTHON) -m auditwheel repair --exclude 'libtorch*.so' --exclude 'libc10*.so' \
		--wheel-dir dist build/unrepaired/*.whl
	mv build/unrepaired/*.tar.gz dist

# The exception: it runs offline, with the torch that is installed.
gpu-check:
	PATH="$$(dirname "$$(command -v $(INSTALLED_PYTHON))"):$$PATH" $(INSTALLED_PYTHON) -m tests.cuda.gpu_check $(ARGS)

lint: build $(call needs,lint)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	lint-imports --no-cache
	clang-format --dry-run -Werror $(NATIVE_SOURCES)

format: $(call needs,lint)
	$(PYTHON) -m ruff check --fix-only .
	$(PYTHON) -m ruff format .
	clang-format -i $(NATIVE_SOURCES)

clean:
	rm -rf build dist *.egg-info torchops_ds/*.so torchops_ds/_build_info.json torchops_ds/meta

# Most of these packages' modules are never imported, so each is compiled when it first is.
unexport PYTHONDONTWRITEBYTECODE
$(VENV)/.installed-build: pyproject.toml
	python3 -m venv $(VENV)
	$(PYTHON) -m pip install --quiet --upgrade pip "setuptools>=77" ninja pybind11
	$(PYTHON) -m pip install --quiet --no-compile "torch>=2.11"
	$(PYTHON) -m build_support.toolkit | xargs -r $(PYTHON) -m pip install --quiet
	touch $@

# An editable install, so that pyproject.toml stays the one list of what each extra needs.
$(VENV)/.installed-%: $(VENV)/.installed-build
	$(PYTHON) -m pip install --quiet --no-compile --no-build-isolation --editable ".[$*]"
	touch $@
