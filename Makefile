STUDY ?= quickstart
RUNS := $(if $(VOLUME),$(VOLUME)/)runs
RUN ?= $(RUNS)/$(notdir $(STUDY:/=))
PRE ?= HuggingFaceTB/SmolLM2-135M@93efa2f097d58c2a74874c7e644dbc9b0cee75a2
POST ?= HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac
OUT = $(RUNS)/explore-$(notdir $(firstword $(subst @, ,$(POST:/=))))
HOST ?= 127.0.0.1
PORT ?= 8000
PYTHON ?= python3
QUARTO_VERSION := 1.9.38

# Not HF_HOME, which would also move the hub's login.
ifdef VOLUME
export HF_HUB_CACHE := $(VOLUME)/huggingface/hub
export HF_XET_CACHE := $(VOLUME)/huggingface/xet
endif

BIN := .venv/bin
MAPDIFF := $(BIN)/mapdiff
RAY := $(if $(RAY_ADDRESS),--ray-address "$(RAY_ADDRESS)")
# A study that has no local run may have a published one.
RECORD = $(firstword $(wildcard $(RUN) analyses/$(notdir $(STUDY:/=))) $(RUN))
CONDA := $(shell command -v micromamba || command -v conda)

.DEFAULT_GOAL := study
.NOTPARALLEL:
.PHONY: study explore setup test lint check lock run report serve power verify publish status review validate validate-explore bench gpu-check validate-instrument help

study: lock run report ## Check, seal, run and report STUDY (the default target)

explore: setup ## Say what changed from PRE to POST, on PROMPTS or on ours; by default, in SmolLM2-135M's instruction tuning
	@$(MAPDIFF) explore --pre "$(PRE)" --post "$(POST)" --out "$(OUT)" $(if $(PROMPTS),--prompts "$(PROMPTS)")

setup: .venv/installed $(if $(shell command -v quarto),,$(BIN)/quarto) ## Build .venv, and install Quarto if it is not on the PATH

.venv/installed: pyproject.toml requirements.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { echo "mapdiff needs Python 3.11 or later, and $(PYTHON) is not that. Name another, as in: make PYTHON=python3.11" >&2; exit 1; }
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint requirements.txt --editable '.[dev]'
	touch $@

# conda-forge's Quarto works only inside its activated environment, hence the wrapper.
$(BIN)/quarto: | .venv/installed
ifeq ($(CONDA),)
	$(BIN)/pip install --quiet quarto-cli==$(QUARTO_VERSION)
else
	"$(CONDA)" create --quiet --yes --prefix "$(CURDIR)/.tools/quarto" --override-channels -c conda-forge quarto=$(QUARTO_VERSION)
	printf '#!/bin/sh\nexec "%s" run --prefix "%s" quarto "$$@"\n' "$(CONDA)" "$(CURDIR)/.tools/quarto" > $@
	chmod +x $@
endif

test: setup ## Run the tests
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist loadscope

lint: setup ## Run ruff, mypy and the check on import layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check: setup ## List all that is missing or wrong, and estimate downloads, time, memory and disk
	@$(MAPDIFF) check "$(STUDY)" --out "$(RUN)"

lock: setup ## Check the plan and seal it
	@$(MAPDIFF) lock "$(STUDY)"

run: setup ## Run or resume every analysis of a sealed study, or those up to the stage UNTIL
	@$(MAPDIFF) run "$(STUDY)" --out "$(RUN)" $(RAY) $(if $(UNTIL),--until "$(UNTIL)") $(if $(REUSE),--reuse "$(REUSE)") $(if $(PLAIN),--plain)

power: setup ## Give the detectable effects, from the discovery rows or from the earlier run PILOT
	@$(MAPDIFF) power "$(STUDY)" $(if $(PILOT),--pilot "$(PILOT)",--out "$(RUN)")

report: setup ## Render the site
	@$(MAPDIFF) report "$(RECORD)"

