"""The GPU ops. Activations stay float32 between them, and are rounded as they enter the tensor cores.

The kernels are batch invariant. With `few` tokens a reduction is split over several programs (split-K), and with many
it runs in one, but both cut it at the same points and add the partial sums in the same order.

Inductor copies a kernel's source with the functions and constants that it refers to. So kernels refer to those by bare
name, never through a module, and the names are unique in this package.
"""
