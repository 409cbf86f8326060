# Needs python3 (with venv), make and g++. Everything else is installed into the checkout on first use.

PYTHON ?= python3
JOBS ?= $(shell nproc)
PREFIX ?= /usr/local

# An environment is up to date when it holds a stamp named after the contents of its requirements. Unlike a file's
# time, that survives a switch of branches and lets several checkouts share one environment.
stamp = $(1)/.installed-$(firstword $(shell cat $(2) | cksum))
mark_installed = rm -f $(@D)/.installed-* && touch $@
install_conda_env = .venv-setup/bin/python scripts/install_conda_env.py

SETUP_ENV := $(call stamp,.venv-setup,requirements/setup.txt)
BUILD_ENV := $(call stamp,.deps,environment.yml)
RUNTIME_ENV := .venv/.has-runtime
TEST_ENV := $(call stamp,.venv,requirements/test.txt)
ORT116_ENV := $(call stamp,.venv-ort116,requirements/ort116.yml)
CLANG_ENV := $(call stamp,.venv-clang,requirements/clang.yml)
BENCH_ENV := $(call stamp,.venv-bench,requirements/bench.yml requirements/bench.txt)

CXX_FILES = $(shell find $(wildcard graph io passes tools python tests bench examples) -name '*.cc' -o -name '*.h')
build_target = .deps/bin/cmake --build build --parallel $(JOBS) --target

.PHONY: build python install wheel check-wheel demo test test-unit test-e2e soak fuzz sanitize
.PHONY: lint tidy format reference bench check-real clean
.NOTPARALLEL:

build: build/build.ninja
	$(build_target) ortopt

# The package, to import with PYTHONPATH=build/python.
python: build/.has-python
	$(build_target) ortopt_python

install: build
	.deps/bin/cmake --install build --prefix "$(PREFIX)"

wheel: $(SETUP_ENV) $(BUILD_ENV)
	.venv-setup/bin/python -m pip wheel --no-deps --wheel-dir dist .

# Too long for `make test`: it builds the library twice more.
check-wheel: wheel $(TEST_ENV)
	.venv/bin/python -m pytest tests/wheel

# The demo also installs the runtime that --verify loads, so that the next command works.
demo: build $(RUNTIME_ENV)
	build/bin/ortopt --pipeline configs/gpt2.json

test: test-unit test-e2e lint

test-unit: build/build.ninja $(RUNTIME_ENV)
	$(build_target) ortopt_tests
	build/bin/ortopt_tests

test-e2e: build python $(TEST_ENV) $(ORT116_ENV)
	.venv/bin/python -m pytest

# Too long for `make test`. ARGS=--help lists the options.
soak: build $(TEST_ENV) $(ORT116_ENV)
	.venv/bin/python -m tests.soak $(ARGS)
	.venv/bin/python -m tests.soak.check

# Too long for `make test`, as is the next. For one fuzzer only: make fuzz ARGS="model --minutes 5"
fuzz: build/address/build.ninja $(TEST_ENV)
	.deps/bin/cmake --build build/address --parallel $(JOBS) --target fuzzers
	.venv/bin/python -m tests.fuzz $(ARGS)

sanitize: build/address/build.ninja build/thread/build.ninja $(TEST_ENV) $(ORT116_ENV)
	.deps/bin/cmake --build build/address --parallel $(JOBS) --target ortopt_tests
	VIRTUAL_ENV=.venv build/address/bin/ortopt_tests
	.deps/bin/cmake --build build/thread --parallel $(JOBS) --target ortopt
	ORTOPT_BINARY=build/thread/bin/ortopt TSAN_OPTIONS=suppressions=$(CURDIR)/cmake/sanitize/races.txt \
	    .venv/bin/python -m pytest tests/e2e/test_threads.py

lint: $(TEST_ENV) tidy
	@.venv/bin/clang-format --dry-run --Werror $(CXX_FILES)
	.venv/bin/ruff format --check
	.venv/bin/ruff check
	.venv/bin/mypy

