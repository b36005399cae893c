"""The graph that a function is read into, from a jaxpr or from StableHLO, and its passes.

It has single-assignment nodes, with regions for calls, loops, branches and `shard_map`. The two
importers give ops the same names, so passes serve both. Its readers are `offload`'s two stages, and
`tile_map`, which lists the passes and the temporaries of one shard's jaxpr.

A matcher compares no lists of ops, and trusts no sample. It proves that the nodes compute its
kernel's function on every input, but for rounding: by algebra (`_spread.py`), or by trying every
input. What it cannot prove stays unfused. tests/compiler/test_near_misses.py holds that.
"""
