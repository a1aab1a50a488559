"""The GPU ops. Each takes and gives float32, and rounds its activations as they enter the tensor cores.

A compiled graph runs them fused, with 16-bit or FP8 activations between the kernels; see `fusion`. That changes no bit.

The kernels are batch invariant. With `few` tokens a reduction is split over several programs (split-K), and with many
it runs in one, but both cut it at the same points and add the partial sums in the same order.

Inductor copies a kernel's source with the functions and constants that it refers to. So kernels refer to those by bare
name, never through a module, and the names are unique in this package.
"""
