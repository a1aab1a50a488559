PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin

DEVICE ?= cuda
INTERPRETED := TRITON_INTERPRET=1 $(BIN)/pytest -n 2 tests/gpu

.PHONY: serve test test-slow test-clients test-triton test-cuda-build test-matrix test-sizes test-upgrade soak fuzz gpu-check wheels lint kernels protos compiler

serve: compiler .venv/serve.stamp  ## ARGS go to lt-serve
	exec $(BIN)/lt-serve $(MODEL) $(ARGS)

test test-slow test-cuda-build: export CUDA_VISIBLE_DEVICES =

# As in ltserve/host/children.py, since the test processes share the cores.
test test-matrix test-cuda-build fuzz: export GOMP_SPINCOUNT = 1000

# The dev extra is installed without bytecode, so that only the modules that are used are compiled, once.
unexport PYTHONDONTWRITEBYTECODE

test: compiler .venv/dev.stamp
	$(MAKE) -j 2 lint kernels  # mypy uses one core
	$(BIN)/pytest -n 3 --dist loadfile $(ARGS)  # one more than CI's cores, since tests spend a quarter of their time waiting
	$(if $(ARGS),,$(if $(filter Linux,$(shell uname)),$(INTERPRETED)))

test-slow: compiler .venv/dev.stamp
	$(BIN)/pytest -m slow --timeout 1800

test-clients: compiler .venv/dev.stamp .venv-clients/stamp
	$(BIN)/pytest tests/third_party --timeout 1800

test-triton: compiler .venv/dev.stamp
	$(INTERPRETED) -m '' --timeout 1800

test-matrix: compiler .venv/dev.stamp  ## ARGS='-m slow' runs the rest, which pairs each architecture with each setting
	$(BIN)/pytest -n 2 tests/trials/test_matrix.py $(ARGS)

test-sizes: compiler .venv/dev.stamp
	$(BIN)/pytest -s tests/trials/test_sizes.py --timeout 1800 $(ARGS)

test-upgrade: compiler .venv/dev.stamp
	$(BIN)/pytest tests/trials/test_upgrade.py --timeout 1800

soak: compiler .venv/dev.stamp  ## for MINUTES, 20 by default, on the arrivals of TRACE, a file as for lt-bench
	$(BIN)/pytest -s tests/trials/test_soak.py --timeout 0

fuzz: compiler .venv/dev.stamp
	FUZZ_ROUNDS=$(or $(ROUNDS),30) $(BIN)/pytest -n 2 tests/fuzz --timeout 1800

# The fast tests on the oldest torch that we support, and then a GPU's host side, for which it is a CUDA build.
test-cuda-build: compiler .venv-cuda/stamp .venv/dev.stamp
	.venv-cuda/bin/pytest -n 2 --dist loadfile
	TRITON_INTERPRET=1 .venv-cuda/bin/pytest -n 2 tests/gpu
	.venv-cuda/bin/pytest tests/gpu/hollow
	$(BIN)/pytest tests/trials/test_older_torch.py

gpu-check: compiler .venv/dev.stamp
	$(BIN)/python -m benchmarks.gpu.check --device $(DEVICE) $(ARGS)

wheels: .venv/dev.stamp  ## for benchmarks/gpu/offline.sh
	$(BIN)/pip download -q -c constraints.txt --python-version 3.12 --only-binary :all: -d wheels -r benchmarks/gpu/wheels.txt

lint: .venv/dev.stamp
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

kernels: compiler .venv/dev.stamp  ## into the tests' cache
	LT_CACHE_DIR=.test_cache $(BIN)/python -c 'from ltserve.kernels import build; build.library()'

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
	$(BIN)/pip install -q --no-compile -c constraints.txt -e '.[dev]'
	touch $@

.venv-clients/stamp: tests/third_party/requirements.txt
	$(PYTHON) -m venv .venv-clients
	.venv-clients/bin/pip install -q -r $<
	touch $@

# That torch needs an older setuptools than the one that we pin.
.venv-cuda/stamp: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-cuda
	sed -e 's/^torch==.*/torch==2.11.0/' -e '/^setuptools==/d' constraints.txt > .venv-cuda/constraints.txt
	.venv-cuda/bin/pip install -q -c .venv-cuda/constraints.txt -e '.[dev]'
	touch $@
