"""Tensor models, ours and PyTorch's own, through stock tritonclient."""

import runpy
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import tritonclient.grpc
import tritonclient.http
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from ltserve.compile import tensor_model
from ltserve.models.program import load
from ltserve.package.reader import open_any
from ltserve.spec.errors import LtserveError
from ltserve.spec.options import BuildSpec
from tests.conftest import ROOT
from tests.harness import compile_package, in_flight, refusal, run, serving, wait_until
from tests.serving.rpc import channel

PROGRAM = """
import torch
import ltserve


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.ReLU(), torch.nn.Dropout(), torch.nn.Flatten()
        )
        self.layers[1].running_mean.normal_()
        self.head, self.table = torch.nn.Linear(288, 10), torch.nn.Embedding(20, 10)
        self.register_buffer("gain", torch.rand(10), persistent=False)

    def forward(self, image, ids, keep):
        scores = self.head(self.layers(image)) * self.gain + self.table(ids.int().flatten(1)).sum(1) * keep[:, None]
        label = scores.argmax(1) + ids.gather(1, (image[:, 0, 0, :1] / 100).long())[:, 0]
        return {"unused": image, "label": label, "scores": scores + torch.tensor(0.5)}


def build():
    torch.manual_seed(0)
    inputs = {"image": torch.zeros(1, 3, 8, 8), "ids": torch.tensor([[1, 2]]), "keep": torch.tensor([True])}
    return ltserve.TensorModel(Net(), inputs=inputs, outputs=["scores", "label"])
"""
INFER = "/v2/models/team/net/infer"


