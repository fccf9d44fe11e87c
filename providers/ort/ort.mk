# The targets of the provider `ort`.
# The root Makefile includes this file, so paths start at the repository's root.

LAVAPIPE ?= $(VENV)/lavapipe

.PHONY: check-ort webgpu bench-ort

check-ort: build $(VENV)/.group-test ## Run the kit on onnxruntime's CPU provider, and a model of over 2 GB
	$(BIN)/epkit test ort
	$(BIN)/pytest providers/ort/tests/slow -k "not webgpu" $(ARGS)

webgpu: build $(VENV)/.group-test $(VENV)/.webgpu ## Run MiniLM on onnxruntime's WebGPU plugin, over Mesa's lavapipe
	$(BIN)/python -m benchmarks.prepare minilm
	LD_LIBRARY_PATH=$(abspath $(LAVAPIPE))/lib ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1 \
		VK_DRIVER_FILES=$(abspath $(LAVAPIPE))/share/vulkan/icd.d \
		PYTHONPATH=$(abspath $(VENV))/webgpu $(BIN)/pytest providers/ort/tests/slow -k webgpu $(ARGS)

bench-ort: build $(VENV)/.group-test $(PEERS)/.ready ## Time whole models through `ort` beside onnxruntime alone
	$(PEERS)/bin/python -m benchmarks.prepare mlp minilm resnet50
	$(BIN)/python -m benchmarks.ort_overhead $(ARGS)

# The plugin stays off the path, where every other test would find it. Debian 12's Mesa is too old.
$(VENV)/.webgpu: $(VENV)/.pip
	$(PIP) --no-deps --upgrade --target $(VENV)/webgpu onnxruntime-ep-webgpu
	micromamba create --yes --quiet --prefix $(abspath $(LAVAPIPE)) --channel conda-forge \
		mesa-lavapipe libvulkan-loader
	@touch $@
