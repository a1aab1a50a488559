PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin

.PHONY: serve test test-slow lint protos compiler

serve: compiler .venv/serve.stamp  ## ARGS go to lt-serve
	exec $(BIN)/lt-serve $(MODEL) $(ARGS)

test: compiler lint
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

test-slow: compiler .venv/dev.stamp
	$(BIN)/pytest -m slow --timeout 1800

lint: .venv/dev.stamp
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

protos: .venv/dev.stamp  ## after a change to ltserve/proto
	$(BIN)/python -m grpc_tools.protoc -I ltserve/proto --include_source_info \
		-o ltserve/proto/descriptors.binpb ltserve.proto inference.proto

# Checked first, so that nobody waits for torch to download to learn of it.
compiler:
	@command -v "$${CXX:-g++}" >/dev/null || { test -z "$$CXX" && command -v clang++ >/dev/null; } || \
	{ echo "error: no C++ compiler found; install g++ or clang++ (apt install g++), or set CXX" >&2; exit 1; }

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/serve.stamp: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/dev.stamp: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@
