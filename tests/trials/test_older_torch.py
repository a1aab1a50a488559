"""A package from the oldest torch that we support, which `make test-cuda-build` installs, meets this one."""

import subprocess

import torch

from tests.checkpoints import oracle, oracle_logprobs, random_ids, served_logprobs
from tests.compile.test_architectures import agree
from tests.conftest import ROOT
from tests.harness import compile_package, refusal, serving


def test_it_is_refused_and_then_rebuilt(tiny_folder, tmp_path):
    package, ids = tmp_path / "old.pt2", random_ids(100)
    subprocess.run([ROOT / ".venv-cuda/bin/lt-compile", tiny_folder, "-o", package], check=True, timeout=900)
    message = refusal("lt-serve", package, "--port", 0, "--grpc-port", 0)
    assert all(word in message for word in ("2.11", torch.__version__.partition("+")[0], "lt-compile")), message
    with serving(compile_package(package, package)) as server:
        agree(served_logprobs(server, ids), oracle_logprobs(oracle(tiny_folder), ids))
