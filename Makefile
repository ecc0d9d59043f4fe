PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
PROTOS := $(wildcard protos/aliquot/kubelet/protos/*.proto)
PROTOC := $(BIN)/python -m grpc_tools.protoc -Iprotos

.PHONY: help venv demo up down kubectl test test-unit lint format generate

help: ## List the targets
	@awk -F':.*## ' '/^[a-z0-9-]+:.*## / {printf "  %-12s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

venv: $(READY) ## Install Aliquot and its development tools into .venv

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@

demo: $(READY) ## Show Aliquot at work on a real cluster with simulated GPUs (Linux, root)
	@$(BIN)/python -m e2e.demo

up: $(READY) ## Start that cluster and leave it running
	@$(BIN)/python -m e2e.harness up $(ARGS)

down: $(READY) ## Stop it
	@$(BIN)/python -m e2e.harness down

kubectl: $(READY) ## Run kubectl there: make kubectl ARGS='get resourceslices'
	@$(BIN)/python -m e2e.harness kubectl $(ARGS)

test: $(READY) ## Run the unit and end-to-end tests (Linux, root)
	$(BIN)/pytest $(ARGS)

test-unit: $(READY) ## Run the tests that need no cluster
	$(BIN)/pytest driver/tests $(ARGS)

lint: $(READY) ## Check style, types, layers and generated files
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	@fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && $(PROTOC) --python_out=$$fresh --pyi_out=$$fresh $(PROTOS) && \
	  diff -r -x __init__.py -x __pycache__ $$fresh/aliquot/kubelet/protos driver/aliquot/kubelet/protos || \
	  { echo 'The gRPC stubs are stale: run make generate'; exit 1; }

format: $(READY) ## Fix what the linter can
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

generate: $(READY) ## Rewrite the generated files
	$(PROTOC) --python_out=driver --pyi_out=driver $(PROTOS)
