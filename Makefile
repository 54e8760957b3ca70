PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --python $(BIN)/python --constraint constraints.txt

.PHONY: run test lint bench pins

# If the engine cannot be installed here, `serve` says how to attach to one elsewhere.
run: .venv/gateway.stamp
	-@$(MAKE) --no-print-directory .venv/engine.stamp
	@exec $(BIN)/spyre-gateway serve

test: lint
	$(BIN)/pytest $(PYTEST_ARGS)

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/dev.stamp .venv/peers/smg.stamp .venv/peers/vllm-router.stamp .venv/peers/litellm.stamp
	$(BIN)/python -m gateway.lab.bench $(BENCH_ARGS)

pins: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --python $(BIN)/python pyproject.toml --all-extras --group dev \
		--no-header --no-annotate --output-file constraints.txt

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/gateway.stamp: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --quiet --editable .
	@touch $@

.venv/engine.stamp: .venv/gateway.stamp
	@echo "Installing vLLM and the Spyre plugin (about 8 GB)."
	$(INSTALL) --quiet --editable '.[engine]'
	@touch $@

# Without the engine, the tests that need it skip. In CI they fail.
.venv/dev.stamp: .venv/gateway.stamp
	-@$(MAKE) --no-print-directory .venv/engine.stamp
	$(INSTALL) --quiet --editable '.[lab]' --group dev
	@touch $@

# Each peer gets an environment of its own.
PEER_smg := 'smg==1.13.*'
PEER_vllm-router := vllm-router==0.1.17
PEER_litellm := 'litellm[proxy]==1.108.*'
.venv/peers/%.stamp: | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv/peers/$*
	$(BIN)/uv pip install --quiet --python .venv/peers/$*/bin/python $(PEER_$*)
	@touch $@
