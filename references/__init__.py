"""What every op computes, in pure `jax.numpy`: one module a family.

A reference widens to f32, computes in f32 and rounds once. It checks no arguments and imports
nothing from the library. Kernels are tested against it, and gradients are taken from it.
"""
