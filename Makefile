# Every target builds the environment that it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# Through the environment, so that neither make nor the shell interprets a host's name.
override HOST := $(value HOST)
export HOST

.PHONY: help demo push test test-fast test-releases lint lock bench gpu-check gpu-kit gpu-rehearsal clean

help:  ## List the targets.
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 16

.venv/base: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	  { echo 'error: patchkit needs Python 3.11 or later; try make PYTHON=python3.12' >&2; exit 2; }
	$(PYTHON) -m venv .venv
	$(INSTALL) --upgrade pip hatchling editables
	$(INSTALL) --no-build-isolation --editable .
	@$(BIN)/python -m compileall -q patchkit
	@touch $@

.venv/dev: .venv/base
	$(INSTALL) --no-build-isolation --editable '.[dev]'
	@touch $@

demo: .venv/base  ## Pull 0.5.11, apply ddtree, launch, compare, and push to a throw-away venv.
	@sh scripts/demo.sh "$(CURDIR)/$(BIN)"

push: .venv/base  ## Deploy the verified tree: make push HOST=ct200 [ARGS=--dry-run].
	@test -n "$$HOST" || { echo 'error: name the host, as in make push HOST=ct200' >&2; exit 2; }
	@$(BIN)/patchkit push $(ARGS) -- "$$HOST"

test: .venv/dev  ## Every test but the long ones on all releases; starts real servers.
	$(BIN)/pytest -n 2 --dist loadgroup -m 'not releases' $(ARGS)

test-fast: .venv/dev  ## The tests that need no server and no ssh.
	$(BIN)/pytest -n 2 -m 'not (slow or ssh or launch or releases)' $(ARGS)

test-releases: .venv/dev  ## Launch every release, and run the long exactness tests.
	$(BIN)/pytest -m releases $(ARGS)

lint: .venv/dev  ## ruff, mypy (the series inside SGLang too) and the import layers.
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python -m scripts.typecheck_series
	$(BIN)/lint-imports

lock: .venv/dev  ## Pin what pyproject.toml asks for in constraints.txt; ARGS=--upgrade moves on.
	$(BIN)/uv pip compile --quiet --system-certs --extra dev --no-annotate --python-version 3.11 \
	  --python-platform x86_64-manylinux_2_28 --custom-compile-command 'make lock' \
	  --output-file constraints.txt $(ARGS) pyproject.toml

bench: .venv/dev  ## Time whole commands against rsync, git and Ansible.
	$(BIN)/python -m benchmarks $(ARGS)

# Offline where PYTHON already has torch and Triton, as on a GPU host.
gpu-check:  ## Check and time the kernels on a GPU.
	@if $(PYTHON) -c 'import torch, triton' 2>/dev/null; then $(PYTHON) -m kernels.gpu_check; \
	else $(MAKE) .venv/dev && $(BIN)/python -m kernels.gpu_check; fi

gpu-kit: .venv/base  ## Write build/gpu-kit, which tests DDTree on a GPU machine with no network.
	$(BIN)/python -m gpu_kit.build

gpu-rehearsal: .venv/dev gpu-kit  ## Run that kit on a CPU, offline, with a stock image's packages.
	$(BIN)/python -m gpu_kit.rehearse $(ARGS)

clean:  ## Remove the environment and build products.
	rm -rf .venv build dist
