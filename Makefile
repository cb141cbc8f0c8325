PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
BIN := .venv/bin
INSTALLED := .venv/.installed
CLIENTS := .venv/clients
NODE_CLIENTS := .venv/node
QUANTISERS := .venv/quantisers
WITH_TOOLS = PATH="$(CURDIR)/.tools/bin:$$PATH:$(CURDIR)/$(CLIENTS)/bin" $(BIN)/pytest --dist loadfile -n 2

# The folders of tests that `make test` leaves out, to stay under ten minutes and need no other program.
MORE := cards bench cli faults sharing clients kv speculation hybrid sparse ranks quant helm released

.PHONY: run test $(MORE:%=test-%) test-more test-gpu test-slow test-k8s lint parity chaos quantisers

run: $(INSTALLED)
	$(BIN)/disagg serve $(MODEL) $(FLAGS)

# On a GPU the tests run one at a time, since each measures the card's free memory.
test: $(INSTALLED)
	$(BIN)/pytest --dist loadfile -n $$($(BIN)/python -c 'import torch; print(0 if torch.cuda.is_available() else 2)') $(MORE:%=--ignore tests/%) --ignore tests/gpu --ignore tests/k8s

# Some need redis-server, Chromium, helm, promtool and prometheus, which .ci/tools sees to.
$(MORE:%=test-%): test-%: $(INSTALLED)
	$(WITH_TOOLS) tests/$*

# All of those, in one run, which keeps both cores busy.
test-more: $(INSTALLED)
	$(WITH_TOOLS) $(MORE:%=tests/%)

# To test an environment of your own instead of .venv: make test-gpu BIN=its/bin INSTALLED=
test-gpu: $(INSTALLED)
	@$(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "torch sees no GPU: run disagg doctor")'
	$(BIN)/python -m pytest -rPfEs -n auto --dist loadgroup -m 'not alone' tests/gpu tests/quant/test_hopper.py
	$(BIN)/python -m pytest -rPfEs -m alone tests/gpu tests/quant/test_hopper.py

test-slow: $(CLIENTS)/.installed $(NODE_CLIENTS)/.installed quantisers
	$(WITH_TOOLS) -m slow --ignore tests/k8s

# As root: it installs Kubernetes, and runs it in namespaces of its own.
test-k8s: $(INSTALLED)
	tests/k8s/lab/install.sh
	$(BIN)/pytest --timeout 1500 --capture no tests/k8s

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

chaos: $(INSTALLED)
	$(BIN)/pytest tests/faults/test_chaos.py -m '' --full-size --timeout 0 --capture no

parity: $(INSTALLED)
	$(BIN)/pytest tests/handoff/test_parity.py::test_a_named_checkpoint --timeout 0 --checkpoint $(MODEL)

# The libraries that write quantised checkpoints, for slow tests and benchmarks.
quantisers: $(QUANTISERS)/.installed

$(INSTALLED): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: set PYTHON=")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# Apart, since transformers would import some of their dependencies in every worker. They share torch with .venv.
$(CLIENTS)/.installed: PACKAGES := accelerate 'guidellm==0.8.*' 'lm-eval[api]==0.4.*'
$(QUANTISERS)/.installed: PACKAGES := 'auto-round==0.16.*' 'compressed-tensors==0.21.*' 'nvidia-modelopt==0.49.*'
$(CLIENTS)/.installed $(QUANTISERS)/.installed: $(INSTALLED)
	$(BIN)/python -m venv $(@D)
	echo $(CURDIR)/.venv/lib/python*/site-packages > $$(echo $(@D)/lib/python*/site-packages)/base.pth
	$(@D)/bin/pip install --quiet $(PACKAGES)
	touch $@

# Codex, Claude Code, the Vercel AI SDK, and the schemas of the chart's custom resources. Without npm, their tests are skipped.
$(NODE_CLIENTS)/.installed: PACKAGES := @openai/codex@0.177 @anthropic-ai/claude-code@2.1 ai@6 @ai-sdk/openai@3 @ai-sdk/anthropic@3 zod@4
$(NODE_CLIENTS)/.installed: PACKAGES += @kubernetes-models/gateway-api@2 @kubernetes-models/keda@2 @kubernetes-models/prometheus-operator@6
$(NODE_CLIENTS)/.installed: $(INSTALLED)
	if command -v npm; then npm install --silent --ignore-scripts --prefix $(@D) $(PACKAGES) && touch $@; fi
