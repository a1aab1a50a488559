"""Every use of AOTInductor and of torch's private interfaces, so that a torch upgrade changes only this file."""

import functools
import importlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ltserve.spec.errors import LtserveError

_C_TYPES = {"Tensor": "AtenTensorHandle", "Optional[Tensor]": "AtenTensorHandle*", "int": "int64_t", "float": "double"}


class GraphRunner:
    """Runs a compiled graph that has one output, reading the caller's weights without copying them.

    torch's public loader unpacks a copy of the graph for each process, and runs the C++ compiler to print a warning.
    """

    def __init__(self, library: Path, constants: Mapping[str, Tensor], device: torch.device) -> None:
        self._runner = load(library, device)
        names = self._runner.get_constant_names_to_original_fqns()
        self._constants = {name: constants[original] for name, original in names.items()}
        self._runner.update_constant_buffer(self._constants, False, True, user_managed=True)

    def run(self, inputs: list[Tensor]) -> Tensor:
        output: Tensor = self._runner.run(inputs)[0]
        return output


def load(library: Path, device: torch.device | None = None) -> Any:
    """Loads a compiled graph and returns its runner, whose `run` maps a list of tensors to a list of tensors."""
    runners: Any = torch._C._aoti
    try:
        if device and device.type == "cuda":
            # The cubins are in the same folder. Single-threaded mode records no events, which CUDA graphs forbid.
            return runners.AOTIModelContainerRunnerCuda(str(library), 1, str(device), str(library.parent), True)
        return runners.AOTIModelContainerRunnerCpu(str(library), 1)
    except RuntimeError as error:
        raise LtserveError(f"cannot load the compiled graph: {error}") from None


def is_traced(tensor: Tensor) -> bool:
    """Whether `tensor` is a fake tensor from tracing, with a shape but no values."""
    return torch._subclasses.fake_tensor.is_fake(tensor)


def at_most(size: int, limit: int) -> bool:
    """Whether `size <= limit`. A symbolic size must satisfy that over its whole range, and gets no guard."""
    if isinstance(size, int):
        return size <= limit
    return torch.fx.experimental.symbolic_shapes.statically_known_true(size <= limit)


def nccl(store: Any, name: str, rank: int, size: int, timeout: timedelta) -> Any:
    c10d: Any = torch._C._distributed_c10d
    return c10d.ProcessGroupNCCL(c10d.PrefixStore(name, store), rank, size, timeout)


def all_gather(backend: Any, out: Tensor, x: Tensor) -> None:
    backend._allgather_base(out, x).wait()


def gloo(store: Any, name: str, rank: int, size: int, address: str, timeout: timedelta) -> Any:
    """A Gloo process group that listens only on `address`. The public API takes an interface, or listens on all."""
    kind: Any = torch.distributed.ProcessGroupGloo
    options = kind._Options()
    options._devices, options._timeout, options._threads = [kind.create_device(hostname=address)], timeout, 1
    return kind(torch._C._distributed_c10d.PrefixStore(name, store), rank, size, options)


def cpu_flash(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float) -> Any:
    """CPU flash attention that also returns the log-sum-exp, which the public function does not."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=bias, scale=scale)


def cpu_flash_backward(tensors: Sequence[Tensor], bias: Tensor | None, scale: float) -> Any:
    """The backward of `cpu_flash`. `tensors` are the output's gradient, q, k, v, the output and the log-sum-exp."""
    op = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    return op(*tensors, 0.0, False, attn_mask=bias, scale=scale)


def scaled_matmul(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor) -> Tensor:
    """An FP8 matmul of a row-major and a column-major matrix, summed in float32."""
    return torch._scaled_mm(a, b, a_scale, b_scale, out_dtype=torch.float32)


def orthogonalize(matrix: Tensor) -> Tensor:
    """The Newton-Schulz iteration of `torch.optim.Muon`, in bf16. That class cannot step a matrix that is sharded."""
    muon: Any = importlib.import_module("torch.optim._muon")
    coefficients = muon.DEFAULT_A, muon.DEFAULT_B, muon.DEFAULT_C
    out: Tensor = muon._zeropower_via_newtonschulz(matrix, coefficients, muon.DEFAULT_NS_STEPS, muon.EPS)
    return out


