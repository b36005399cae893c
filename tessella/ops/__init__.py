"""The ops, a folder each. Importing one's class registers it. Internal."""

import tessella.ops.attention._op
import tessella.ops.collective._op
import tessella.ops.conv._op
import tessella.ops.copy._op
import tessella.ops.elementwise._op
import tessella.ops.gather._op
import tessella.ops.group_norm._op
import tessella.ops.heads._op
import tessella.ops.matmul._op
import tessella.ops.move._op
import tessella.ops.norm._op
import tessella.ops.pool._op
import tessella.ops.quantize._op
import tessella.ops.reduce._op
import tessella.ops.reshard._op
import tessella.ops.rope._op
import tessella.ops.row_kernel._op
import tessella.ops.sampling._op
import tessella.ops.scan._op
import tessella.ops.softmax._op
import tessella.ops.tile_map._op
import tessella.ops.transpose._op  # noqa: F401
