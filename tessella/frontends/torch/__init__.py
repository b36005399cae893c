"""Turns a PyTorch module into a plain JAX function, so that the compiler needs no importer for it.

1. `_exporting` has `torch.export` trace the module. Torch then removes updates in place, and
   decomposes each op that the table in `ops/` lacks. The others stay whole, since their
   decompositions would hide norms and attention from the compiler.
2. `_constants` has torch work out all that depends on neither the inputs nor the weights.
3. `_program` goes through what is left, and calls the table's rule for each op.

Only `_api` can be imported without torch.
"""
