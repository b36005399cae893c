"""Binds ordinary JAX ops to the arithmetic of the kernels that they are priced as. Internal.

The first stage of `offload` asks the ops' patterns which ordinary ops one kernel computes. It
settles that kernel's formats and options, and binds the ops as `Exact`, which holds both them and
the recipe.

- Its lowering computes with the recipe, and keeps the ops where the second stage reads them and XLA
  drops them. Its tag has the settled kernel, which is the one that the plan launches.
- `vmap` and `grad` transform the ops, and the result is bound again. So no kernel needs a backward
  recipe.
- `compare` walks the jaxpr, and runs each `Exact` both ways: its recipe, and its ops in float32.
"""
