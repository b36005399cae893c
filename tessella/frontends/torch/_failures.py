"""Says in one line why a module cannot be imported, and where."""

import pathlib
import re
import traceback
from typing import Any

import torch

from tessella.errors import TessellaError, UnsupportedError, _ArgumentError

_LONGEST_MESSAGE = 200
_FRAME = re.compile(r'File "(.*)", line (\d+)')
_ON_DATA = (
    *("GuardOnDataDependentSymNode", "PendingUnbackedSymbolNotFound"),
    *("DataDependentOutputException", "DynamicOutputShapeException"),
)


def explained(error: Exception, module: torch.nn.Module) -> TessellaError:
    """Returns the error for a trace that has failed. It names the innermost submodule."""
    paths = {id(part): path for path, part in module.named_modules()}
    place = type(module).__name__
    for frame, line in traceback.walk_tb(error.__traceback__):
        if id(part := frame.f_locals.get("self")) in paths and not _is_torchs(frame):
            file = pathlib.Path(frame.f_code.co_filename).name
            place = _named(paths[id(part)], type(part).__name__) + f" at {file}:{line}"
    if type(error).__name__ in _ON_DATA:
        return depends_on_data(place)
    message = str(error).strip().partition("\n")[0][:_LONGEST_MESSAGE].rstrip(".")
    return _ArgumentError(
        f"{place} raised {type(error).__name__} under torch.export: {message}. Check that the "
        "module takes these inputs, and uses only torch's ops on them"
    )


def depends_on_data(place: str) -> UnsupportedError:
    return UnsupportedError(
        f"{place} has control flow or a shape that depends on data; keep that in tensors of fixed "
        "shapes, with torch.where or torch.cond"
    )


def place_of(node: Any, model: str) -> str:
    """Returns the submodule and the line that an op comes from."""
    path, kind = innermost_module(node)
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")[-1:]
    lines = (f" at {pathlib.Path(file).name}:{line}" for file, line in frames)
    return _named(path, kind.rpartition(".")[2] if path else model) + "".join(lines)


def innermost_module(node: Any) -> tuple[str, str]:
    """Returns its path in the user's module, and the name of its class."""
    path, kind = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
    return path.partition(".")[2], str(kind)


def _named(path: str, kind: str) -> str:
    return f"{path} ({kind})" if path else kind


def _is_torchs(frame: Any) -> bool:
    is_call = frame.f_code.co_name != "forward"
    return is_call and str(frame.f_globals.get("__name__")).startswith("torch.")
