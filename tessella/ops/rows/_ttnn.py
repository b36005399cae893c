"""The call of a generated kernel, which a port defines in its `kernels.py`."""

from tessella.core._ttnn_calls import Shape
from tessella.core.programs._layout import Operand
from tessella.core.rows._job import Job


def shape_in(job: Job, array: Operand) -> Shape:
    """Returns a shape in which ttnn's pages are the kernel's."""
    paged = job.layout.tensor(array)
    return paged.groups, 1, paged.rows, paged.width
