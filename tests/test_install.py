"""What a user installs: a wheel, or a git URL, in an environment outside the checkout."""

import os
import site
import subprocess
import sys
import venv

import pytest

from tests.adapters import WEIGHTS, chats, jsonl
from tests.conftest import ROOT
from tests.harness import serving


def call(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=900)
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
        return answer


def wheel(tmp_path):
    call(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path / "dist", ROOT, cwd=tmp_path)
    return next((tmp_path / "dist").glob("ltserve-*-py3-none-any.whl"))


def test_the_wheel_holds_all_that_a_compile_needs(tiny_folder, tmp_path):
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", wheel(tmp_path), cwd=tmp_path)
    # The dependencies are borrowed, to spare a download.
    next((tmp_path / "env/lib").glob("*/site-packages")).joinpath("borrowed.pth").write_text(site.getsitepackages()[0])
    assert compiles_and_answers(python.parent, tiny_folder, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_clean_install(source, tmp_path, monkeypatch):
    monkeypatch.setitem(os.environ, "LT_CACHE_DIR", str(tmp_path / "cache"))
    venv.create(tmp_path / "env", with_pip=True)
    target = wheel(tmp_path) if source == "wheel" else f"git+{ROOT.as_uri()}"
    call(tmp_path / "env/bin/pip", "install", "-c", ROOT / "constraints.txt", target, cwd=tmp_path)
    assert "Paris" in compiles_and_answers(tmp_path / "env/bin", ROOT / "examples/model.py", tmp_path)
    (tmp_path / "train.jsonl").write_bytes(jsonl(chats(8)))
    call(
        tmp_path / "env/bin/lt-tune", "model.pt2", "--data", "train.jsonl", "--epochs", "1", "-o", "tuned", cwd=tmp_path
    )
    assert (tmp_path / "tuned" / WEIGHTS).exists()
