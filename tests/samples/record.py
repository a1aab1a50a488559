"""Stores one of everything, as this release writes it. Run it when a format's version rises, and keep the older ones.

Usage: python -m tests.samples.record tests/samples/N.zip
"""

import json
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

import torch
import transformers

from tests.adapters import chats, finish, jsonl, latest_step, start_job, wait_for
from tests.checkpoints import TINY, served_logprobs
from tests.harness import compile_package, run, serving, wait_until
from tests.serving.test_batches import ended, line, submit
from tests.serving.wire import post
from tests.text.conftest import sentencepiece_files

IDS = list(range(260, 300))
TUNE = "--epochs", 1, "--batch-size", 4, "--rank", 1, "--lr", 0.02
LISTS = "/v1/files", "/v1/fine_tuning/jobs", "/v1/batches"
TENSOR_PROGRAM = """
import torch
import ltserve

def build():
    layer = torch.nn.Linear(2, 1)
    layer.load_state_dict({"weight": torch.tensor([[2.0, 3.0]]), "bias": torch.tensor([1.0])})
    return ltserve.TensorModel(layer, inputs={"x": torch.zeros(1, 2)}, outputs=["y"])
"""


def checkpoint(folder):
    torch.manual_seed(0)
    sizes = {"vocab_size": 448, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**TINY | sizes, initializer_range=0.15)
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    for name, data in sentencepiece_files(legacy=False).items():
        (folder / name).write_bytes(data)
    return folder


def strip(package, target, manifest_name):
    """Without native code, which a later release rebuilds in any case."""

    def kept(member):
        return "data/aotinductor/" not in member and not member.endswith(".so")

    with zipfile.ZipFile(package) as whole, zipfile.ZipFile(target, "w") as stripped:
        for member in filter(kept, whole.namelist()):
            data = whole.read(member)
            if member.endswith(manifest_name):
                manifest = json.loads(data)
                manifest["checksums"] = {name: digest for name, digest in manifest["checksums"].items() if kept(name)}
                data = json.dumps(manifest | ({"native_version": 0} if "native" in manifest else {}))
            stripped.writestr(member, data)


def fill(server):
    """Gives what a client can see of it."""
    job = finish(server, start_job(server, chats(8), n_epochs=1, batch_size=4, rank=1, learning_rate=0.02))
    post(server, "/v1/names/support/promote", model=job.fine_tuned_model, note="first", author="weekly")
    batch, *_ = ended(server, submit(server, [line(0, prompt="Hello", max_tokens=2)]))
    response = post(server, "/v1/responses", input="Hello", max_output_tokens=2)
    paused = start_job(server, chats(16), n_epochs=50, batch_size=4, rank=1, checkpoint_steps=200)
    wait_until(lambda: latest_step(server, paused))
    server.jobs.pause(paused.id)
    wait_for(server, paused, ["paused"])
    paths = (
        *LISTS,
        f"/v1/fine_tuning/jobs/{job.id}/events",
        f"/v1/fine_tuning/jobs/{job.id}/checkpoints",
        f"/v1/files/{batch.output_file_id}/content",
        f"/v1/responses/{response['id']}",
    )
    models = server.model, job.fine_tuned_model, "support", "tuned"
    return {
        "replies": {path: server.http.get(path).raise_for_status().json() for path in paths},
        "logprobs": {model: served_logprobs(server, IDS, model=model).tolist() for model in models},
        "paused": paused.id,
    }


def record(work, kept):
    package = compile_package(checkpoint(work / "sample"), work / "model.pt2", "--quant", "nvfp4")
    strip(package, kept / "model.pt2", "extra/manifest.json")
    (work / "model.py").write_text(TENSOR_PROGRAM)
    strip(compile_package(work / "model.py", work / "net.pt2"), kept / "net.pt2", "extra/tensor_model.json")
    (kept / "train.jsonl").write_bytes(jsonl(chats(8)))
    run("lt-tune", package, "--data", kept / "train.jsonl", "-o", kept / "tuned", *TUNE).check_returncode()
    (kept / "tuned/loss.png").unlink()
    with serving(package, "--data-dir", kept / "data", "--adapter", f"tuned={kept / 'tuned'}") as server:
        (kept / "expected.json").write_text(json.dumps(fill(server)))
        run("lt-admin", "backup", server.url, "-o", kept / "backup.zip").check_returncode()
        server.process.terminate()
        server.process.wait(60)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work, tempfile.TemporaryDirectory() as kept:
        record(Path(work), Path(kept))
        shutil.make_archive(sys.argv[1].removesuffix(".zip"), "zip", kept)
