import inspect
from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from ltserve.spec.call import DATATYPE_OF
from ltserve.spec.errors import LtserveError


class TensorModel:
    """Any module that `torch.export` can trace, to be served over the Open Inference Protocol.

    The module is called with `inputs` by position. The first dimension of each input and output is the batch, and
    the others stay as in the examples. `outputs` names what it returns: a tensor, a tuple, or entries of a mapping.
    """

    def __init__(self, module: nn.Module, inputs: Mapping[str, Tensor], outputs: Sequence[str]) -> None:
        if not isinstance(module, nn.Module):
            raise LtserveError(f"a TensorModel needs a torch.nn.Module, not a {type(module).__name__}")
        if not isinstance(inputs, Mapping) or isinstance(outputs, str) or not inputs or not outputs:
            raise LtserveError('a TensorModel needs inputs={"name": example, ...} and outputs=["name", ...]')
        for names in list(inputs), list(outputs):
            if not all(isinstance(name, str) and name for name in names) or len(set(names)) < len(names):
                raise LtserveError(f"inputs and outputs each need a unique name, and these are {names}")
        for name, example in inputs.items():
            if not isinstance(example, Tensor) or not example.ndim or not example.numel():
                raise LtserveError(f"the example for {name!r} must be a tensor with a batch of at least one")
            datatype_of(name, example)
        parameters = list(inspect.signature(module.forward).parameters)
        for place, name in enumerate(inputs):
            if name in parameters and parameters.index(name) != place:
                raise LtserveError(
                    f"inputs go by position, so {name!r} would not reach the parameter of that name in "
                    f"forward({', '.join(parameters[:8])}); reorder them, or wrap the module"
                )
        if len(batches := {len(example) for example in inputs.values()}) > 1:
            raise LtserveError(f"the first dimension is the batch, and the examples have {sorted(batches)} there")
        self.module, self.inputs, self.outputs = module, dict(inputs), list(outputs)


def datatype_of(name: str, tensor: Tensor) -> str:
    if (dtype := str(tensor.dtype).removeprefix("torch.")) not in DATATYPE_OF:
        raise LtserveError(f"{name!r} is {dtype}, which the Open Inference Protocol cannot carry")
    return DATATYPE_OF[dtype]
