"""Importing this registers each op's ttnn call. Only a plan needs those."""

import tessella.ops.attention._ttnn
import tessella.ops.conv._ttnn
import tessella.ops.copy._ttnn
import tessella.ops.elementwise._ttnn
import tessella.ops.gather._ttnn
import tessella.ops.group_norm._ttnn
import tessella.ops.heads._ttnn
import tessella.ops.mask._ttnn
import tessella.ops.matmul._ttnn
import tessella.ops.norm.ttnn._call
import tessella.ops.pool._ttnn
import tessella.ops.reduce._ttnn
import tessella.ops.reshard._ttnn
import tessella.ops.rope._ttnn
import tessella.ops.row_kernel._ttnn
import tessella.ops.sampling._ttnn
import tessella.ops.scan._ttnn
import tessella.ops.softmax._ttnn
import tessella.ops.transpose._ttnn
import tessella.ops.upsample._ttnn  # noqa: F401
