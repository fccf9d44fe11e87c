# The CPU provider's targets.
# The root Makefile includes this file, so paths start at the repository's root.

SANITIZED ?= .venv-sanitized
EMULATED ?= .venv-avx512
RACES ?= .venv-races
SWEEP ?= full
SEEDS ?= 0-19999

NATIVE_INPUTS := providers/cpu/pyproject.toml providers/cpu/CMakeLists.txt $(TOOLKIT_HEADERS) \
	$(PLATFORM_LAYER) $(shell find providers/cpu/native) $(if $(EMULATE_AVX512),$(wildcard providers/cpu/tests/emulated/*.h))

# Python is not built with ASan, so GCC's runtime is preloaded, and with it the C++ library whose
# exceptions it intercepts. ASan needs terabytes of address space, so it caps allocations itself.
# Its usual quarantine of freed memory would fail the tests that memory stays flat.
UNDER_SANITIZERS = \
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:max_allocation_size_mb=2048:quarantine_size_mb=16 \
	UBSAN_OPTIONS=print_stacktrace=1

# TSan cannot follow OpenBLAS's threads, nor a thread that starts after a fork, as the diagnostics
# channel's does. So both are turned off.
UNDER_THREAD_SANITIZER = \
	TSAN_OPTIONS=halt_on_error=1 OPENBLAS_NUM_THREADS=1 EPKIT_DIAGNOSTICS=0 \
	env LD_PRELOAD="$$($(CXX) -print-file-name=libtsan.so) $$($(CXX) -print-file-name=libstdc++.so)"

.PHONY: graphs sanitized-build sweep sanitize neon avx512 races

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

avx512: ## Run the kernel tests on the AVX-512 and AVX-VNNI loops, with their intrinsics emulated on AVX2
	$(MAKE) VENV=$(EMULATED) EMULATE_AVX512=ON build $(EMULATED)/.group-test
	EPKIT_CPU_ISA=avx512 EPKIT_CPU_BFLOAT16=instructions \
		$(EMULATED)/bin/pytest $(or $(ARGS),@providers/cpu/tests/kernel_tests.txt)
	EPKIT_CPU_ISA=avxvnni $(EMULATED)/bin/pytest $(or $(ARGS),@providers/cpu/tests/kernel_tests.txt)

races: ## Run the executor and its thread pool under ThreadSanitizer
	$(MAKE) VENV=$(RACES) SANITIZE=thread build $(RACES)/.group-test
	$(UNDER_THREAD_SANITIZER) $(RACES)/bin/python -m pytest --capture=sys \
		$(addprefix providers/cpu/tests/,test_concurrency.py test_many_cores.py) $(ARGS)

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
