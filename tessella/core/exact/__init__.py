"""Binds ordinary JAX ops to the arithmetic of the kernels that they are priced as. Internal."""