class Stock(torch.nn.Module):
    def forward(self, x, mask, matrix):
        return (x * mask).sum(1), matrix @ matrix.T


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The compiled package, whose source file has been deleted, and the eager module."""
    program = tmp_path_factory.mktemp("tensor") / "model.py"
    program.write_text(PROGRAM)
    module = runpy.run_path(program)["build"]().module.eval()
    package = compile_package(program, program.with_name("net.pt2"))
    program.unlink()
    return package, module


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    sizes = {0: torch.export.Dim("rows", max=100), 1: torch.export.Dim("columns", max=50)}
    examples = torch.ones(3, 4), torch.ones(3, 4, dtype=torch.int32), torch.ones(2, 3).T
    program = torch.export.export(Stock(), examples, dynamic_shapes=(sizes, sizes, None))
    path = tmp_path_factory.mktemp("stock") / "stock.pt2"
    quick = {"aot_inductor.precompile_headers": False, "cpp.vec_isa_ok": True, "compile_threads": 1}
    torch._inductor.aoti_compile_and_package(program, package_path=str(path), inductor_configs=quick)
    return path


@pytest.fixture(scope="module")
def server(built, stock):
    with serving(built[0], stock, "--served-model-name", "team/net", env={"AOTI_RUNTIME_CHECK_INPUTS": "0"}) as server:
        yield server


@pytest.fixture(params=["grpc", "http", "json"])
def client(request, server):
    with Client(server, request.param) as client:
        yield client


class Client:
    def __init__(self, server, protocol):
        self.module = tritonclient.grpc if protocol == "grpc" else tritonclient.http
        self.triton = self.module.InferenceServerClient(server.grpc_address if protocol == "grpc" else server.url[7:])
        self.form = {"binary_data": False} if protocol == "json" else {}
        self.statuses = {"grpc": ["StatusCode.INVALID_ARGUMENT", "StatusCode.NOT_FOUND"]}.get(protocol, ["400", "404"])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.triton.close()

    def infer(self, model, arrays, outputs, **options):
        inputs = [self.module.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)) for name, x in arrays.items()]
        for given, array in zip(inputs, arrays.values(), strict=True):
            given.set_data_from_numpy(array, **self.form)
        wanted = [self.module.InferRequestedOutput(name, **self.form, **options) for name in outputs]
        result = self.triton.infer(model, inputs, outputs=wanted)
        return [result.as_numpy(name) for name in outputs]

    def refusal(self, model, arrays, outputs, *, missing=False):
        with pytest.raises(InferenceServerException) as caught:
            self.infer(model, arrays, outputs)
        assert caught.value.status() == self.statuses[missing]
        return caught.value.message()


def inputs(rows, seed=0):
    random = np.random.default_rng(seed)
    image = random.standard_normal((rows, 3, 8, 8), np.float32)
    return {"keep": random.random(rows) > 0.5, "image": image, "ids": random.integers(0, 20, (rows, 2))}


@torch.no_grad()
def eager(module, arrays):
    return module(**{name: torch.from_numpy(array) for name, array in arrays.items()})


@pytest.mark.parametrize("rows", [1, 5, 300])
def test_outputs_match_eager_pytorch(client, built, rows):
    label, scores = client.infer("team/net", inputs(rows), ["label", "scores"])
    expected = eager(built[1], inputs(rows))
    np.testing.assert_allclose(scores, expected["scores"], atol=1e-5)
    assert label.tolist() == expected["label"].tolist()


def test_classification(client, built):
    (classes,) = client.infer("team/net", inputs(2), ["scores"], class_count=3)
    expected = eager(built[1], inputs(2))["scores"].topk(3)
    pairs = np.array(
        [[(each if isinstance(each, str) else each.decode()).split(":") for each in row] for row in classes]
    )
    assert pairs[..., 1].astype(int).tolist() == expected.indices.tolist()
    np.testing.assert_allclose(pairs[..., 0].astype(float), expected.values, atol=1e-5)


def test_health_and_metadata(client):
    triton = client.triton
    assert triton.is_server_live() and triton.is_server_ready() and triton.is_model_ready("team/net", "1")
    assert not triton.is_model_ready("other") and not triton.is_model_ready("team/net", "2")
    options = {"as_json": True} if client.module is tritonclient.grpc else {}
    assert triton.get_server_metadata(**options)["name"] == "ltserve"
    described = triton.get_model_metadata("team/net", **options)
    assert [
        (x["name"], x["datatype"], list(map(int, x["shape"]))) for x in described["inputs"] + described["outputs"]
    ] == [
        ("image", "FP32", [-1, 3, 8, 8]),
        ("ids", "INT64", [-1, 2]),
        ("keep", "BOOL", [-1]),
        ("scores", "FP32", [-1, 10]),
        ("label", "INT64", [-1]),
    ]


def test_a_wrong_name_shape_or_type_is_refused(client):
    good = inputs(2)
    assert "this server has 'team/net', 'stock'" in client.refusal("other", good, [], missing=True)
    assert "no output 'logits'; it has label, scores" in client.refusal("team/net", good, ["logits"])
    for change, message in [
        ({"picture": good["image"]}, "no input 'picture'; it has ids, image, keep"),
        ({"image": good["image"].astype(np.float64)}, "'image' must be FP32, not 'FP64'"),
        ({"image": good["image"][:, :2]}, "must have the shape [-1, 3, 8, 8], not [2, 2, 8, 8]"),
        ({"ids": good["ids"][:1]}, "axis 0 of 'image' is 2, axis 0 of 'ids' is 1"),
        ({name: array[:0] for name, array in good.items()}, ""),
        ({"ids": good["ids"] + 20}, "use 0 to 19"),
    ]:
        assert message in client.refusal("team/net", good | change, ["label"])
    assert "lacks the input ids, keep" in client.refusal("team/net", {"image": good["image"]}, [])


def body(**changes):
    tensors = {
        name: {"name": name, "datatype": np_to_triton_dtype(x.dtype), "shape": x.shape, "data": x.tolist()}
        for name, x in inputs(1).items()
    }
    return {"id": "mine", "inputs": [tensor | changes.get(name, {}) for name, tensor in tensors.items()]}


def test_plain_json_and_listed_contents_are_read(server, built):
    expected = eager(built[1], inputs(1))["scores"].flatten()
    reply = server.http.post(INFER, json=body()).json()
    assert (reply["id"], [output["name"] for output in reply["outputs"]]) == ("mine", ["scores", "label"])
    np.testing.assert_allclose(reply["outputs"][0]["data"], expected, atol=1e-5)
    request = service_pb2.ModelInferRequest(model_name="team/net")
    for (name, x), field in zip(inputs(1).items(), ("bool_contents", "fp32_contents", "int64_contents"), strict=True):
        contents = {field: x.ravel().tolist()}
        request.inputs.add(name=name, datatype=np_to_triton_dtype(x.dtype), shape=x.shape, contents=contents)
    with channel(server) as opened:
        raw = service_pb2_grpc.GRPCInferenceServiceStub(opened).ModelInfer(request).raw_output_contents[0]
    np.testing.assert_allclose(np.frombuffer(raw, np.float32), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ids": {"data": [1.5, 2]}}, "has a value of type float"),
        ({"ids": {"data": ["1", 2]}}, "has a value of type str"),
        ({"ids": {"data": [2**63, 2]}}, "that INT64 cannot hold"),
        ({"ids": {"data": [1]}}, "has 1 values, and its shape [1, 2] needs 2"),
        ({"ids": {"data": [[1], [2]]}}, "is not nested as its shape"),
        ({"keep": {"data": [2]}}, "has a value of type int"),
        ({"image": {"data": [1e39] * 192}}, "that FP32 cannot hold"),
        ({"ids": {"data": [0, -1]}}, "has the index -1; use 0 to 19"),
        ({"ids": {"data": None, "parameters": {"binary_data_size": 16}}}, "0 bytes are left"),
        ({"ids": {"parameters": {"shared_memory_region": "x"}}}, "shared_memory_region is not supported"),
        ({"ids": {"shape": [-1, 2]}}, "not an inference request"),
    ],
)
def test_values_that_would_be_misread_are_refused(server, changes, message):
    response = server.http.post(INFER, json=body(**changes))
    assert response.status_code == 400
    assert message in response.json()["error"]


def test_an_oversized_message_is_refused(server):
    response = server.http.post(INFER, content=bytes(65 << 20))
    assert (response.status_code, response.json()["error"][-21:]) == (413, "the limit is 67108864")
    with (
        Client(server, "grpc") as client,
        pytest.raises(InferenceServerException, match=r"RESOURCE_EXHAUSTED.*67108864"),
    ):
        client.infer("team/net", inputs(90_000), [])


def test_what_json_cannot_hold_is_not_sent_as_null(server):
    arrays = {"input0": np.ones((1, 2), np.float32), "input1": np.ones((1, 2), np.int32)}
    arrays["input2"] = np.full((3, 2), 1e30, np.float32)
    with Client(server, "json") as plain, Client(server, "http") as binary:
        assert "which JSON cannot hold" in plain.refusal("stock", arrays, ["output1"])
        assert np.isinf(*binary.infer("stock", arrays, ["output1"])).all()


def test_requests_share_batches_and_one_that_crashes_workers_fails_alone(server, built):
    def ask(seed):
        arrays = inputs(1 + seed % 3, seed)
        with Client(server, "grpc") as client:
            if seed == 20:  # an index out of range, computed in the graph
                with pytest.raises(InferenceServerException, match=r"2 workers died|failed on this input"):
                    client.infer("team/net", arrays | {"image": np.full_like(arrays["image"], 900)}, [])
                return
            np.testing.assert_allclose(
                *client.infer("team/net", arrays, ["scores"]), eager(built[1], arrays)["scores"], atol=1e-5
            )

    def together(seeds):
        """Return the number of batches run, when the first request is at the worker and the rest queue behind it."""
        worker, batches = server.workers()[0], server.metric("batch_size_count")
        worker.suspend()
        with ThreadPoolExecutor(len(seeds)) as pool:
            answers = []
            for waiting, seed in enumerate(seeds, 1):
                answers.append(pool.submit(ask, seed))
                wait_until(lambda n=waiting: in_flight(server) == n)
            worker.resume()
            [answer.result() for answer in answers]
        return server.metric("batch_size_count") - batches

    assert together(range(12)) == 2
    assert together(range(18, 23)) >= 2 + 4


def test_a_package_from_pytorchs_packager_is_served_and_guarded(client):
    random = np.random.default_rng(0)
    for shape in (1, 2), (7, 5):
        arrays = (
            random.random(shape, np.float32),
            random.integers(0, 3, shape, np.int32),
            random.random((3, 2), np.float32),
        )
        named = {f"input{i}": array for i, array in enumerate(arrays)}
        for ours, expected in zip(client.infer("stock", named, ["output0", "output1"]), Stock()(*arrays), strict=True):
            np.testing.assert_allclose(ours, expected, rtol=1e-5)
    assert "axis 1 of 'input0' is 5, axis 1 of 'input1' is 4" in client.refusal(
        "stock", named | {"input1": arrays[1][:, :4]}, []
    )
    assert "must have the shape [3, 2]" in client.refusal("stock", named | {"input2": arrays[2].T}, [])
    many = {name: np.ones((101, 2), named[name].dtype) for name in ("input0", "input1")}
    assert "from 1 to 100" in client.refusal("stock", named | many, [])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"] > 50)", b"] > 100)", "a `max` of its own"),
        (b'"cpu"', b'"cuda"', "built for cuda"),
        (b'"AOTI_CPU_ISA": "', b'"AOTI_CPU_ISA": "AVX1024 ', "features avx1024"),
    ],
)
def test_a_package_that_could_be_misread_is_refused(stock, tmp_path, old, new, message):
    with zipfile.ZipFile(stock) as source, zipfile.ZipFile(tmp_path / "other.pt2", "w") as target:
        for name in source.namelist():
            target.writestr(
                name, source.read(name).replace(old, new) if name.endswith((".json", ".cpp")) else source.read(name)
            )
    with pytest.raises(LtserveError, match=message):
        open_any(tmp_path / "other.pt2").native()


@pytest.mark.slow
def test_a_rebuilt_package_runs_in_stock_pytorch(built, tmp_path):
    package, module = built
    assert "image, FP32 [-1, 3, 8, 8]" in run("lt-compile", package, "--inspect").stdout
    assert "--quant does not apply to a tensor model" in refusal(
        "lt-compile", package, "--quant", "int8", "-o", tmp_path / "x.pt2"
    )
    rebuilt, arrays = compile_package(package, tmp_path / "again.pt2"), inputs(300)
    np.savez(tmp_path / "inputs.npz", **arrays)
    script = (
        "import sys, numpy, torch; given = numpy.load('inputs.npz');"
        "model = torch._inductor.aoti_load_package(sys.argv[1]);"
        "numpy.save('scores.npy', model(*(torch.tensor(given[name]) for name in ('image', 'ids', 'keep')))[0]);"
        "assert 'ltserve' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, rebuilt], cwd=tmp_path, check=True, timeout=300)
    np.testing.assert_allclose(np.load(tmp_path / "scores.npy"), eager(module, arrays)["scores"], atol=1e-5)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("* self.gain", "* (2 if image.sum() > 0 else 1)", r"exporting the model failed at line 17 of .*model.py"),
        ("* self.gain", "* (2 if len(image) > 3 else 1)", r"exporting the model failed .*line 17 of .*model.py"),
        ("* self.gain", "* self.gain.add_(1)", "changes module.gain as it runs"),
        ("scores + torch.tensor(0.5)", "scores.sum(0)", r"'scores' has the shape \[10\]"),
        ('"scores", "label"]', '"scores", "class"]', "names \\['class'\\]"),
        ("image, ids, keep):", "image, keep, ids):", "inputs go by position, so 'ids'"),
        ("Linear(288, 10)", "LazyLinear(10)", "run it once in build"),
        ("[[1, 2]]", "[[1, 2], [3, 4]]", r"the examples have \[1, 2\]"),
    ],
)
def test_a_module_that_cannot_be_batched_is_refused(tmp_path, old, new, message):
    (tmp_path / "model.py").write_text(PROGRAM.replace(old, new))
    with pytest.raises(LtserveError, match=message):
        tensor_model.trace(load(BuildSpec(str(tmp_path / "model.py"))))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("new", "message"),
    [("- image.mean()", "depends on the others in its batch"), ("* torch.rand(10)", "does not match the eager one")],
)
def test_the_check_at_build_time_can_fail(tmp_path, new, message):
    (tmp_path / "model.py").write_text(PROGRAM.replace("* self.gain", new))
    assert message in refusal("lt-compile", tmp_path / "model.py", "-o", tmp_path / "out.pt2")
    assert not (tmp_path / "out.pt2").exists()


@pytest.mark.slow
def test_resnet_50():
    images = {"pixel_values": np.random.default_rng(0).standard_normal((3, 3, 224, 224), np.float32)}
    expected = eager(runpy.run_path(ROOT / "examples/resnet.py")["build"]().module, images).logits
    with serving(ROOT / "examples/resnet.py") as server:
        for protocol in "grpc", "http", "json":
            with Client(server, protocol) as client:
                np.testing.assert_allclose(*client.infer("resnet", images, ["logits"]), expected, atol=1e-3, rtol=0)
