"""Our whole use of AOTInductor, and of torch's private interfaces, so that a new torch needs changes here alone."""

import os
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ltserve.spec.errors import LtserveError

_C_TYPES = {"Tensor": "AtenTensorHandle", "Optional[Tensor]": "AtenTensorHandle*", "int": "int64_t", "float": "double"}


class Runner:
    """A compiled graph with one output, on weights that stay ours.

    The public loader unpacks a copy of the graph for each process, and runs the C++ compiler to word a warning.
    """

    def __init__(self, library: Path, constants: Mapping[str, Tensor]) -> None:
        try:
            self._runner = torch._C._aoti.AOTIModelContainerRunnerCpu(str(library), 1)
        except RuntimeError as error:
            raise LtserveError(f"cannot load the compiled graph: {error}") from None
        names = self._runner.get_constant_names_to_original_fqns()
        self._constants = {name: constants[original] for name, original in names.items()}
        self._runner.update_constant_buffer(self._constants, False, True, user_managed=True)

    def run(self, inputs: list[Tensor]) -> Tensor:
        return self._runner.run(inputs)[0]


def gloo(store: Any, name: str, member: int, size: int, address: str, timeout: timedelta) -> Any:
    """A group that listens on `address` alone. The public way to one takes an interface's name, or every address."""
    kind: Any = torch.distributed.ProcessGroupGloo
    options = kind._Options()
    options._devices, options._timeout, options._threads = [kind.create_device(hostname=address)], timeout, 1
    return kind(torch._C._distributed_c10d.PrefixStore(name, store), member, size, options)


def can_choose_cpu() -> bool:
    """Older versions of torch always compile for the machine at hand."""
    from torch._inductor import config

    return hasattr(config.cpp, "march")


def compile_graph(
    program: "torch.export.ExportedProgram", ops: Sequence[Any], folder: Path, *, cxx: str, march: str | None
) -> list[Path]:
    """The graph's library, without its weights, and the files that belong beside it."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
    import torch._inductor

    options: dict[str, Any] = {
        "aot_inductor.package": True,
        "aot_inductor.package_constants_in_so": False,
        "aot_inductor.precompile_headers": False,
        "aot_inductor.check_lowerbound": False,  # torch's own input checks would refuse a size of 1
        # A direct call takes under a microsecond; through the proxy executor, an op takes over two.
        "aot_inductor.custom_ops_to_c_shims": {op: [declaration(op)] for op in ops},
        # Small weights would be written into the code with the placeholder values that they have now.
        "always_keep_tensor_constants": True,
        # Whatever Inductor generates for a user's own maths runs on one thread, so no count is baked in.
        "cpp.threads": 1,
        "cpp.cxx": (None, cxx),
        "cpp.vec_isa_ok": True,  # spares a trial compile for each instruction set
        "compile_threads": 1,
        "size_asserts": False,
        "alignment_asserts": False,
    }
    if march:
        options |= {"cpp.march": march, "cpp.simdlen": 256 if march == "x86-64-v3" else 1}
    assert program.example_inputs is not None
    files: Any = torch._inductor.aot_compile(
        program.module(check_guards=False), *program.example_inputs, options=options
    )
    return [Path(file) for file in files if isinstance(file, str) and file.endswith((".so", ".json"))]


def declaration(op: Any) -> str:
    """Of the C entry point that the kernel library has for `op`."""
    schema = op._schema
    parameters = [f"{_C_TYPES[str(argument.type)]} {argument.name}" for argument in schema.arguments]
    parameters += [f"AtenTensorHandle* out{i}" for i in range(len(schema.returns))]
    return f"AOTITorchError aoti_torch_cpu_{schema.name.partition('::')[2]}({', '.join(parameters)})"
