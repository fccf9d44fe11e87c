# The CUDA provider's targets.
# The root Makefile includes this file, so paths start at the repository's root.

CUDA ?= cuda
GPU_PYTHON ?= 3.12
GPU_BUNDLE := build/gpu-bundle
GPU_MACHINE := build/gpu-machine

.PHONY: cuda test-cuda cuda-conformance cuda-kernels bench-cuda-host cuda-gpu
.PHONY: gpu-bundle gpu-rehearsal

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

bench-cuda-host: build cuda ## Time the host's work for a token and for a new length, on the stand-in
	EPKIT_TEST_DRIVER=stand-in PYTHONPATH=.:providers/cpu/tests $(BIN)/python providers/cuda/tests/host_time.py

cuda-gpu: build cuda ## On a real GPU: run the tests and the kit, then time beside torch
	EPKIT_TEST_DRIVER=real $(MAKE) test-cuda cuda-conformance ARGS=
	$(PIP) --group peers
	$(BIN)/python -m benchmarks.gpu $(ARGS)

gpu-bundle: $(VENV)/.group-wheels ## Write build/gpu-bundle, which does the same on a machine without a network
	rm -rf $(GPU_BUNDLE)
	$(MAKE) wheels WHEEL_TARGETS=linux WHEEL_PYTHONS=$(GPU_PYTHON) WHEELS=$(GPU_BUNDLE)/wheels
	@# Some of the tests use this example.
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir $(GPU_BUNDLE)/wheels plugins_example/primitive_provider
	$(BIN)/python providers/cuda/bundle/write.py $(GPU_BUNDLE) $(GPU_PYTHON)

# On a copy, so that the bundle stays small.
gpu-rehearsal: gpu-bundle $(GPU_MACHINE)/.ready-$(GPU_PYTHON) ## Run that bundle on the stand-in, cut off from the network
	rm -rf build/gpu-rehearsal
	cp -r $(GPU_BUNDLE) build/gpu-rehearsal
	unshare --net --map-root-user $(GPU_MACHINE)/bin/python build/gpu-rehearsal/run.py --rehearse $(ARGS)

# What such a machine has: torch with its CUDA packages, the test tools, and too old an onnx.
$(GPU_MACHINE)/.ready-%:
	rm -rf $(GPU_MACHINE)
	micromamba create --yes --quiet --prefix $(abspath $(GPU_MACHINE)) --channel conda-forge \
		python=$* pip 'pytorch=2.10=cpu_generic*'
	$(GPU_MACHINE)/bin/python -m pip install --quiet --group gpu-machine
	@touch $@

# Only CUTLASS's headers are needed, so it is installed without its dependencies.
# Set NVRTC to a version, such as 12.4, to pin that release of CUDA.
CUDA_12_PINS = $(patsubst %,'nvidia-cuda-%-cu12==$(NVRTC).*',cccl nvcc nvrtc runtime)
CUDA_PINS = $(if $(filter 12.%,$(NVRTC)),$(CUDA_12_PINS),$(NVRTC:%='nvidia-cuda-nvrtc==%.*'))
$(VENV)/.cuda: providers/cuda/pyproject.toml $(VENV)/.pure $(VENV)/.group-test $(VENV)/.group-cuda
	$(PIP) --no-deps nvidia-cutlass==4.2.0.0
	$(PIP) --no-build-isolation $(CUDA_PINS) \
		--editable "./providers/cuda[$(if $(filter 12.%,$(NVRTC)),cuda12,$(CUDA))]"
	@touch $@
