PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
OTHERS := browser or notebook or pretrained or storage or wheel
# The folder that holds cotaeval/, for the benchmarks: see docs/performance.md.
DATA ?= data

.PHONY: setup demo test test-heavy test-cluster test-others test-vllm test-cuda lint benchmark

setup: $(READY)

# pip installs torch, since it honours a local or CPU-only source of it; uv is quicker for the rest.
$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "evalray needs Python 3.11 or newer: make PYTHON=python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt torch uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python -c constraints.txt -e '.[dev]' \
		|| $(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dev]'
	$(BIN)/python -m compileall -q evalray
	touch $@

demo: $(READY)
	@$(BIN)/evalray demo

# A file's tests stay together: they share models, and only one file here starts Ray.
test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder \
		-m "not (cluster or $(OTHERS) or vllm or cuda)"

test-heavy: test-cluster test-others

test-cluster: $(READY)
	$(BIN)/pytest --durations 10 -m "cluster and not vllm"

test-others: $(READY)
	$(BIN)/pytest -m "($(OTHERS)) and not cluster"

# ONLY narrows it by a further marker expression.
test-vllm:
	tests/vllm_support/setup.sh .venv-vllm
	.venv-vllm/bin/python -m pytest -m "vllm and not cuda$(if $(ONLY), and $(ONLY))"

test-cuda: $(READY)
	$(BIN)/pytest -m cuda

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(READY)
	$(BIN)/python benchmarks/decoding.py --data $(DATA)
	$(BIN)/python benchmarks/retrieval.py --data $(DATA)
	$(BIN)/python benchmarks/memorization.py --data $(DATA)
	$(BIN)/python benchmarks/conflicts.py --data $(DATA)
	$(BIN)/python benchmarks/perturbing.py --data $(DATA)
	$(BIN)/python benchmarks/robustness.py --data $(DATA)
	$(BIN)/python benchmarks/serving.py
	$(BIN)/python benchmarks/execution.py --data $(DATA)
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/lexical.py --data $(DATA)
	$(BIN)/python benchmarks/blocklist.py --data $(DATA)
	$(BIN)/python benchmarks/intervals.py
	$(BIN)/python benchmarks/report.py
