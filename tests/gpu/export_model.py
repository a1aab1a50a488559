"""Exports a model for an H100 with fake tensors, without a GPU, and prints each graph's ops.

python -m tests.gpu.export_model FOLDER
"""

import json
import sys

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from ltserve.compile import precision
from ltserve.compile.export import export
from ltserve.kernels import build, device, library, ops
from ltserve.kernels.device import Device
from ltserve.models import program, sharding
from ltserve.models.checkpoint import store_of
from ltserve.spec.layout import Layout
from ltserve.spec.options import BuildSpec
from ltserve.spec.target import Target

WITH_FEW_FLAG = {"matmul": 6, "expert_linear": 9}  # where the argument `few` is


def main(folder):
    spec, ours = BuildSpec(folder, quant="fp8", kv_dtype="fp8"), Device(Target("sm_90"), torch.device("cuda", 0))
    model = program.load(spec).model
    precision.assign(model, store_of(model.checkpoint), spec, {}, ours.target)
    library.load(build.library(), 1)
    ops.register_shape_rules()
    whole, fake = export(model), FakeTensorMode(allow_non_fake_inputs=True)
    with device.using(ours), fake:
        graphs = export(sharding.shard_for_rank(model, Layout(), 0), 0, whole).graphs
    found = {}
    for role, graph in graphs.items():
        nodes = graph.program.graph.nodes
        calls = {str(node.target) for node in nodes if node.op == "call_function" and "ltserve" in str(node.target)}
        (out,) = graph.program.graph.output_node().all_input_nodes
        few = {node.args[at] for node in nodes for op, at in WITH_FEW_FLAG.items() if f".{op}." in str(node.target)}
        found[role] = {"ops": sorted(calls), "device": str(out.meta["val"].device), "few": sorted(few)}
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
