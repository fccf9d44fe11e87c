# Needs Python 3.11 or newer, a C++20 compiler and make. docs/development.md has the details.

PYTHON ?= python3
VENV ?= .venv
PEERS ?= .venv-peers
SANITIZED ?= .venv-sanitized
EMULATED ?= .venv-avx512
RACES ?= .venv-races
WERROR ?= OFF
CUDA ?= cuda
SWEEP ?= full
SEEDS ?= 0-19999
ARGS ?=

BIN := $(abspath $(VENV))/bin
PIP := $(BIN)/python -m pip install --quiet
export PATH := $(BIN):$(PATH)
export ORT_DISABLE_TELEMETRY := 1
ifneq ($(shell command -v ccache),)
export CMAKE_CXX_COMPILER_LAUNCHER ?= ccache
endif

PURE_PACKAGES := core $(wildcard libraries/*) tools providers/reference
EXAMPLES := $(wildcard plugins_example/*)
NATIVE_INPUTS := providers/cpu/pyproject.toml providers/cpu/CMakeLists.txt \
	$(shell find providers/cpu/native) $(if $(EMULATE_AVX512),providers/cpu/tests/emulated/avx512.h)
CXX_SOURCES = $(shell git ls-files '*.cpp' '*.h' '*.hpp' '*.cu' '*.cuh')

# Python is not built with ASan, so GCC's runtime is preloaded, and with it the C++ library whose
# exceptions it intercepts. ASan needs terabytes of address space, so it caps allocations itself.
# Its usual quarantine of freed memory would fail the tests that memory stays flat.
UNDER_SANITIZERS = \
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:max_allocation_size_mb=2048:quarantine_size_mb=16 \
	UBSAN_OPTIONS=print_stacktrace=1

# TSan cannot follow OpenBLAS's threads, nor one that a forked child starts, as the channel's is.
UNDER_THREAD_SANITIZER = \
	TSAN_OPTIONS=halt_on_error=1 OPENBLAS_NUM_THREADS=1 EPKIT_DIAGNOSTICS=0 \
	env LD_PRELOAD="$$($(CXX) -print-file-name=libtsan.so) $$($(CXX) -print-file-name=libstdc++.so)"

.DELETE_ON_ERROR:
.NOTPARALLEL:
.PHONY: help build demo test lint format bench bench-start bench-diagnostics bench-shapes bench-growth
.PHONY: clients bench-clients
.PHONY: vitisai models-vitisai
.PHONY: qnn check-qnn models-qnn bench-qnn
.PHONY: models minilm fuzz graphs sanitize operators wheels install-check clean
.PHONY: sanitized-build sweep neon avx512
.PHONY: races soak cluster fuzz-parsers
.PHONY: cuda test-cuda cuda-conformance cuda-kernels cuda-gpu

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "make %-18s %s\n", $$1, $$2 }' Makefile

build: $(VENV)/.native ## Install every package, editable, into the virtual environment
	@# As an installed package has it, also where Python is told to write no bytecode.
	@$(BIN)/python -m compileall -q core/src libraries/*/src tools/src providers/*/src

demo: build ## Run a small model, and show where it ran
	$(BIN)/epkit demo

test: build $(VENV)/.group-test $(VENV)/.examples ## Run the tests
	$(BIN)/pytest $(ARGS)
	$(if $(ARGS),,$(BIN)/pytest providers/cuda/tests)

lint: build $(VENV)/.qnn $(VENV)/.group-test $(VENV)/.examples $(VENV)/.group-lint ## Check style, types and imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=providers/cuda/src:providers/vitisai/src $(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

format: $(VENV)/.group-lint ## Format the Python and C++ sources
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_SOURCES)

bench: build $(VENV)/.group-test $(PEERS)/.ready ## Time epkit beside onnxruntime and OpenVINO (ARGS=--help)
	$(BIN)/python -m benchmarks.run --peers-python $(PEERS)/bin/python $(ARGS)

bench-start: build $(VENV)/.group-test $(PEERS)/.ready ## Time whole processes that answer once (ARGS=--help)
	$(PEERS)/bin/python -m benchmarks.prepare
	$(BIN)/python -m benchmarks.start $(ARGS)

bench-shapes: build $(VENV)/.group-test $(PEERS)/.ready ## Measure what a never-seen input shape costs
	$(PEERS)/bin/python -m benchmarks.prepare
	$(BIN)/python -m benchmarks.new_shapes $(ARGS)

bench-growth: build ## Measure how session creation grows from 5,000 to 50,000 nodes
	$(BIN)/python -m benchmarks.growth $(ARGS)

bench-diagnostics: build $(VENV)/.group-test ## Measure what the idle channel and profiling cost
	$(BIN)/python -m benchmarks.prepare minilm
	$(BIN)/python -m benchmarks.diagnostics_overhead $(ARGS)

models: build $(VENV)/.group-test $(VENV)/.examples $(VENV)/.group-converters $(VENV)/.group-rewriters $(PEERS)/.ready ## Check real models
	$(PEERS)/bin/python -m benchmarks.prepare
	$(BIN)/pytest tests/real_models $(ARGS)

fuzz: build ## Run 5,000 damaged node cases under caps on memory and time (ARGS=--help)
	$(BIN)/python -m tests.fuzz $(ARGS)

fuzz-parsers: build ## Give damaged input to each of our parsers, under the same caps (ARGS=--help)
	$(BIN)/python -m tests.fuzz.parsers $(ARGS)

graphs: build $(VENV)/.group-test ## Put 20,000 generated graphs to the CPU provider, beside onnxruntime
	$(BIN)/epkit test cpu --seeds $(SEEDS) --oracle onnxruntime --save build/graphs $(ARGS)

sanitized-build:
	$(MAKE) VENV=$(SANITIZED) SANITIZE=address,undefined build $(SANITIZED)/.group-test

sweep: sanitized-build ## Run the kernels at real sizes under ASan and UBSan (SWEEP=sample for a few)
	EPKIT_SWEEP=$(SWEEP) $(UNDER_SANITIZERS) $(SANITIZED)/bin/python -m pytest --capture=sys \
		providers/cpu/tests/sweep $(ARGS)

sanitize: sanitized-build ## Run the damaged cases and the kernel tests under ASan and UBSan
	$(UNDER_SANITIZERS) $(SANITIZED)/bin/python -m tests.fuzz --memory 0 --seconds 60
	$(UNDER_SANITIZERS) $(SANITIZED)/bin/python -m pytest --capture=sys providers/cpu/tests $(ARGS)

neon: $(VENV)/.group-build ## Build the CPU provider for Arm, and run the kernel tests under qemu-user
	providers/cpu/tests/emulated/neon.sh $(ARGS)

avx512: ## Run the kernel tests on the AVX-512 loops, with their intrinsics emulated on AVX2
	$(MAKE) VENV=$(EMULATED) EMULATE_AVX512=ON build $(EMULATED)/.group-test
	EPKIT_CPU_ISA=avx512 $(EMULATED)/bin/pytest $(or $(ARGS),@providers/cpu/tests/kernel_tests.txt)

races: ## Run the executor and its thread pool under ThreadSanitizer
	$(MAKE) VENV=$(RACES) SANITIZE=thread build $(RACES)/.group-test
	$(UNDER_THREAD_SANITIZER) $(RACES)/bin/python -m pytest --capture=sys \
		providers/cpu/tests/test_concurrency.py $(ARGS)

soak: build $(VENV)/.group-test ## Look for wrong answers, deadlocks and leaks under long and mixed load
	$(BIN)/pytest tests/soak --capture=no --timeout=1800 --timeout-method=thread $(ARGS)

cluster: build $(VENV)/.group-test $(VENV)/.group-cluster ## Run the Ray example on a local cluster, killing parts of it
	$(BIN)/pytest tests/cluster $(ARGS)

minilm: build $(VENV)/.group-test $(VENV)/.examples $(VENV)/.group-rewriters ## Check MiniLM alone, which needs only a download
	$(BIN)/pytest tests/real_models/test_published.py tests/real_models/test_rewritten.py -k minilm $(ARGS)

clients: build $(VENV)/.group-test $(VENV)/.group-clients ## Check programs written for onnxruntime
	$(BIN)/pytest tests/clients $(ARGS)

bench-clients: build $(VENV)/.group-test $(VENV)/.group-clients ## Time those on both runtimes
	$(BIN)/python -m benchmarks.clients_speed $(ARGS)

qnn: build $(VENV)/.qnn-libraries ## Add the QNN provider and Qualcomm's libraries, for `make test` too

check-qnn: qnn $(VENV)/.group-test $(VENV)/.group-photographs ## Run the kit, MiniLM and ResNet-18 on QNN's simulator
	$(BIN)/pytest providers/qnn/tests/slow -k "not mobilenetv2 and not cpu_backend" $(ARGS)

models-qnn: qnn $(VENV)/.group-test $(VENV)/.group-photographs $(PEERS)/.ready ## The same, with MobileNetV2 and QNN's CPU backend
	$(PEERS)/bin/python -m benchmarks.prepare mobilenetv2
	$(BIN)/pytest providers/qnn/tests/slow $(ARGS)

bench-qnn: qnn $(VENV)/.group-test $(VENV)/.group-photographs $(PEERS)/.ready ## Compare with onnxruntime's QNN plugin
	$(PEERS)/bin/python -m benchmarks.prepare mobilenetv2
	$(BIN)/python -m benchmarks.qnn $(ARGS)

cuda: $(VENV)/.cuda ## Install the CUDA provider and NVRTC (CUDA=cuda12 for CUDA 12)

test-cuda: build cuda ## Test the CUDA provider, MiniLM included: on a GPU, or else on the stand-in
	$(BIN)/python -m benchmarks.prepare minilm
	$(BIN)/pytest providers/cuda/tests $(ARGS)

cuda-conformance: build cuda ## Put the whole conformance kit to the CUDA provider
	$(BIN)/python providers/cuda/tests/cuda_driver.py $(BIN)/epkit test cuda $(ARGS)

cuda-kernels: ## Compile the CUDA kernels with NVRTC 12.4, 12.9 and 13.0, for every architecture
	for version in 12.4 12.9 13.0; do \
		$(MAKE) VENV=.venv-nvrtc-$$version NVRTC=$$version cuda && \
		.venv-nvrtc-$$version/bin/python providers/cuda/tests/machine_code.py $(ARGS) || exit; \
	done

cuda-gpu: build cuda ## On a real GPU: run the tests and the kit, then time beside torch
	EPKIT_TEST_DRIVER=real $(MAKE) test-cuda cuda-conformance ARGS=
	$(PIP) --group peers
	$(BIN)/python -m benchmarks.gpu $(ARGS)

vitisai: build ## Add the Vitis AI provider, for `make test` too; it needs AMD's libraries
	$(PIP) --no-build-isolation --no-deps --editable ./providers/vitisai \
		-C "build-dir=$(CURDIR)/build/vitisai" -C cmake.define.EPKIT_WERROR=$(WERROR)

models-vitisai: vitisai $(VENV)/.group-test ## Check ResNet-18 and MobileNetV2 from Quark on the DPU emulator
	$(MAKE) VENV=.venv-quark .venv-quark/.group-quark
	PATH="$(CURDIR)/.venv-quark/bin:$$PATH" python -m providers.vitisai.tests.quark_models make build/quark
	$(BIN)/python -m providers.vitisai.tests.quark_models check build/quark

operators: build ## Write docs/operators.md
	$(BIN)/epkit test cpu --table docs/operators.md

wheels: $(VENV)/.pip ## Build every distribution into dist/
	EPKIT_RELEASE=1 $(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir dist \
		. $(addprefix ./,$(PURE_PACKAGES)) ./providers/cpu ./providers/cuda ./providers/qnn ./providers/vitisai

install-check: $(VENV)/.group-test ## Install the last commit with each extra, from wheels and from a git URL
	$(BIN)/pytest tests/installs $(ARGS)

clean: ## Remove the virtual environments and all that was built
	rm -rf $(VENV) $(PEERS) $(SANITIZED) $(EMULATED) $(RACES) .venv-nvrtc-* .venv-quark build dist

define create_venv
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Set PYTHON to 3.11 or newer.")'
	$(PYTHON) -m venv $(1)
	$(1)/bin/python -m pip install --quiet 'pip>=25.1'
endef

$(VENV)/.pip:
	$(call create_venv,$(VENV))
	@touch $@

$(VENV)/.group-%: pyproject.toml $(VENV)/.pip
	$(PIP) --group $*
	@touch $@

$(VENV)/.pure: $(PURE_PACKAGES:=/pyproject.toml) $(VENV)/.group-build
	$(PIP) --no-build-isolation $(addprefix --editable ./,$(PURE_PACKAGES))
	@touch $@

# OpenVINO comes without its dependencies, since one of them sends telemetry.
$(VENV)/.examples: $(EXAMPLES:=/pyproject.toml) $(wildcard plugins_example/*/native/*) $(VENV)/.pure
	$(PIP) --no-build-isolation $(addprefix --editable ./,$(EXAMPLES))
	$(PIP) --no-deps openvino
	@touch $@

# Only CUTLASS's headers are used, so its dependencies are not. NVRTC chooses one release of CUDA.
CUDA_12_PINS = $(patsubst %,'nvidia-cuda-%-cu12==$(NVRTC).*',cccl nvcc nvrtc runtime)
CUDA_PINS = $(if $(filter 12.%,$(NVRTC)),$(CUDA_12_PINS),$(NVRTC:%='nvidia-cuda-nvrtc==%.*'))
$(VENV)/.cuda: providers/cuda/pyproject.toml $(VENV)/.pure $(VENV)/.group-test $(VENV)/.group-cuda
	$(PIP) --no-deps nvidia-cutlass==4.2.0.0
	$(PIP) --no-build-isolation $(CUDA_PINS) \
		--editable "./providers/cuda[$(if $(filter 12.%,$(NVRTC)),cuda12,$(CUDA))]"
	@touch $@

# The build folder is kept, so only what changed is compiled again.
SANITIZED_SUFFIX = $(if $(SANITIZE),$(if $(filter thread,$(SANITIZE)),-races,-sanitized))
$(VENV)/.native: $(NATIVE_INPUTS) $(VENV)/.pure
	@echo "Compiling the CPU provider, which takes a few minutes the first time."
	$(PIP) --no-build-isolation --editable ./providers/cpu \
		-C "build-dir=$(CURDIR)/build/cpu$(SANITIZED_SUFFIX)$(if $(EMULATE_AVX512),-avx512)" \
		-C cmake.define.EPKIT_EMULATE_AVX512=$(or $(EMULATE_AVX512),OFF) \
		-C cmake.define.EPKIT_WERROR=$(WERROR) -C cmake.define.EPKIT_SANITIZE=$(SANITIZE) \
		$(if $(SANITIZE),-C install.strip=false)
	@touch $@

$(VENV)/.qnn: providers/qnn/pyproject.toml providers/qnn/CMakeLists.txt \
		$(wildcard providers/qnn/native/*) $(VENV)/.pure
	$(PIP) --no-build-isolation --no-deps --editable ./providers/qnn \
		-C "build-dir=$(CURDIR)/build/qnn" -C cmake.define.EPKIT_WERROR=$(WERROR)
	@touch $@

# Only the QNN libraries in these wheels are wanted. The CPU backend was last in 2.3.0.
$(VENV)/.qnn-libraries: $(VENV)/.qnn
ifeq ($(shell uname -sm),Linux x86_64)
	$(PIP) --no-deps 'onnxruntime-qnn==2.7.*'
	$(PIP) --no-deps --upgrade --target $(VENV)/qnn-cpu onnxruntime-qnn==2.3.0
else
	@echo "Qualcomm publishes its simulator only for x86-64, so the QNN tests will be skipped."
endif
	@touch $@

$(PEERS)/.ready: pyproject.toml
	$(call create_venv,$(PEERS))
	$(PEERS)/bin/python -m pip install --quiet --group peers
	$(PEERS)/bin/python -m pip install --quiet --no-deps openvino
	@touch $@
