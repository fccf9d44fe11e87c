# The QNN provider's targets.
# The root Makefile includes this file, so paths start at the repository's root.

.PHONY: qnn check-qnn models-qnn bench-qnn

qnn: build $(VENV)/.qnn-libraries ## Add the QNN provider and Qualcomm's libraries, for `make test` too

check-qnn: qnn $(VENV)/.group-test $(VENV)/.group-photographs ## Run the kit, decompositions, MiniLM and ResNet-18 on QNN's simulator
	$(BIN)/pytest providers/qnn/tests/slow -k "not mobilenetv2 and not cpu_backend" $(ARGS)

models-qnn: qnn $(VENV)/.group-test $(VENV)/.group-photographs $(PEERS)/.ready ## The same, with MobileNetV2 and QNN's CPU backend
	$(PEERS)/bin/python -m benchmarks.prepare mobilenetv2
	$(BIN)/pytest providers/qnn/tests/slow $(ARGS)

bench-qnn: qnn $(VENV)/.group-test $(VENV)/.group-photographs $(PEERS)/.ready ## Compare with onnxruntime's QNN plugin
	$(PEERS)/bin/python -m benchmarks.prepare mobilenetv2
	$(BIN)/python -m benchmarks.qnn $(ARGS)

$(VENV)/.qnn: providers/qnn/pyproject.toml providers/qnn/CMakeLists.txt \
		$(wildcard providers/qnn/native/*) $(TOOLKIT_HEADERS) $(PLATFORM_LAYER) $(VENV)/.pure
	$(PIP) --no-build-isolation --no-deps --editable ./providers/qnn \
		-C "build-dir=$(CURDIR)/build/qnn" -C cmake.define.EPKIT_WERROR=$(WERROR)
	@touch $@

# Only the QNN libraries in these wheels are wanted. 2.3.0 is the last with QNN's CPU backend.
$(VENV)/.qnn-libraries: $(VENV)/.qnn
ifeq ($(shell uname -sm),Linux x86_64)
	$(PIP) --no-deps 'onnxruntime-qnn==2.7.*'
	$(PIP) --no-deps --upgrade --target $(VENV)/qnn-cpu onnxruntime-qnn==2.3.0
else
	@echo "Qualcomm publishes its simulator only for x86-64, so the QNN tests will be skipped."
endif
	@touch $@
