# The Vitis AI provider's targets.
# The root Makefile includes this file, so paths start at the repository's root.

.PHONY: vitisai models-vitisai

vitisai: build ## Add the Vitis AI provider, for `make test` too; it needs AMD's libraries
	$(PIP) --no-build-isolation --no-deps --editable ./providers/vitisai \
		-C "build-dir=$(CURDIR)/build/vitisai" -C cmake.define.EPKIT_WERROR=$(WERROR)

models-vitisai: vitisai $(VENV)/.group-test ## Check ResNet-18 and MobileNetV2 from Quark on the DPU emulator
	$(MAKE) VENV=.venv-quark .venv-quark/.group-quark
	PATH="$(CURDIR)/.venv-quark/bin:$$PATH" python -m providers.vitisai.tests.quark_models make build/quark
	$(BIN)/python -m providers.vitisai.tests.quark_models check build/quark
