"""A gRPC client made by protoc from the shipped proto, as a user's would be."""

import importlib
import sys
import tempfile
from importlib import resources

import grpc
import pytest
from grpc_tools import protoc

PROTOS = resources.files("ltserve") / "proto"


def compile_protos(*arguments):
    assert not protoc.main(["protoc", f"-I{PROTOS}", f"-I{resources.files('grpc_tools') / '_proto'}", *arguments])


with tempfile.TemporaryDirectory() as folder:
    compile_protos(f"--python_out={folder}", f"--grpc_python_out={folder}", "ltserve.proto")
    sys.path.append(folder)
    pb, stubs = importlib.import_module("ltserve_pb2"), importlib.import_module("ltserve_pb2_grpc")
    sys.path.remove(folder)


def channel(server):
    return grpc.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)])


def failure(call, *arguments, **options):
    with pytest.raises(grpc.RpcError) as caught:
        reply = call(*arguments, **options)
        list(reply) if hasattr(reply, "__next__") else None
    return caught.value.code().name, caught.value.details()
