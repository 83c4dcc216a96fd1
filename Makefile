# Every target sets up .venv first, so each works in a fresh clone.

PROFILE ?= quick
# How many checks `make test` runs at once.
JOBS ?= 2
NOTEBOOKS ?= nbs/index.ipynb nbs/guides nbs/paper
# DGL's wheels stop at Python 3.11, so we prefer it.
PYTHON ?= $(shell python3.11 -c '' 2>/dev/null && echo python3.11 || echo python3)

SHELL := bash
BIN := .venv/bin
# Each stamp marks one set of installed packages. The development set includes the other two.
STAMP := .venv/.installed
RUN_STAMP := $(or $(wildcard $(STAMP)),.venv/.installed-run)
LAB_STAMP := $(or $(wildcard $(STAMP)),.venv/.installed-lab)
# Starts a recipe that must neither read nor fill the user's cache.
SCRATCH = scratch=$$(mktemp -d) && trap 'rm -rf "$$scratch"' EXIT && export RAG_CIRCUITS_CACHE="$$scratch/cache"

.PHONY: help demo reproduce lab docs manifest outputs export test lint types check-export browser pytest pytest-apart notebooks rehearse rehearse-paper test-phoenix

help: ## list these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-15s %s\n", $$1, $$2}' Makefile

$(STAMP): EXTRAS = [dev]
.venv/.installed-lab: EXTRAS = [lab]
$(STAMP) .venv/.installed-lab .venv/.installed-run: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.$(EXTRAS)'
	touch $@

demo: $(RUN_STAMP) ## explain eight long answers, and write their report to out/demo
	$(BIN)/rag-circuits explain data/example/demo.jsonl --out out/demo

reproduce: $(RUN_STAMP) ## run the experiments and draw the paper; PROFILE=quick by default
	$(BIN)/rag-circuits reproduce --profile $(PROFILE)

lab: $(LAB_STAMP) ## open the notebooks in JupyterLab
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/jupyter-lab

docs: $(STAMP) browser ## render the site and the article's PDF to _site, and check its links and its width on a phone
	scripts/quarto render
	scripts/quarto render nbs/paper/00_article.ipynb --to typst
	$(BIN)/python scripts/check_links.py _site
	$(BIN)/python scripts/check_width.py _site

manifest: $(STAMP) ## redraw the paper from the committed rows, and write data/manifest.json and the README's results
	$(SCRATCH) && $(BIN)/rag-circuits reproduce --profile cpu --only paper --out "$$scratch/out" && \
		cp "$$scratch/out/manifest.json" data/manifest.json
	$(BIN)/python scripts/readme.py

outputs: $(STAMP) ## run the pages that show results and store their outputs; NOTEBOOKS=... for others
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python scripts/run_notebooks.py --store $(NOTEBOOKS)
	$(BIN)/nbdev-clean

export: $(STAMP) ## format and clean the notebooks, export them to rag_circuits/, and redraw the reference
	$(BIN)/ruff format
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export
	$(BIN)/python scripts/reference.py
	$(BIN)/python scripts/architecture.py

# The checks run side by side, the longest first, so that the cores stay busy until the end.
# Each has one thread: torch's threads slow each other badly on shared cores.
CHECKS := pytest rehearse-paper notebooks pytest-apart types check-export
TIME = TIMEFORMAT="$$(printf '%-15s' $(1)) %0R s; CPU %0U s user, %0S s system"; time
test: browser ## run every check below, and print how long each took
	@export DURATIONS=$$(mktemp) OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1; \
	trap 'printf "\nDurations:\n"; cat "$$DURATIONS"; rm "$$DURATIONS"' EXIT; \
	{ $(call TIME,total) { $(MAKE) --no-print-directory timed-lint && \
		$(MAKE) --no-print-directory --jobs=$(JOBS) --keep-going --output-sync=recurse $(CHECKS:%=timed-%); } 2>&3; } 3>&2 2>>"$$DURATIONS"

timed-%:
	@{ $(call TIME,$*) $(MAKE) --assume-old=$(STAMP) --assume-old=browser $* 2>&3; } 3>&2 2>>"$$DURATIONS"

lint: $(STAMP) ## check style, format and the layers of imports
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports

types: $(STAMP) ## check the library's types
	$(BIN)/mypy

check-export: $(STAMP) ## check that rag_circuits/ equals a fresh export
	$(BIN)/python scripts/check_export.py

# The report's test uses the Chromium on PATH. Without one it gets Debian's if we are root, or else Playwright's.
browser: $(STAMP)
	command -v chromium || command -v chromium-browser || command -v google-chrome || \
	if [ "$$(id -u)" = 0 ] && command -v apt-get; then apt-get update -qq && apt-get install -y -qq chromium; \
	else $(BIN)/playwright install chromium; fi

# These tests spend their time in processes of their own, so they lose nothing by running beside the others.
REHEARSAL := tests/test_rehearsal.py
APART := tests/test_release.py tests/runs/test_executors.py tests/circuits/test_widget.py
pytest: $(STAMP) browser ## run most of tests/
	$(SCRATCH) && $(BIN)/pytest -q --durations=15 $(APART:%=--ignore=%) --ignore=$(REHEARSAL)

pytest-apart: $(STAMP) browser ## run the tests that start other programs: the releases', Ray and JupyterLab
	$(SCRATCH) && $(BIN)/pytest -q -p no:cacheprovider $(APART)

notebooks: $(STAMP) ## run the library's notebooks, the guides and the tour, one at a time
	$(SCRATCH) && PATH="$(CURDIR)/$(BIN):$$PATH" \
		$(BIN)/python scripts/run_notebooks.py nbs/api nbs/guides nbs/index.ipynb

rehearse: $(STAMP) ## run the profiles cpu and paper from a wheel, at a tiny size, against stand-ins
	$(BIN)/pytest -q -p no:cacheprovider $(REHEARSAL)

rehearse-paper: $(STAMP) ## the same for paper alone
	$(BIN)/pytest -q -p no:cacheprovider $(REHEARSAL) -k paper

# Phoenix's server is large, so it has an environment of its own and is not part of `make test`.
# It imports a name that later versions of OpenTelemetry's SDK lack.
test-phoenix: $(STAMP) ## publish to a real Phoenix server on loopback
	$(PYTHON) -m venv .venv/phoenix && .venv/phoenix/bin/pip install --quiet arize-phoenix==20.26.1 'opentelemetry-sdk<1.45'
	$(SCRATCH) && PHOENIX_PYTHON=.venv/phoenix/bin/python $(BIN)/pytest -q tests/outputs/test_publish.py
