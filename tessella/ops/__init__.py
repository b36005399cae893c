"""The ops, a folder each. Importing a folder's patterns, or else its class, registers it. Internal.

What `offload` launches for ordinary ops, on Tensix and then on an IPU:

- Elementwise ops and casts: pages stream through each core, and equal shards are worked on in
  place. An IPU runs a six-worker vertex, and `a + s * b` is one.
- `dot_general`: operands are multicast over a line or a grid of cores, or each core takes some of a
  batch. Weights that are width-sharded in DRAM are read by `num_workers_per_dram_bank` cores beside
  each bank. An IPU uses the AMP unit, with panels from the exchange.
- `ragged_dot`: a batch of matmuls on both.
- Attention: flash attention, with launches that split and join the heads and that make one additive
  mask. Only a single query takes the decode kernel. An IPU takes panels of keys for some queries of
  a head.
- Convolutions and pooling: a reshard, a halo that gathers the windows, and the kernel. An image too
  large for L1 is cut into slices. An IPU has a matmul for each group, and vertices for pooling.
- Nearest upsampling: each pixel of a row-major image is written several times. An IPU copies.
- Softmax, reductions, `argmax`, `sort` and `top_k`: a core takes whole page rows, and the mean of a
  small image is a pool. An IPU runs vertices, with an exchange if a sum spans tiles.
- `cumsum` and `cumprod`: their axis is transposed to the front, and whole pages are combined.
- Transposes, `gather`, `flip`, `scatter`, slices, updates, `concatenate` and `pad`: a copy, by rows
  if the last two axes do not stay last. On an IPU, an exchange.
"""

import tessella.ops.attention._patterns
import tessella.ops.collective._op
import tessella.ops.conv._patterns
import tessella.ops.copy._patterns
import tessella.ops.dataflow._op
import tessella.ops.elementwise._patterns
import tessella.ops.gather._patterns
import tessella.ops.group_norm._patterns
import tessella.ops.heads._patterns
import tessella.ops.mask._op
import tessella.ops.matmul._patterns
import tessella.ops.move._op
import tessella.ops.norm._patterns
import tessella.ops.pool._patterns
import tessella.ops.quantize._op
import tessella.ops.reduce._patterns
import tessella.ops.reshard._op
import tessella.ops.rope._patterns
import tessella.ops.row_kernel._op
import tessella.ops.sampling._patterns
import tessella.ops.scan._patterns
import tessella.ops.softmax._patterns
import tessella.ops.tile_map._op
import tessella.ops.transpose._patterns
import tessella.ops.upsample._patterns  # noqa: F401
