#!/bin/sh
# Runs the GPU check on a machine that has no network and no make. Its Python must have torch, transformers, PEFT and
# pytest. The rest comes from `wheels/`, which `make wheels` fills on another machine.
set -eu
cd "$(dirname "$0")/../.."
python=${PYTHON:-python3}

if [ ! -e .venv-offline/stamp ]; then
    "$python" -m venv --without-pip .venv-offline
    "$python" -c 'import site; print(*site.getsitepackages(), sep="\n")' >"$(echo .venv-offline/lib/*/site-packages)/base.pth"
    .venv-offline/bin/python -m pip install -q --no-index --find-links wheels -r benchmarks/gpu/wheels.txt
    .venv-offline/bin/python -m pip install -q --no-index --no-deps --no-build-isolation -e .
    touch .venv-offline/stamp
fi
exec .venv-offline/bin/python -m benchmarks.gpu.check "$@"
