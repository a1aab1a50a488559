"""Bad input gets one clear message."""

import inspect
import socket
import subprocess
import sys

import pytest

from ltserve.cli.serve import lt_serve
from ltserve.spec.options import BuildSpec, EngineOptions, ServerOptions
from tests.harness import refusal, run, serving


@pytest.mark.parametrize("command", ["lt-compile", "lt-serve", "lt-profile"])
def test_help_and_missing_models(command, tmp_path):
    assert "MODEL" in run(command, "--help").stdout
    assert "absent.pt2' does not exist" in refusal(command, tmp_path / "absent.pt2", env={"LT_PORT": "0"})
    assert "no config.json" in refusal(command, tmp_path, env={"LT_PORT": "0"})


@pytest.mark.parametrize(
    ("args", "env", "message"),
    [
        (["--threads", 0], {}, "--threads"),
        (["--memory", "lots"], {}, "'lots' is not a size"),
        (["--memory", "1MiB"], {}, "1MiB of memory is too little"),
        ([], {"LT_MAX_MODEL_LEN": "99999"}, "--max-model-len is 99999"),
        (["--revision", "main"], {}, "a revision applies to a hub id"),
        ([], {"LT_CPU_ISA": "mmx"}, "LT_CPU_ISA is 'mmx', and this CPU runs portable"),
    ],
)
def test_a_bad_option_is_named(tiny_package, args, env, message):
    assert message in refusal("lt-serve", tiny_package, "--port", 0, *args, env=env)


def test_a_port_in_use_is_named(tiny_package):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"cannot listen on 127.0.0.1:{port}" in refusal("lt-serve", tiny_package, "--port", port)


def test_the_output_cannot_overwrite_something_else(tiny_folder):
    assert "must end in .pt2" in refusal("lt-compile", tiny_folder, "-o", tiny_folder / "model.safetensors")
    assert "a folder that exists" in refusal("lt-compile", tiny_folder, "-o", tiny_folder / "absent/model.pt2")


def test_only_loopback_is_listened_on_and_the_front_process_has_no_torch(tiny_package):
    with serving(tiny_package) as server:
        worker = server.worker()
        front = worker.parent()
        assert [address.partition(":")[0] for address in server.listeners()] == ["127.0.0.1"] * 2
        assert not worker.net_connections()
        assert not any("libtorch" in mapping.path for mapping in front.memory_maps())


def test_importing_ltserve_is_light():
    probe = "import ltserve, sys; assert 'torch' not in sys.modules; ltserve.layers.Linear; ltserve.from_pretrained"
    assert subprocess.run([sys.executable, "-c", probe]).returncode == 0


def test_each_field_of_a_servers_options_is_filled_from_an_option():
    """They are matched by name, so a renamed option would silently leave its field at the default."""
    fields = {*BuildSpec.__struct_fields__, *EngineOptions.__struct_fields__, *ServerOptions.__struct_fields__}
    derived = {"model", "cluster", "language_models", "served_model_names", "adapters"}
    assert fields - inspect.signature(lt_serve).parameters.keys() == derived
