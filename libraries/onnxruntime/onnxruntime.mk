# The targets of the bridges to onnxruntime.
# The root Makefile includes this file, so paths start at the repository's root.

# conda-forge's build of onnxruntime, with the headers that no wheel has. Tests look for it here.
ORT_CPP := build/onnxruntime-cpp

BRIDGE_INPUTS := $(addprefix libraries/onnxruntime/,pyproject.toml CMakeLists.txt) \
	$(shell find libraries/onnxruntime/native)

.PHONY: onnxruntime-cpp

onnxruntime-cpp: $(ORT_CPP)/.ready ## Fetch onnxruntime's headers and C library, for `make test` too

.PHONY: check-plugin bench-plugin

PLUGIN_TESTS := libraries/onnxruntime/tests/plugin libraries/onnxruntime/tests/plugin/slow/*.py

check-plugin: qnn onnxruntime-cpp $(VENV)/.group-test $(VENV)/.onnxruntime-1.24 $(PEERS)/.ready ## Run real models on providers inside onnxruntime 1.24 and the newest
	$(PEERS)/bin/python -m benchmarks.prepare minilm resnet50 piper
	$(BIN)/pytest $(PLUGIN_TESTS) $(ARGS)
	PYTHONPATH=$(abspath $(VENV))/onnxruntime-1.24 $(BIN)/pytest $(PLUGIN_TESTS) $(ARGS)

bench-plugin: build onnxruntime-cpp $(VENV)/.group-test $(PEERS)/.ready ## Time `cpu` inside onnxruntime: one call, and whole models
	$(PEERS)/bin/python -m benchmarks.prepare minilm resnet50 piper
	$(BIN)/python -m benchmarks.plugin_overhead $(ARGS)

$(VENV)/.onnxruntime-1.24: $(VENV)/.pip
	$(PIP) --no-deps --upgrade --target $(VENV)/onnxruntime-1.24 onnxruntime==1.24.1
	@touch $@

$(ORT_CPP)/.ready:
	micromamba create --yes --quiet --prefix $(abspath $(ORT_CPP)) --channel conda-forge \
		'onnxruntime-cpp=1.24.*=*cpu'
	@touch $@

$(VENV)/.bridges: $(BRIDGE_INPUTS) $(VENV)/.group-build
	$(PIP) --no-build-isolation --no-deps --editable ./libraries/onnxruntime \
		-C "build-dir=$(CURDIR)/build/onnxruntime$(SANITIZED_SUFFIX)" \
		-C cmake.define.EPKIT_WERROR=$(WERROR) -C cmake.define.EPKIT_SANITIZE=$(SANITIZE) \
		$(if $(SANITIZE),-C install.strip=false)
	@touch $@
