"""Collects the kernels that a port calls, and prints its `kernels.py`."""

import importlib.resources
import re

from tessella.core._timing import timing
from tessella.ops.rows._op import RowOp
from tessella.porting._names import Names
from tessella.porting.kernels._functions import function_source, quoted


class Kernels:
    def __init__(self) -> None:
        self.names: dict[RowOp, str] = {}
        self._taken = Names(re.findall(r"^(?:def|class|import) (\w+)", _text("launching.py"), re.M))

    def name_of(self, op: RowOp) -> str:
        """Equal launches share a function."""
        if op not in self.names:
            self.names[op] = self._taken.new(op.name)
        return self.names[op]

    def source(self) -> str:
        source = _text("launching.py")
        for name, header in (("DATAFLOW", "dataflow.h"), ("COMPUTE", "vector_unit.h")):
            filled = f"{name}_HEADER = {quoted(_text(header))}\n"
            source = source.replace(f'{name}_HEADER = ""\n', filled)
        functions = (function_source(name, timing(op).op) for op, name in self.names.items())
        return "\n\n".join([source, *functions])


def check_kernel(op: RowOp) -> None:
    """Raises `NoCallError` unless it can be printed."""
    function_source(op.kind, timing(op).op)


def _text(name: str) -> str:
    return (importlib.resources.files(__package__) / name).read_text("utf-8")
