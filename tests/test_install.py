"""What a user installs: a wheel, or a git URL, in an environment outside the checkout."""

import ast
import importlib.metadata
import shutil
import site
import subprocess
import sys
import tomllib
import venv

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.adapters import WEIGHTS, chats, jsonl
from tests.conftest import ROOT
from tests.harness import serving

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]


def requirements(*extras):
    lines = [*PROJECT["dependencies"], *(line for extra in extras for line in EXTRAS[extra])]
    return [each for each in map(Requirement, lines) if each.name != "ltserve"]


def bound(requirement, *operators):
    return next((each.version for each in requirement.specifier if each.operator in operators), None)


def test_every_dependency_is_bounded_around_the_version_that_we_test():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = [Requirement(line) for line in lines if not line.startswith("#")]
    pinned = {canonicalize_name(pin.name): bound(pin, "==") for pin in pins}
    for each in requirements(*EXTRAS):
        assert bound(each, ">=", "=="), f"{each} has no lower bound"
        assert bound(each, "<", "<=", "=="), f"{each} has no upper bound"
        version = pinned.get(canonicalize_name(each.name))
        assert version, f"constraints.txt does not pin {each.name}"
        assert version in each.specifier, f"constraints.txt pins {version}, which is outside {each}"


def test_every_library_that_we_import_is_declared():
    imported = set()
    for path in (ROOT / "ltserve").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    # A GPU's build of torch brings the releases of Triton and of CUDA's bindings that it works with.
    imported -= {"ltserve", "triton", "cuda", *sys.stdlib_module_names}
    declared = {canonicalize_name(each.name) for each in requirements("otel", "ft")}
    providers = importlib.metadata.packages_distributions()
    # A module that is not installed, as torchft on a Mac, goes by its own name.
    assert not {name for name in imported if declared.isdisjoint(map(canonicalize_name, providers.get(name, [name])))}


def call(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=1500)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def compiles_and_answers(bin_folder, model, tmp_path):
    home = call(bin_folder / "python", "-c", "import ltserve; print(ltserve.__file__)", cwd=tmp_path)
    assert home.startswith(str(tmp_path))
    call(bin_folder / "lt-compile", model, "-o", "model.pt2", cwd=tmp_path)
    with serving(tmp_path / "model.pt2", launcher=[bin_folder / "lt-serve"]) as server:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        options = {"model": server.model, "messages": question, "temperature": 0, "max_tokens": 12}
        answer = server.openai.chat.completions.create(**options).choices[0].message.content
        chunks = server.openai.chat.completions.create(**options, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == answer
        assert server.http.post("/v1/chat/completions", json=options | {"top_p": "high"}).status_code == 400
        assert server.metric("generation_tokens_total") > 0
        with grpc.insecure_channel(server.grpc_address) as channel:
            health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=30)
        assert health.status == health.SERVING
        return answer


def wheel(tmp_path):
    call(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path / "dist", ROOT, cwd=tmp_path)
    return next((tmp_path / "dist").glob("ltserve-*-py3-none-any.whl"))


@pytest.mark.slow
def test_the_wheel_holds_all_that_a_compile_needs(tiny_folder, tmp_path):
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", wheel(tmp_path), cwd=tmp_path)
    # The dependencies are borrowed, to spare a download.
    next((tmp_path / "env/lib").glob("*/site-packages")).joinpath("borrowed.pth").write_text(site.getsitepackages()[0])
    assert compiles_and_answers(python.parent, tiny_folder, tmp_path)


@pytest.fixture
def environment(tmp_path, monkeypatch):
    """The `bin` folder of an empty environment. It is removed afterwards, since torch can take gigabytes."""
    monkeypatch.setenv("LT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    venv.create(tmp_path / "env", with_pip=True)
    yield tmp_path / "env/bin"
    shutil.rmtree(tmp_path / "env")


def compiles_answers_and_tunes(bin_folder, tmp_path):
    for command in PROJECT["scripts"]:
        call(bin_folder / command, "--help", cwd=tmp_path)
    assert "Paris" in compiles_and_answers(bin_folder, ROOT / "examples/model.py", tmp_path)
    (tmp_path / "train.jsonl").write_bytes(jsonl(chats(8)))
    call(bin_folder / "lt-tune", "model.pt2", "--data", "train.jsonl", "--epochs", "1", "-o", "tuned", cwd=tmp_path)
    assert (tmp_path / "tuned" / WEIGHTS).exists()


def passes_the_hub_tests(bin_folder, tmp_path):
    """The hub client's releases differ in their HTTP library, and so in what they raise."""
    call(bin_folder / "pip", "install", "pytest", cwd=tmp_path)
    shutil.copy(ROOT / "tests/package/test_hub.py", tmp_path)
    call(bin_folder / "pytest", "test_hub.py", cwd=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_with_the_newest_dependencies(source, environment, tmp_path):
    target = f"{wheel(tmp_path)}[otel]" if source == "wheel" else f"git+{ROOT.as_uri()}"
    torch = importlib.metadata.version("torch").partition("+")[0]
    call(environment / "pip", "install", f"torch=={torch}", target, cwd=tmp_path)
    compiles_answers_and_tunes(environment, tmp_path)
    passes_the_hub_tests(environment, tmp_path)


@pytest.mark.slow
def test_an_install_with_the_lowest_dependencies(environment, tmp_path):
    floors = [f"{each.name}=={bound(each, '>=')}" for each in requirements("otel")]
    call(environment / "pip", "install", *floors, wheel(tmp_path), cwd=tmp_path)
    compiles_answers_and_tunes(environment, tmp_path)
    passes_the_hub_tests(environment, tmp_path)
