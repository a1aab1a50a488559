"""The GPU and the training precision that the Triton kernels specialize for. `device.using` sets them."""

from ltserve.spec.target import CPU, Precision, Target

target: Target = CPU
precision: Precision = "auto"
