PYTHON ?= python3
TORCH ?= 2.13.0
NULL_GPU_TORCH ?= 2.11.0 newest
VENV := .venv
BIN := $(VENV)/bin
ROOFCAL := $(BIN)/roofcal
PYTEST := $(BIN)/python -m pytest
FOLDERS := harness kernels loadgen calibration results

# Only variables given on make's command line become flags: MODEL or URL in the environment may be another tool's.
quote = '$(subst ','\'',$(1))'
flag = $(if $(and $(filter command line,$(origin $(1))),$(value $(1))),--$(2) $(call quote,$(value $(1))))
FLAGS = $(strip $(call flag,URL,url) $(call flag,GPU,gpu) $(call flag,MODEL,model) $(call flag,DTYPE,dtype) \
	$(call flag,KV_DTYPE,kv-dtype) $(call flag,TP,tp) $(call flag,DEVICE,device) $(call flag,RATE,rate) \
	$(call flag,CONCURRENCY,concurrency) $(call flag,DURATION,duration) $(call flag,PROMPT_TOKENS,prompt-tokens) \
	$(call flag,OUTPUT_TOKENS,output-tokens) $(call flag,SLO,slo) $(call flag,PRICE,price) \
	$(call flag,LAUNCH,launch) $(call flag,ARCHIVE,archive) $(if $(filter-out 0 no false,$(QUICK)),--quick) $(ARGS))

.DEFAULT_GOAL := help
.PHONY: help install calibrate load demo test test-slow test-servers test-browser test-ray test-null-gpu gpu-check \
	gpu-wheels lint test-install backtest bench

help: ## List the targets
	@awk -F':.*## ' '/^[a-z-]+:.*## /{printf "  make %-14s %s\n", $$1, $$2}' $(MAKEFILE_LIST)
	@echo
	@echo "calibrate and load take URL, GPU, MODEL, DTYPE, KV_DTYPE, TP, RATE, CONCURRENCY, DURATION, PROMPT_TOKENS,"
	@echo "OUTPUT_TOKENS, PRICE and ARCHIVE; calibrate also DEVICE, LAUNCH and QUICK=1; load also SLO. Other flags go in ARGS."

$(VENV)/.installed: pyproject.toml
	@$(PYTHON) scripts/install.py $(VENV) --torch $(TORCH)
	@touch $@

$(VENV)/.installed-%: $(VENV)/.installed
	@$(PYTHON) scripts/install.py $(VENV) --torch $(TORCH) --extra $*
	@touch $@

install: $(VENV)/.installed ## Install into .venv, reusing the machine's torch if it has a working one

calibrate: install ## Measure this machine's device or, with URL, a server; fit, predict, flag gaps, archive
	@$(ROOFCAL) calibrate $(FLAGS)

load: install ## Load-test the server at URL
	@$(ROOFCAL) load $(FLAGS)

demo: install ## Run the whole calibration against a simulated server
	@$(BIN)/python scripts/demo.py $(ARGS)

test: $(VENV)/.installed-test ## Run the quick tests, which need no GPU and no network
	$(PYTEST) -n 2 $(ARGS)

test-slow: $(VENV)/.installed-test ## Run whole commands in real time, the README's among them
	$(PYTEST) -m slow $(ARGS)

test-servers: $(VENV)/.installed-test ## Test against real vLLM, SGLang, Dynamo, vllm-router, llama.cpp and Prometheus (needs ../shared/rigs)
	$(PYTEST) -m servers $(ARGS)

test-browser: $(VENV)/.installed-test ## Open the reports in Chromium
	$(PYTEST) -m browser $(ARGS)

test-ray: $(VENV)/.installed-test $(VENV)/.installed-ray ## Run a load on two Ray nodes in a network namespace
	$(PYTEST) -m ray $(ARGS)

test-install: $(VENV)/.installed-lint ## Install from a wheel and from a git URL, outside the checkout, and calibrate
	scripts/check_install.sh $(BIN)/python

test-null-gpu: ## Run the CUDA path over a stand-in driver, on torch 2.11 and the newest release
	tests/null_gpu/check $(NULL_GPU_TORCH)

gpu-wheels: ## Download into .whl what gpu-check needs on an offline machine (GPU_PYTHON, GPU_ARCH, HAVE)
	@$(PYTHON) scripts/gpu_wheels.py gather $(or $(WHEELS),.whl) $(call flag,GPU_PYTHON,python) $(call flag,GPU_ARCH,machine) \
		$(if $(filter command line,$(origin HAVE)),--have $(call quote,$(HAVE)))

gpu-check: ## On a real GPU, with no network: run its tests and three calibrations against the targets
	benchmarks/gpu_check.sh $(ARGS)

backtest: install ## Score the model on published measurements (needs ../shared)
	$(BIN)/python -m benchmarks.backtest $(ARGS)

bench: $(VENV)/.installed-test ## Measure the load generator beside vLLM's Rust client (needs ../shared/rigs)
	$(BIN)/python benchmarks/load_client.py $(ARGS)

lint: $(VENV)/.installed-test $(VENV)/.installed-lint ## Run ruff, strict mypy, and the checks of imports and warning codes
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python scripts/check_codes.py
	@# mypy and import-linter need the package laid out as it installs, with an __init__.py in every folder.
	@rm -rf $(VENV)/src && mkdir -p $(VENV)/src/roofcal
	@cp -rs $(addprefix "$(CURDIR)"/,__init__.py $(FOLDERS)) $(VENV)/src/roofcal
	@touch $(VENV)/src/roofcal/kernels/__init__.py
	MYPYPATH=$(VENV)/src $(BIN)/mypy -p roofcal
	PYTHONPATH=$(VENV)/src $(BIN)/lint-imports --no-cache --no-logo