def check_toolkit() -> None:
    """Checks for the CUDA or ROCm headers, which compiling a GPU graph needs and torch does not ship."""
    from torch.utils import cpp_extension

    name, header = ("ROCM_HOME", "hip/hip_runtime.h") if torch.version.hip else ("CUDA_HOME", "cuda.h")
    if not (home := getattr(cpp_extension, name)) or not Path(home, "include", header).exists():
        raise LtserveError(
            f"compiling for a GPU needs {header}; install the toolkit and set {name} to its folder, "
            "or use --device cpu. Serving a .pt2 needs none"
        )


def can_choose_cpu() -> bool:
    """Whether this torch can compile for another CPU. Older versions always compile for the host."""
    from torch._inductor import config

    return hasattr(config.cpp, "march")


def compile_graph(
    program: "torch.export.ExportedProgram",
    ops: Sequence[Any],
    folder: Path,
    *,
    cxx: str,
    march: str | None,
    rewrite: Callable[[Any], None] | None = None,
) -> list[Path]:
    """Compiles a graph without its weights. Returns its shared library and the files that must stay beside it."""
    options = {
        "aot_inductor.package_constants_in_so": False,
        # A direct call takes under a microsecond; through the proxy executor, an op takes over two.
        "aot_inductor.custom_ops_to_c_shims": {op: [declaration(op)] for op in ops},
        # Small weights would be written into the code with the placeholder values that they have now.
        "always_keep_tensor_constants": True,
        # Code that Inductor generates for a model's own ops runs on one thread, so no thread count is baked in.
        "cpp.threads": 1,
        # A GPU wrapper only launches hundreds of kernels, and a CUDA graph replays it, so optimizing it gains nothing.
        **({} if ops else {"aot_inductor.compile_wrapper_opt_level": "O0"}),
    }
    if any("reduce" in str(node.target) for node in program.graph.nodes):
        # Every rank must run independent all-reduces, such as of routed and shared experts, in the same order.
        options |= {"reorder_for_peak_memory": False, "reorder_for_locality": False}
    with _uncopied_buffers(folder), _kernels_analysed_once():
        return [file for file in _compile(program, options, folder, cxx, march, rewrite) if file.suffix != ".cpp"]


@contextmanager
def _uncopied_buffers(folder: Path) -> Iterator[None]:
    """Stops Inductor from cloning each buffer in case it is mutated. Ours are placeholders as large as the model."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
    inductor: Any = importlib.import_module("torch._inductor.compile_fx")
    clone, inductor.clone_preserve_strides = inductor.clone_preserve_strides, lambda buffer: buffer
    try:
        yield
    finally:
        inductor.clone_preserve_strides = clone


@contextmanager
def _kernels_analysed_once() -> Iterator[None]:
    """To learn what a Triton kernel writes, torch generates its IR several times for each launch. Layers are alike, so
    this keeps the IR by kernel and argument types.
    """
    wrap: Any = importlib.import_module("torch._higher_order_ops.triton_kernel_wrap")
    generate, parse, generated = wrap.generate_ttir, wrap.ttir_to_functions, dict[object, Any]()

    def generate_once(kernel: Any, arguments: dict[str, Any], descriptors: Any) -> Any:
        kinds = (  # a tensor has a dtype, and a symbolic size has neither that nor a value
            (name, repr(value) if isinstance(value, int | float | str | None) else getattr(value, "dtype", None))
            for name, value in arguments.items()
        )
        # A launch that sets `num_warps` gets an autotuner of its own, so the key has the function inside.
        tuned = [config.kwargs for config in getattr(kernel, "configs", ())]
        if (key := (kernel.fn, repr(tuned), *kinds)) not in generated:
            generated[key] = generate(kernel, arguments, descriptors)
        return generated[key]

    wrap.generate_ttir, wrap.ttir_to_functions = generate_once, functools.cache(parse)
    try:
        yield
    finally:
        wrap.generate_ttir, wrap.ttir_to_functions = generate, parse


def compile_whole(program: "torch.export.ExportedProgram", folder: Path, *, cxx: str, march: str | None) -> list[Path]:
    """Compiles a standalone library, with its weights and none of our ops. Returns it and its companion files."""
    # Freezing folds norms into convolutions, fuses activations into them, and packs their weights once.
    with torch.no_grad(), _any_batch_for_convolutions():
        return _compile(program, {"freezing": True, "cpp.dynamic_threads": True}, folder, cxx, march)


@contextmanager
def _any_batch_for_convolutions() -> Iterator[None]:
    """Stops tracing from guarding on eager's choice of convolution backend, which would limit batches to under 16."""
    select = torch._C._select_conv_backend

    def unguarded(input: Any, *arguments: Any, **options: Any) -> Any:  # torch 2.11 passes it by that name
        with input.fake_mode.shape_env.suppress_guards():
            return select(input, *arguments, **options)

    torch._C._select_conv_backend = unguarded
    try:
        yield
    finally:
        torch._C._select_conv_backend = select


