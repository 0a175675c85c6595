# Each target does its own set-up, and says what it installs. To use a LibTorch of your own, pass
# LIBTORCH=<its folder>. TORCH=<version> installs that torch into .venv. With neither, the torch of
# .venv or of `python3` is used, and one is installed if there is none.

VENV ?= .venv
BUILD ?= build/release
CLANG ?= clang++-19
FUZZ_SECONDS ?= 600
JOBS ?= $(shell nproc)

export TORCH VENV LIBTORCH PYTHON3
export HALFWATCH_BUILD := $(abspath $(BUILD))
SETUP := cmake/setup.sh
PYTHON := $(VENV)/bin/python
# Two files at a time. Idle OpenMP threads must not spin on the other one's core.
PYTEST := OMP_WAIT_POLICY=passive $(PYTHON) -m pytest -q -n 2 --dist loadfile
T5 := build/t5
# A package is for the torch that compiled it.
PACKAGES := $(BUILD)/packages
# For the scripts among the tests.
SCRIPT := PYTHONPATH=examples:tests/support $(PYTHON)
export PATH := $(abspath $(VENV))/bin:$(PATH)

# $(call configure,preset,folder,options)
configure = torch=$$($(SETUP) torch) && cmake --preset $(1) -B $(2) -DLibTorch_ROOT="$$torch" \
	--log-level=WARNING $(3) $(CMAKE_ARGS)
build = cmake --build $(BUILD) -j $(JOBS) $(if $(1),--target $(1))
# Makes that target with one line of progress.
quietly = @cmake/quietly.sh build/$@.log $(MAKE) $(1)

.PHONY: demo demo-t5 demo-package build-demo build-package test test-cpp test-oldest python bench opinfo planted random-programs zoo \
	models stock-scripts large-layer packages repairs fine-tunes rescaling onnx-files docs lint format asan tsan fuzz package-check gpu-deps gpu-check configure clean
.NOTPARALLEL:

demo: ## A small encoder, broken in fp16 and mended
	$(call quietly,build-demo)
	@$(BUILD)-demo/bin/demo

demo-t5: ## The real t5-small encoder
	$(call quietly,python)
	@$(PYTHON) examples/t5.py build/t5.html

demo-package: ## The flan-t5-small encoder, from its export to a C++ test of the compiled package
	$(call quietly,build-package)
	@$(BUILD)/bin/package_test $(PACKAGES)

build-demo:
	@$(call configure,demo,$(BUILD)-demo)
	cmake --build $(BUILD)-demo -j $(JOBS) --target demo

build-package: python
	$(call build,package_test)
	$(PYTHON) examples/export_package.py $(PACKAGES)

test: test-cpp ## Every test that needs no GPU; the others are reported as skipped
	@if $(SETUP) has-python; then \
		$(MAKE) --no-print-directory python && $(SETUP) pip test && $(SETUP) promtool && $(PYTEST); \
	else echo "SKIPPED: the Python tests, since this LibTorch is not a Python package"; fi

test-oldest: ## The same on the oldest torch that is supported, and with PYTHON3=python3.10 on the oldest Python
	$(MAKE) test TORCH=2.11.0 VENV=.venv-oldest BUILD=build/oldest

test-cpp: configure
	$(call build)
	ctest --test-dir $(BUILD) --output-on-failure --no-tests=error

python: ## The Python package and the command, with transformers, in .venv
	@$(SETUP) has-python || { echo "The binding needs torch as a Python package"; exit 1; }
	@$(SETUP) pip python
	@$(SETUP) python-headers
	@$(call configure,release,$(BUILD),-DHALFWATCH_BUILD_PYTHON=ON -DPython_EXECUTABLE=$(abspath $(PYTHON)))
	$(call build,halfwatch_python halfwatch_cli)
	@$(SETUP) install $(BUILD)

bench: python
	$(call build,halfwatch_bench)
	$(SCRIPT) bench/script_t5.py $(T5)
	$(SCRIPT) bench/export_packages.py $(PACKAGES)
	HALFWATCH_T5=$(T5) HALFWATCH_PACKAGES=$(PACKAGES) $(BUILD)/bin/halfwatch_bench
	$(PYTHON) bench/workloads_bench.py
	$(PYTHON) bench/python_bench.py
	$(PYTHON) bench/suspects_bench.py
	$(PYTHON) bench/sizes_bench.py
	$(PYTHON) bench/growth_bench.py
	@$(SETUP) pip test
	$(PYTHON) bench/onnx_bench.py
	$(PYTHON) bench/sampling_bench.py

