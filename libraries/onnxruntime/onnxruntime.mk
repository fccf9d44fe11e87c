# The targets of the bridges to onnxruntime.
# The root Makefile includes this file, so paths start at the repository's root.

# conda-forge's build of onnxruntime, with the headers that no wheel has. Tests look for it here.
ORT_CPP := build/onnxruntime-cpp

BRIDGE_INPUTS := $(addprefix libraries/onnxruntime/,pyproject.toml CMakeLists.txt epkitConfig.cmake) \
	$(PLATFORM_LAYER) \
	$(shell find $(addprefix libraries/onnxruntime/,include native src/epkit_onnxruntime/on-path) \
		-name __pycache__ -prune -o -type f -print)

.PHONY: onnxruntime-cpp

onnxruntime-cpp: $(ORT_CPP)/.ready ## Fetch onnxruntime's headers and C library, for `make test` too

# In CI the tests that need them fail rather than skip.
test: $(if $(filter true,$(CI)),onnxruntime-cpp)

.PHONY: check-plugin bench-plugin

PLUGIN_TESTS := $(addprefix libraries/onnxruntime/tests/plugin/,test_*.py slow/test_*.py)

check-plugin: qnn onnxruntime-cpp $(VENV)/.group-test $(VENV)/.onnxruntime-1.24 $(PEERS)/.ready ## Run real models on providers inside onnxruntime 1.24 and the newest
	$(PEERS)/bin/python -m benchmarks.prepare minilm resnet50 piper
	$(BIN)/pytest $(PLUGIN_TESTS) $(ARGS)
	PYTHONPATH=$(abspath $(VENV))/onnxruntime-1.24 $(BIN)/pytest $(PLUGIN_TESTS) $(ARGS)

bench-plugin: build onnxruntime-cpp $(VENV)/.group-test $(PEERS)/.ready ## Time `cpu` inside onnxruntime: one call, and whole models
	$(PEERS)/bin/python -m benchmarks.prepare minilm resnet50 piper
	$(BIN)/python -m benchmarks.plugin_overhead $(ARGS)

.PHONY: native-clients bench-c-api sanitize-bridges

NATIVE_CLIENTS := build/native-clients

native-clients: build onnxruntime-cpp $(VENV)/.group-test $(NATIVE_CLIENTS)/.ready $(PEERS)/.llm-builders ## Check onnxruntime-genai, sherpa-onnx, Node and a C++ program on libonnxruntime
	$(PEERS)/bin/python -m benchmarks.prepare minilm piper
	$(PEERS)/bin/python -m benchmarks.llm.models tiny smollm2-int4
	$(BIN)/pytest $(addprefix libraries/onnxruntime/tests/c_api/,test_c_api_programs.py slow/*.py) $(ARGS)

bench-c-api: build onnxruntime-cpp $(VENV)/.group-test $(NATIVE_CLIENTS)/.ready $(PEERS)/.llm-builders ## Time libonnxruntime beside onnxruntime's: one call, and genai's decoding
	$(PEERS)/bin/python -m benchmarks.llm.models smollm2-int4
	$(BIN)/python -m benchmarks.c_api_speed $(ARGS)

# Only this target sanitizes the bridges, so that `make sweep` does not wait for it.
sanitize: sanitize-bridges
sanitize-bridges: sanitized-build onnxruntime-cpp ## Run the tests of both bridges under ASan and UBSan
	$(SANITIZED)/bin/python -m pip install --quiet $(INSTALL_BRIDGES) -C install.strip=false \
		-C "build-dir=$(CURDIR)/build/onnxruntime-sanitized" -C cmake.define.EPKIT_SANITIZE=address,undefined
	@# conda-forge's onnxruntime needs the newer C++ library that comes with it.
	$(UNDER_SANITIZERS) \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $(abspath $(ORT_CPP))/lib/libstdc++.so.6" \
		$(SANITIZED)/bin/python -m pytest --capture=sys libraries/onnxruntime/tests

# Apart from the virtual environment, where every other test would find them.
$(NATIVE_CLIENTS)/.ready: | $(VENV)/.pip
	$(PIP) --no-deps --upgrade --target $(NATIVE_CLIENTS) \
		'onnxruntime-genai==0.18.*' 'sherpa-onnx-bin==2.0.*' 'sherpa-onnx-core==2.0.*'
	npm install --silent --ignore-scripts --prefix $(NATIVE_CLIENTS) onnxruntime-node@1.31
	@touch $@

$(VENV)/.onnxruntime-1.24: $(VENV)/.pip
	$(PIP) --no-deps --upgrade --target $(VENV)/onnxruntime-1.24 onnxruntime==1.24.1
	@touch $@

$(ORT_CPP)/.ready:
	micromamba create --yes --quiet --prefix $(abspath $(ORT_CPP)) --channel conda-forge \
		'onnxruntime-cpp=1.24.*=*cpu'
	@touch $@

INSTALL_BRIDGES = --no-build-isolation --no-deps --editable ./libraries/onnxruntime \
	-C cmake.define.EPKIT_WERROR=$(WERROR)

$(VENV)/.bridges: $(BRIDGE_INPUTS) $(VENV)/.group-build
	$(PIP) $(INSTALL_BRIDGES) -C "build-dir=$(CURDIR)/build/onnxruntime"
	@touch $@
