# Needs Python 3.11 or newer, a C++20 compiler and make. docs/development.md has the details.
# A provider's own targets are beside it, in providers/NAME/NAME.mk.

PYTHON ?= python3
VENV ?= .venv
PEERS ?= .venv-peers
WERROR ?= OFF
ARGS ?=
REPEAT ?= 5

BIN := $(abspath $(VENV))/bin
PIP := $(BIN)/python -m pip install --quiet
export PATH := $(BIN):$(PATH)
export ORT_DISABLE_TELEMETRY := 1
ifneq ($(shell command -v ccache),)
export CMAKE_CXX_COMPILER_LAUNCHER ?= ccache
endif

PURE_PACKAGES := core $(addprefix libraries/,diagnostics etw graph toolkit) tools providers/reference providers/ort
ON_WINDOWS := core/src libraries/*/src tools/src $(patsubst %,providers/%/src,cpu cuda ort qnn reference)
EXAMPLES := $(wildcard plugins_example/*)
TOOLKIT_HEADERS := $(wildcard libraries/toolkit/src/epkit_toolkit/include/epkit/*)
PLATFORM_LAYER := $(wildcard native/platform/*)
CXX_SOURCES = $(shell git ls-files '*.cpp' '*.h' '*.hpp' '*.cu' '*.cuh')

.DELETE_ON_ERROR:
.NOTPARALLEL:
.PHONY: help build demo test lint format bench bench-start bench-diagnostics bench-shapes bench-growth
.PHONY: clients bench-clients models minilm fuzz fuzz-parsers planted-bugs soak cluster
.PHONY: bench-serving figures language-models bench-llm bench-placement bench-primitives bench-static
.PHONY: operators install-check clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "make %-18s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

build: $(VENV)/.native $(VENV)/.bridges ## Install every package, editable, into the virtual environment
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
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/windows $(ON_WINDOWS)
	PYTHONPATH=providers/cuda/src:providers/vitisai/src $(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

format: $(VENV)/.group-lint ## Format the Python and C++ sources
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_SOURCES)

bench: build $(VENV)/.group-test $(PEERS)/.optimum ## Time epkit beside onnxruntime and OpenVINO (ARGS=--help)
	$(BIN)/python -m benchmarks.run --peers-python $(PEERS)/bin/python $(ARGS)

figures: build $(VENV)/.group-test ## Write the result in docs/figures.json into the README and the docs
	$(BIN)/python -m benchmarks.publish

bench-serving: build $(VENV)/.group-test $(PEERS)/.ready ## Measure requests a second with 1, 4 and 16 callers (ARGS=--help)
	$(PEERS)/bin/python -m benchmarks.prepare minilm minilm-int8 resnet50 resnet50-int8 mobilenetv2
	$(BIN)/python -m benchmarks.serving --peers-python $(PEERS)/bin/python $(ARGS)

bench-start: build $(VENV)/.group-test $(PEERS)/.optimum ## Time whole processes that answer once (ARGS=--help)
	$(PEERS)/bin/python -m benchmarks.prepare
	$(BIN)/python -m benchmarks.start $(ARGS)

bench-shapes: build $(VENV)/.group-test $(PEERS)/.optimum ## Measure what a never-seen input shape costs
	$(PEERS)/bin/python -m benchmarks.prepare
	$(BIN)/python -m benchmarks.new_shapes $(ARGS)

bench-static: build $(VENV)/.group-test $(PEERS)/.ready ## Measure what a further length costs on static shapes (ARGS=--help)
	$(PEERS)/bin/python -m benchmarks.prepare distilgpt2 minilm
	$(BIN)/python -m benchmarks.static_shapes $(ARGS)

bench-growth: build ## Measure how session creation grows from 5,000 to 50,000 nodes
	$(BIN)/python -m benchmarks.growth $(ARGS)

bench-placement: build $(VENV)/.group-test $(PEERS)/.ready ## Measure what the policy "fastest" gains
	$(PEERS)/bin/python -m benchmarks.prepare mobilenetv2
	$(BIN)/python -m benchmarks.placement

bench-primitives: build $(VENV)/.group-test $(VENV)/.examples $(PEERS)/.llm-builders ## Measure real models on the primitives alone
	$(PEERS)/bin/python -m benchmarks.prepare minilm vit resnet50 resnet50-int8 mobilenetv2
	$(PEERS)/bin/python -m benchmarks.llm.models smollm2-int4 smollm2-fp32
	$(BIN)/python -m benchmarks.primitives $(ARGS)

bench-diagnostics: build $(VENV)/.group-test ## Measure what the idle channel and profiling cost
	$(BIN)/python -m benchmarks.prepare minilm
	$(BIN)/python -m benchmarks.diagnostics_overhead $(ARGS)

models: build $(VENV)/.group-test $(VENV)/.examples $(VENV)/.group-converters $(VENV)/.group-rewriters $(PEERS)/.llm-builders ## Check real models
	$(PEERS)/bin/python -m benchmarks.prepare
	$(PEERS)/bin/python -m benchmarks.llm.models smollm2-int4 smollm2-fp32
	$(BIN)/pytest tests/real_models $(ARGS)

fuzz: build ## Run 5,000 damaged node cases under caps on memory and time (ARGS=--help)
	$(BIN)/python -m tests.fuzz $(ARGS)

fuzz-parsers: build ## Give damaged input to each of our parsers, under the same caps (ARGS=--help)
	$(BIN)/python -m tests.fuzz.parsers $(ARGS)

planted-bugs: build $(VENV)/.group-test ## Repeat the conformance kit's test against planted bugs (REPEAT=5)
	for run in $$(seq $(REPEAT)); do $(BIN)/pytest -q tools/tests/test_planted_bugs.py || exit; done
	$(BIN)/pytest tools/tests/slow $(ARGS)

soak: build $(VENV)/.group-test ## Look for wrong answers, deadlocks and leaks under long and mixed load
	$(BIN)/pytest tests/soak --capture=no --timeout=1800 --timeout-method=thread $(ARGS)

cluster: build $(VENV)/.group-test $(VENV)/.group-cluster ## Run the Ray example on a local cluster, killing parts of it
	$(BIN)/pytest tests/cluster $(ARGS)

minilm: build $(VENV)/.group-test $(VENV)/.examples $(VENV)/.group-rewriters ## Check MiniLM alone, which needs only a download
	$(BIN)/pytest $(patsubst %,tests/real_models/test_%.py,published rewritten primitives) -k minilm $(ARGS)

CLIENTS = build $(VENV)/.group-test $(VENV)/.group-clients $(VENV)/.torch-clients $(PEERS)/.ready
WITH_TORCH = TORCH_CLIENTS_PATH=$(abspath $(VENV))/torch-clients:$$(echo $(abspath $(PEERS))/lib/*/site-packages)