def _compile(
    program: "torch.export.ExportedProgram",
    options: dict[str, Any],
    folder: Path,
    cxx: str,
    march: str | None,
    rewrite: Callable[[Any], None] | None = None,
) -> list[Path]:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
    import torch._inductor

    options = options | {
        "aot_inductor.package": True,
        "aot_inductor.precompile_headers": False,
        "aot_inductor.check_lowerbound": False,  # torch's own input checks would refuse a size of 1
        "cpp.cxx": (None, cxx),
        "cpp.vec_isa_ok": True,  # spares a trial compile for each instruction set
        "compile_threads": 1,
        "size_asserts": False,
        "alignment_asserts": False,
    }
    if march:
        options |= {"cpp.march": march, "cpp.simdlen": 256 if march == "x86-64-v3" else 1}
    assert program.example_inputs is not None
    module = program.module(check_guards=False)
    if rewrite:
        rewrite(module)
    files: Any = torch._inductor.aot_compile(module, *program.example_inputs, options=options)
    kinds = ".so", ".json", ".wrapper.cpp", ".cubin", ".hsaco"
    return [Path(file) for file in dict.fromkeys(files) if isinstance(file, str) and file.endswith(kinds)]


def graph_json(program: "torch.export.ExportedProgram") -> bytes:
    """Serializes the graph in torch's versioned schema, without the tensors, which `torch.export.save` would pickle."""
    from torch._export.serde import serialize as serde

    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # it has the paths of the machine that compiled it
    return serde.serialize(program).exported_program


def from_graph_json(
    text: bytes, tensors: Mapping[str, Tensor], examples: tuple[Tensor, ...]
) -> "torch.export.ExportedProgram":
    from torch._export.serde import schema
    from torch._export.serde import serialize as serde

    graph = serde._bytes_to_dataclass(schema.ExportedProgram, text)
    specs = graph.graph_module.signature.input_specs
    parameters = [spec.value.parameter_name for spec in specs if spec.type == "parameter"]
    buffers = [spec.value.buffer_name for spec in specs if spec.type == "buffer" and spec.value.persistent]
    state: dict[str, Tensor] = {name: torch.nn.Parameter(tensors[name], requires_grad=False) for name in parameters}
    state |= {name: tensors[name] for name in buffers}
    constants = {name: tensor for name, tensor in tensors.items() if name not in state}
    given: Any = examples, {}
    return serde.ExportedProgramDeserializer().deserialize(graph, state, constants, given)


def declaration(op: Any) -> str:
    """The declaration of the kernel library's C entry point for `op`."""
    schema = op._schema
    parameters = [f"{_C_TYPES[str(argument.type)]} {argument.name}" for argument in schema.arguments]
    parameters += [f"AtenTensorHandle* out{i}" for i in range(len(schema.returns))]
    return f"AOTITorchError aoti_torch_cpu_{schema.name.partition('::')[2]}({', '.join(parameters)})"
