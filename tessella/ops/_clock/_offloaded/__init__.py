"""Prices the ordinary ops of an offloaded function as stock kernels.

That happens on StableHLO, like the rest of the clock, so it is after vmap, grad and remat.
"""
