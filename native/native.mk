# Wheels, and Windows. The root Makefile includes this file, so paths start at the repository's root.

WHEELS ?= dist
WHEEL_TARGETS ?= linux windows-x64 windows-arm64
WHEEL_PYTHONS ?= 3.11 3.12 3.13 3.14

.PHONY: wheels

wheels: $(VENV)/.group-wheels ## Build wheels into dist/ (WHEEL_TARGETS=linux WHEEL_PYTHONS=3.12 for fewer)
	$(BIN)/python -m native.wheels --into $(WHEELS) --targets $(WHEEL_TARGETS) \
		--pythons $(WHEEL_PYTHONS) --define EPKIT_WERROR=$(WERROR)
