# Wheels, and Windows. The root Makefile includes this file, so paths start at the repository's root.

WHEELS ?= dist
WHEEL_TARGETS ?= linux windows-x64 windows-arm64
WHEEL_PYTHONS ?= 3.11 3.12 3.13 3.14

.PHONY: wheels test-windows check-windows bench-windows

wheels: $(VENV)/.group-wheels ## Build wheels into dist/ (WHEEL_TARGETS=linux WHEEL_PYTHONS=3.12 for fewer)
	$(BIN)/python -m native.wheels --into $(WHEELS) --targets $(WHEEL_TARGETS) \
		--pythons $(WHEEL_PYTHONS) --define EPKIT_WERROR=$(WERROR)

test-windows: build onnxruntime-cpp $(VENV)/.group-test $(VENV)/.group-wheels ## Build the Windows wheels, and test them on Wine
	$(BIN)/python -m benchmarks.prepare minilm
	$(BIN)/python -m tests.windows.run $(ARGS)

check-windows: onnxruntime-cpp $(VENV)/.group-wheels ## The same in short, on unoptimised wheels
	$(BIN)/python -m tests.windows.run --short $(ARGS)

bench-windows: build $(VENV)/.group-test $(VENV)/.group-wheels $(PEERS)/.ready ## Time the Windows wheels on Wine beside Linux
	$(PEERS)/bin/python -m benchmarks.prepare minilm resnet50
	$(BIN)/python -m tests.windows.run --install-only
	$(BIN)/python -m benchmarks.wine $(ARGS)
