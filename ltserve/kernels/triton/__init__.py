"""The ops for a GPU. Activations stay float32 between them, and are rounded on their way into the tensor cores.

A token's bits do not depend on its company here either. A step of few tokens spreads a sum over several programs, and
a step of many gives it to one, but both cut it at the same places and add the pieces in the same order.

Inductor copies a kernel's source, with the functions and constants that it names. So kernels name those directly, never
through a module, and no two have one name.
"""