serve: setup ## Serve the site on HOST and PORT
	@$(MAPDIFF) serve "$(RECORD)" --host "$(HOST)" --port "$(PORT)"

verify: setup ## Check seals, order and artifacts, and recompute every verdict
	@$(MAPDIFF) verify "$(RECORD)"

publish: setup ## Copy the record to analyses/ without its states, or whole to the private dataset REPO=owner/name
	@$(MAPDIFF) publish "$(RUN)" $(if $(REPO),--repo "$(REPO)",--to "analyses/$(notdir $(STUDY:/=))" --no-states --public)

status: setup ## Show which stages are done, stale or next
	@$(MAPDIFF) status "$(RUN)" --study "$(STUDY)"

review: setup ## Write a referee's packet, which CODEX=1 sends to Codex
	@$(MAPDIFF) review "$(STUDY)" --run "$(RUN)" $(if $(filter 1,$(CODEX)),--codex)

validate: setup ## Test the method against known truths, into validation/results; ONLY names parts, and KEEP=1 adds to the recorded trials
	@$(MAPDIFF) lock quickstart
	@$(MAPDIFF) run quickstart --out "$(RUNS)/quickstart"
	@OMP_NUM_THREADS=1 $(BIN)/python -m validation "$(RUNS)/quickstart" "$(RUNS)/validation" $(if $(ONLY),--only $(ONLY)) $(if $(filter 1,$(KEEP)),--keep)

validate-explore: setup ## Test `explore` blind, on adapters with hidden rules and with noise, into validation/results
	@$(BIN)/python -m validation.exploration "$(RUNS)/validation-explore"

bench: setup ## Time mapdiff and its peers, in the quick benchmarks or in those that ONLY names; STRICT=1 fails on a missed target
	@$(BIN)/python -m validation.benchmarks "$(RUNS)/bench" $(ONLY) $(if $(filter 1,$(STRICT)),--strict)

gpu-check: setup ## Try an 80 GB GPU on random weights of the Qwen study's shapes, and print its rates and memory
	@$(BIN)/python -m validation.qwen.gpu_check "$(RUNS)"

validate-instrument: setup ## Score the instrument on public labels; DATA names a local copy
	@$(MAPDIFF) validate-instrument "$(STUDY)" $(if $(DATA),--data "$(DATA)")

ANALYSES := capture judge maps nulls saes decompose screen freeze behavior relationships baselines intervene
.PHONY: $(ANALYSES)

capture: ## Analysis: generate answers, capture states and replay, on the rows that are not held out
judge: ## Analysis: score those answers
maps: UNTIL = map-fit
maps: ## Analysis: fit the two maps, with R², identity plus bias and retrieval
nulls: ## Analysis: hold the size and spectrum of ΔM against two nulls
saes: UNTIL = semantics
saes: ## Analysis: train the SAEs, and measure their fitness
decompose: ## Analysis: the five terms, and weights against text
screen: ## Analysis: screen E ΔM D, and check stability
freeze: ## Analysis: pick the candidates and their controls, and seal them
behavior: ## Analysis, opens the held-out rows: the change in behavior
relationships: UNTIL = shared-map-control
relationships: ## Analysis, opens the held-out rows: the relationship test and the gated check
baselines: ## Analysis, opens the held-out rows: every predictor against the baselines
intervene: UNTIL = effects
intervene: ## Analysis, opens the held-out rows: the edits, their controls and ordinary tasks

$(ANALYSES): setup
	@$(MAPDIFF) run "$(STUDY)" --out "$(RUN)" $(RAY) --until $(or $(UNTIL),$@)

help: ## List the targets
	@echo 'make [TARGET] [STUDY=name or folder] [RUN=folder] [VOLUME=folder for downloads and runs] [RAY_ADDRESS=local or HOST:PORT] [REUSE=run to reproduce] [PLAIN=1]. An analysis needs `make lock`, and first runs those before it.'
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  %-20s %s\n", $$1, $$2}' Makefile
