# `make help` lists the targets. docs/deployment.md explains BACKEND, CPU_TARGET and CMAKE_ARGS.

VENV ?= .venv
BIN = $(VENV)/bin
PYTHON ?= $(shell for python in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$python && break; done)
# Takes the names of extras.
INSTALL = @$(or $(PYTHON),$(error Forerun needs Python 3.11 or newer. Install it, or pass PYTHON=/path/to/python)) \
	scripts/install.py $(VENV)
PYTEST = $(BIN)/pytest $(PYTEST_ARGS)
SUITES = test-manual test-ollama test-architectures test-zod test-real test-calls test-drafters test-kernels test-templates test-harnesses test-device test-arm test-cards test-router test-cluster test-page test-image test-package test-importer test-vision test-peer test-scoring

.PHONY: help install serve test lint bench bench-kernels bench-router bench-image gpu-bundle test-gpu docs screenshot constraints soak fuzz $(SUITES)
# The targets share one virtual environment.
.NOTPARALLEL:

help:
	@sed -n 's/^\([a-z-]*\):.*## /\1|/p' Makefile | awk -F'|' '{ printf "  make %-15s %s\n", $$1, $$2 }'

install: ## Install into .venv, compiling llama.cpp for this machine
	$(INSTALL)

serve: install ## Install and run the server; ARGS="..." are its flags
	@exec $(BIN)/forerun serve $(ARGS)

test: lint ## Lint, check types and boundaries, and run the tests; PYTEST_ARGS="..." go to pytest
	$(PYTEST) --numprocesses=auto --maxprocesses=4 --dist=loadfile

lint:
	$(INSTALL) test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(shell find speculative/kernels/src -type f)
	$(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),$(BIN)/python scripts/tidy.py)

test-architectures: ## Test each architecture that llama.cpp has a small model of
test-zod: ## Test that values pass unchanged under the schemas that zod writes (needs Node.js)
test-ollama: ## Test with Ollama's clients, and beside Ollama itself (needs Node.js and micromamba)
test-manual: ## Run the manual's examples
test-real: ## Test with the default model
test-calls: ## Test tool calls and thinking with SmolLM3, and score them beside LLAMA_SERVER=PATH if it is given
test-drafters: ## Compare the trained drafters' drafts with llama-server's (needs LLAMA_SERVER=PATH)
test-kernels: ## Test the kernels under AddressSanitizer, on every instruction set (needs clang and SIMDe)
test-templates: ## Test with published chat templates
test-harnesses: ## Test with real coding agents (needs Node.js)
test-device: ## Test offloading on llama.cpp's RPC device
test-arm: ## Build for arm64 and test under qemu (needs qemu-user, its cross compiler and micromamba)
test-cards: ## Test the choice of drafts on modelled GPUs
test-router: ## Test several models behind one port, while their processes are killed
test-cluster: ## Test several servers under Ray
test-page: ## Test the web page (needs Chromium)
test-image: ## Build the Docker image and test it (needs root, buildah and debootstrap)
test-package: ## Install from a wheel and from git, and test both
test-importer: ## Check imports against transformers (installs torch)
test-vision: ## Show pictures to SmolVLM, and compare with LLAMA_SERVER=path if it is given (needs Node.js)
test-peer: ## Run llama.cpp's own server tests against Forerun
test-scoring: ## Score a task with lm-evaluation-harness
test-peer: EXTRAS = peer
test-real test-ollama: EXTRAS = agents
test-cluster: EXTRAS = cluster
test-page: EXTRAS = browser
$(SUITES): test-%:
	$(INSTALL) test $(EXTRAS)
	$(PYTEST) tests/slow/$*

gpu-bundle: ## Gather what test-gpu needs, for the Python version BUNDLE_PYTHON
	$(INSTALL) test
	$(BIN)/python -m tests.slow.gpu.bundle $(BUNDLE_PYTHON)

test-gpu: ## Build for CUDA and test on the card, with no network; STEPS="..." runs only those
	$(PYTHON) -m tests.slow.gpu.steps $(STEPS)

soak: ## Run mixed load for a long time
fuzz: ## Send the server malformed requests
fuzz: EXTRAS = fuzz
soak fuzz:
	$(INSTALL) test $(EXTRAS)
	$(PYTEST) --capture=no tests/slow/$@

PEERS = --llama-server "$(LLAMA_SERVER)" $(if $(IK_SERVER),--ik-server "$(IK_SERVER)")
bench: ## Compare with LLAMA_SERVER=path, and IK_SERVER=path if it is given; BENCH_ARGS="..." choose other work
	$(if $(LLAMA_SERVER),,$(error Name the binary to compare with: make bench LLAMA_SERVER=/path/to/llama-server))
	$(INSTALL)
ifdef BENCH_ARGS
	$(BIN)/forerun bench http $(PEERS) --output bench-results.json --chart docs/benchmark.svg $(BENCH_ARGS)
else
	$(BIN)/python scripts/benchmark.py $(PEERS)
endif

bench-kernels: ## Time each of our kernels beside ggml's
	$(INSTALL) test
	$(BIN)/python -m tests.slow.kernels.speed $(BENCH_ARGS)

bench-router: ## Measure what the router adds to a request; BENCH_ARGS="MODEL PAIRS" are optional
	$(INSTALL) test
	$(BIN)/python -m tests.slow.router.overhead $(BENCH_ARGS)

bench-image: ## Compare the image's speed with a local build's, after test-image
	$(INSTALL) test
	$(BIN)/python -m tests.slow.image.speed $(BENCH_ARGS)

docs: install ## Rewrite docs/settings.md from the settings classes
	$(BIN)/python -m server.args.reference > docs/settings.md.new && mv docs/settings.md.new docs/settings.md

screenshot: ## Rewrite docs/page.png
	$(INSTALL) test browser
	$(BIN)/python -m tests.slow.page.screenshot docs/page.png

constraints: ## Rewrite constraints.txt from the versions in .venv
	$(INSTALL) test agents browser cluster fuzz peer
	$(BIN)/python scripts/pin.py > constraints.txt.new && mv constraints.txt.new constraints.txt
