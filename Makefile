PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

# With relative paths in ccache's keys, copies of the sources in other folders compile for free.
ifneq ($(shell command -v ccache),)
export CMAKE_CXX_COMPILER_LAUNCHER ?= ccache
export CCACHE_BASEDIR := $(CURDIR)
endif

# Hundreds of tests start Python, which would compile the package anew each time.
unexport PYTHONDONTWRITEBYTECODE

WORKERS ?= 2
export PYTEST_OPTIONS := --numprocesses=$(WORKERS) --dist=worksteal $(if $(CI),--rerun-failures)

CXX_FILES := $(shell find csrc src tests -name '*.cpp' -o -name '*.h')
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard csrc/*.cmake) \
	$(filter csrc/%,$(CXX_FILES)) $(shell find src -name __init__.py)

.PHONY: run tools build test test-slow test-sanitizers test-packages test-pythons test-gpu lint format docs
.PHONY: test-windows build-macos

# A short benchmark.
run: $(VENV)/.built
	$(BIN)/restride bench --quick

# The peers and checkers in .venv, and Restride there too.
tools: $(VENV)/.tools
build: $(VENV)/.built

# The everyday tests.
test: $(VENV)/.tools $(VENV)/.built
	$(BIN)/pytest $(PYTEST_OPTIONS) -m "not slow and not foreign"

# The rest: long runs, and the other architecture's kernels under qemu-user.
test-slow: $(VENV)/.tools $(VENV)/.built
	$(BIN)/pytest $(PYTEST_OPTIONS) -m "slow or foreign"

# The native code, built with Clang, under AddressSanitizer, UBSan and ThreadSanitizer.
test-sanitizers: $(VENV)/.tools $(VENV)/.built
	.ci/sanitize thread
	.ci/sanitize address

# An sdist, a wheel and a git URL, each installed in a clean environment.
test-packages: $(VENV)/.tools $(VENV)/.built
	.ci/packages

# On Python 3.14 with and without the GIL, and on 3.11 with each dependency at its lower bound.
PYTHONS ?= 3.14t 3.14 oldest
test-pythons: $(VENV)/.built
	.ci/pythons $(PYTHONS)

# The Windows wheel, built here and tested under Wine.
test-windows: $(VENV)/.built
	.ci/windows

# Both macOS wheels. They are compiled and linked, but nothing here can run them.
build-macos: $(VENV)/.built
	.ci/cross/wheel osx-arm64
	.ci/cross/wheel osx-64

# The build, the bench and the CUDA tests on NVIDIA GPUs, with no network and one summary.
test-gpu:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) tests/gpu_run $(GPU_OPTIONS)

lint: $(VENV)/.tools $(VENV)/.built
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

# The manual as a site, in build/site. A broken link or a malformed docstring fails.
docs: $(VENV)/.tools
	$(BIN)/zensical build --clean --strict

format: $(VENV)/.tools
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CXX_FILES)

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.tools: requirements-dev.txt | $(VENV)/pyvenv.cfg
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	# Apart from the rest, for the reason in tests/support/vision.py.
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(VENV)/apart torchvision==0.28.0
	touch $@

$(VENV)/.built: $(BUILD_INPUTS) | $(VENV)/pyvenv.cfg
	$(BIN)/pip install --quiet nanobind ninja cmake numpy scikit-build-core
	$(BIN)/pip install --no-build-isolation --config-settings=build-dir=build/editable --editable .
	touch $@
