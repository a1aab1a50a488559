"""Inductor's C++ is read if it has the form that we know, and refused otherwise."""

import pytest

from ltserve.package import graph_inputs
from ltserve.spec.call import DynamicDim, TensorPort
from ltserve.spec.errors import LtserveError

SOURCE = """
    : AOTInductorModelBase(1, 1, 0, device_str, true) {
AOTI_NOINLINE static void check_input_0(AtenTensorHandle* input_handles) {
    ConstantHandle arg0_1 = ConstantHandle(input_handles[0]);
    int32_t arg0_1_expected_dtype = aoti_torch_dtype_float32();
    if (arg0_1_size[0] < 2) { throw; }
    if (arg0_1_size[0] > 100) { throw; }
    if (3 != arg0_1_size[1]) { throw; }
    if (1 != arg0_1_stride[1]) { throw; }
}
    int64_t s0 = arg0_1_size[0];
"""


def test_an_inputs_dtype_shape_and_bounds_are_read():
    assert graph_inputs.read(SOURCE) == ([TensorPort("input0", "FP32", (-1, 3))], [DynamicDim([(0, 0)], 1, 100)])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("AOTInductorModelBase", "ModelBase", "the model's constructor"),
        ("check_input_0", "check_0", "the check of input0"),
        ("3 != arg0_1_size[1]", "arg0_1_size[1] != 3", "input0's sizes or strides"),
        ("> 100", ">= 101", "input0's sizes or strides"),
        ("_stride[", "_step[", "input0's sizes or strides"),
    ],
)
def test_code_in_another_form_is_refused(old, new, message):
    with pytest.raises(LtserveError, match=f"we cannot read .*{message}"):
        graph_inputs.read(SOURCE.replace(old, new))