clients: $(CLIENTS) ## Check programs written for onnxruntime
	$(WITH_TORCH) $(BIN)/pytest tests/clients $(ARGS)

bench-clients: $(CLIENTS) ## Time those on both runtimes
	$(WITH_TORCH) $(BIN)/python -m benchmarks.clients_speed $(ARGS)

language-models: build $(VENV)/.group-test $(VENV)/.group-chat $(PEERS)/.llm-builders ## Check tiny decoders of many families, and the chat example
	$(PEERS)/bin/python -m benchmarks.llm.models tiny smollm2-int4 smollm2-fp32
	$(BIN)/pytest tests/language_models $(ARGS)

bench-llm: build $(VENV)/.group-chat $(PEERS)/.llm-builders $(PEERS)/.llama.cpp ## Time a language model beside onnxruntime and llama.cpp (ARGS=--help)
	$(BIN)/python -m benchmarks.llm.run --peers-python $(PEERS)/bin/python $(ARGS)

operators: build ## Write docs/operators.md
	$(BIN)/epkit test cpu --table docs/operators.md
	$(BIN)/python providers/cpu/scripts/microsoft_operators.py >> docs/operators.md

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

# The bridges come first, or pip would look for them on an index. Rebuilding them changes nothing here.
$(VENV)/.pure: $(PURE_PACKAGES:=/pyproject.toml) libraries/onnxruntime/pyproject.toml \
		$(VENV)/.group-build | $(VENV)/.bridges
	$(PIP) --no-build-isolation $(addprefix --editable ./,$(PURE_PACKAGES))
	@touch $@

# OpenVINO comes without its dependencies, since one of them sends telemetry.
$(VENV)/.examples: $(EXAMPLES:=/pyproject.toml) $(wildcard plugins_example/*/native/*) \
		$(TOOLKIT_HEADERS) $(VENV)/.pure
	$(PIP) --no-build-isolation $(addprefix --editable ./,$(EXAMPLES))
	$(PIP) --no-deps openvino
	@touch $@

# They need an older transformers than the tests, and get torch and the rest from the peers.
$(VENV)/.torch-clients: pyproject.toml $(VENV)/.pip
	rm -rf $(VENV)/torch-clients
	$(PIP) --group torch-clients --no-deps --target $(VENV)/torch-clients
	@touch $@

$(PEERS)/.ready: pyproject.toml
	$(call create_venv,$(PEERS))
	$(PEERS)/bin/python -m pip install --quiet --group peers
	$(PEERS)/bin/python -m pip install --quiet --no-deps openvino
	@touch $@

$(PEERS)/.optimum: $(PEERS)/.ready
	$(PEERS)/bin/python -m pip install --quiet --group optimum --no-deps --upgrade --target $(PEERS)/optimum
	@touch $@

$(PEERS)/.llm-builders: $(PEERS)/.optimum
	$(PEERS)/bin/python -m pip install --quiet --group llm-builders
	@touch $@

# Compiled here, for this processor.
$(PEERS)/.llama.cpp: | $(PEERS)/.ready
	CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF -DCMAKE_PROJECT_llama.cpp_INCLUDE=$(CURDIR)/benchmarks/llm/llama_cpp.cmake" \
		$(PEERS)/bin/python -m pip install --quiet --no-binary llama-cpp-python llama-cpp-python
	@touch $@

include native/native.mk $(sort $(wildcard libraries/*/*.mk providers/*/*.mk))