# For some files only: make tidy FILES="graph/a.cc io/b.cc"
# The fuzzers are not in this build, so they borrow the flags of a test, which lack those for ONNX.
FILES ?= $(filter-out examples/%,$(filter %.cc,$(CXX_FILES)))
tidy: build/.has-python $(TEST_ENV)
	@echo $(FILES) | xargs -n 1 -P $(JOBS) .venv/bin/clang-tidy -p build --quiet \
	    --extra-arg=-DONNX_ML=1 --extra-arg=-DONNX_NAMESPACE=onnx

format: $(TEST_ENV)
	@.venv/bin/clang-format -i $(CXX_FILES)
	.venv/bin/ruff check --quiet --fix-only
	.venv/bin/ruff format --quiet

# The files that derive from the passes' options.
reference: build
	build/bin/ortopt passes --markdown > docs/passes.md
	build/bin/ortopt passes --json > configs/pipeline.schema.json

# For some suites only: make bench ARGS="real nodes". ARGS=--help lists them.
bench: build python $(BENCH_ENV)
	$(build_target) warm_call
	PYTHONPATH=build/python .venv-bench/bin/python -m bench $(ARGS)

# Downloads published models and checks that their results give the same tokens and embeddings.
check-real: build $(BENCH_ENV)
	.venv-bench/bin/python -m pytest tests/real

clean:
	rm -rf build

build/build.ninja: $(BUILD_ENV)
	.deps/bin/cmake -S . -B build -G Ninja -DCMAKE_BUILD_TYPE=Release -DCMAKE_EXPORT_COMPILE_COMMANDS=ON \
	    -DCMAKE_PREFIX_PATH="$(CURDIR)/.deps" -DCMAKE_MAKE_PROGRAM="$(CURDIR)/.deps/bin/ninja" \
	    -DCMAKE_CXX_COMPILER_LAUNCHER="$(CURDIR)/.deps/bin/ccache" -DCMAKE_POSITION_INDEPENDENT_CODE=ON

build/address/build.ninja build/thread/build.ninja: $(BUILD_ENV) $(CLANG_ENV)
	.deps/bin/cmake -S . -B $(@D) -G Ninja -DORTOPT_SANITIZE=$(notdir $(@D)) \
	    -DCMAKE_CXX_COMPILER="$(CURDIR)/.venv-clang/bin/clang++" -DCMAKE_PREFIX_PATH="$(CURDIR)/.deps" \
	    -DCMAKE_MAKE_PROGRAM="$(CURDIR)/.deps/bin/ninja"

# Apart from the rule above, so that the command builds without Python's headers.
build/.has-python: | build/build.ninja $(TEST_ENV)
	.deps/bin/cmake build -DORTOPT_BUILD_PYTHON=ON -DPython_EXECUTABLE="$(CURDIR)/.venv/bin/python"
	@touch $@

$(SETUP_ENV):
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet -r requirements/setup.txt
	@$(mark_installed)

$(RUNTIME_ENV):
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet onnxruntime
	@touch $@

$(TEST_ENV): | $(RUNTIME_ENV)
	$(@D)/bin/python -m pip install --quiet -r requirements/test.txt
	@$(mark_installed)

$(BUILD_ENV): | $(SETUP_ENV)
	$(install_conda_env) environment.yml $(@D)
	@$(mark_installed)

$(ORT116_ENV): | $(SETUP_ENV)
	$(install_conda_env) requirements/ort116.yml $(@D)
	@$(mark_installed)

$(CLANG_ENV): | $(SETUP_ENV)
	$(install_conda_env) requirements/clang.yml $(@D)
	@$(mark_installed)

$(BENCH_ENV): | $(SETUP_ENV)
	$(install_conda_env) requirements/bench.yml $(@D)
	$(@D)/bin/python -m pip install --quiet -r requirements/bench.txt
	@$(mark_installed)
