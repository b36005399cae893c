"""A user's row kernel is ported as the kernel that is generated from it."""

from tessella.core._ttnn_calls import ttnn_call
from tessella.ops.row_kernel._op import RowKernel
from tessella.ops.rows._ttnn import generated_call

ttnn_call(RowKernel.kind)(generated_call)
