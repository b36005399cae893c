"""Tenstorrent's kernel language, tt-lang, with the chip's arithmetic, cycles and a race detector.

The names mean what they do in tt-lang-sim 1.1.6. No control flow depends on data, so running each
thread's Python once for each node records a tile program. `call` makes a JAX function of that.
"""

from tessella.ttl import block, math
from tessella.ttl._buffers import make_dataflow_buffer_like
from tessella.ttl._call import call
from tessella.ttl._copies import GroupTransfer, copy
from tessella.ttl._operations import compute, datamovement, grid_size, node, operation, signpost
from tessella.ttl._pipes import Pipe, PipeNet
from tessella.ttl._tensors import TILE_SHAPE

__all__ = [
    "TILE_SHAPE",
    "GroupTransfer",
    "Pipe",
    "PipeNet",
    "block",
    "call",
    "compute",
    "copy",
    "datamovement",
    "grid_size",
    "make_dataflow_buffer_like",
    "math",
    "node",
    "operation",
    "signpost",
]