opinfo: python ## All of PyTorch's op database under a watch
	@$(SETUP) pip test
	$(PYTHON) -m pytest -q tests/properties/test_opinfo.py tests/properties/test_op_models.py --all-ops

planted: python ## Range faults around every op of that database, against float64
	@$(SETUP) pip test
	for seed in 1 2 3; do $(SCRIPT) tests/properties/planted.py --samples 8 --seed $$seed || exit 1; done

random-programs: python ## Random fp16 programs against a float64 oracle
	for seed in 1 2; do $(SCRIPT) tests/properties/random_programs.py $$seed 20000; done

zoo: python ## Every transformers architecture, shrunken, against fp32
	$(SCRIPT) tests/properties/zoo.py

models: python ## The table of pretrained models in docs/limits.md
	$(SCRIPT) tests/slow/table.py

stock-scripts: python ## Unchanged scripts of five libraries, in fp32, bf16 and fp16
	@$(SETUP) pip test stock
	$(SCRIPT) tests/slow/stock_scripts.py

large-layer: python ## A Llama layer at 7B width with 4,096 tokens; needs 16 GB
	$(SCRIPT) tests/slow/large_layer.py

packages: python ## A pretrained BERT, decoder and ResNet as AOTInductor packages
	@$(SETUP) pip test
	$(PYTHON) -m pytest -q tests/python/torch_private/test_packages.py --real-models -k planted

repairs: python ## Pretrained models, repaired as TorchScript, a package, ONNX and eager modules
	@$(SETUP) pip test stock
	$(call build,shipped)
	$(SCRIPT) tests/slow/repairs.py build/repairs $(BUILD)/bin/shipped
	$(SCRIPT) tests/slow/eager_repairs.py build/repairs

fine-tunes: python ## distilgpt2 under both trainers, healthy and with a module that is made to grow
	@$(SETUP) pip test
	$(SCRIPT) tests/slow/fine_tunes.py

rescaling: python ## T5 encoders, a decoder step and a VAE, all in fp16 beside their fp32 repairs
	@$(SETUP) pip test stock
	$(SCRIPT) tests/slow/rescaling.py build/repairs

onnx-files: python ## ONNX's node tests, and published files repaired beside the converter and AutoCast
	@$(SETUP) pip test
	$(SCRIPT) tests/support/node_cases.py
	$(SCRIPT) tests/slow/onnx_files.py build/repairs $(MODELOPT)

package-check: demo python ## The demo, install, FetchContent, wheel and pip, from the committed tree
	@$(SETUP) pip test
	$(PYTHON) -m pytest -q tests/slow/packaging_check.py

asan tsan:
	@$(call configure,$@,build/$@)
	cmake --build --preset $@ -j $(JOBS)
	ctest --preset $@ -j $(JOBS)

fuzz: ## Every parser under libFuzzer and AddressSanitizer
	@$(SETUP) system clang-19 libclang-rt-19-dev
	@$(call configure,fuzz,build/fuzz,-DCMAKE_CXX_COMPILER=$(CLANG))
	cmake --build build/fuzz -j $(JOBS) --target halfwatch_fuzzer
	mkdir -p build/fuzz/corpus
	cd build/fuzz && ASAN_OPTIONS=detect_leaks=0 bin/halfwatch_fuzzer corpus -max_total_time=$(FUZZ_SECONDS) -timeout=10

docs: ## The manual with its API reference, in build/docs/html
	@$(SETUP) system doxygen
	@command -v doxygen >/dev/null || { echo "The API reference needs Doxygen: install doxygen"; exit 1; }
	@$(SETUP) tools docs
	mkdir -p build/docs
	doxygen docs/Doxyfile
	$(PYTHON) -m sphinx --quiet --fail-on-warning --fresh-env -d build/docs/doctrees docs build/docs/html
	@echo "halfwatch: the manual is at build/docs/html/index.html"

lint: python
	@$(SETUP) pip lint test
	.ci/lint $(BUILD)

format:
	@$(SETUP) tools lint
	.ci/lint --fix

gpu-deps: ## Local copies of the small libraries, for a GPU machine with no network
	cuda/check.sh --download

gpu-check: ## Tests, compute-sanitizer and benchmarks on a GPU, with the torch of python3
	cuda/check.sh

configure:
	@$(SETUP) system prometheus-cpp-dev
	@$(call configure,release,$(BUILD))

clean:
	rm -rf build
