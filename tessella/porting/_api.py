"""`port`: a folder that runs an offloaded function on a card."""

import importlib.resources
import pathlib
import zipfile
from collections.abc import Callable
from typing import Any

import numpy as np

from tessella._files import PathLike
from tessella._garbage import rarely_collected
from tessella.chips._formats import BLOCK_FLOATS
from tessella.compiler.plan._footprint import small_l1_bytes
from tessella.core._arguments import check_callable
from tessella.porting import _folder
from tessella.porting._capture import Captured, captured
from tessella.porting._source import source_of
from tessella.porting._unrolling import Unrolled, unrolled
from tessella.porting._weights import Weights

FORMAT, VERSION = "tessella.port", 1
TTNN_VERSION = "0.76.0"
"""The version whose kernels the chip's values were compared with, on ttsim."""
_TOLERANCE, _TOLERANCE_OF_BLOCK_FLOATS = 0.05, 0.15
"""Assumed: how far other roundings move a result, as a share of its norm."""


def port(fn: Callable[..., Any], folder: PathLike) -> Callable[..., pathlib.Path]:
    """Makes a function that writes `fn` as a ttnn program, and returns the folder.

    Its arguments are those of `fn`: the real weights, and an example of the inputs. The folder
    needs only ttnn and NumPy. On a card, `python FOLDER/model.py` runs the example, and compares
    the results with `fn`'s.

    Args:
        fn: an offloaded function, for one Tenstorrent chip.
        folder: a new or an empty one, or a port that has not been changed since it was written.
    """
    check_callable(fn, "port")
    _folder.checked_folder(folder)

    @rarely_collected()
    def ported(*args: Any, **kwargs: Any) -> pathlib.Path:
        path, call = _folder.checked_folder(folder), captured(fn, args, kwargs)
        with _folder.drafted(path) as draft:
            _write(call, draft)
        return path

    return ported


def _write(call: Captured, folder: pathlib.Path) -> None:
    with zipfile.ZipFile(folder / _folder.WEIGHTS, "w") as archive:
        weights = Weights(archive)
        made = unrolled(call, weights)
    source = source_of(made.program, _heading(call, made))
    (folder / _folder.MODEL).write_text(source.text, encoding="utf-8")
    if made.program.kernels.names:
        (folder / _folder.KERNELS).write_text(made.program.kernels.source(), encoding="utf-8")
    harness = importlib.resources.files(__package__) / _folder.HARNESS
    (folder / _folder.HARNESS).write_bytes(harness.read_bytes())
    arrays: dict[str, Any] = {f"input_{i}": x for i, x in enumerate(made.inputs)}
    arrays |= {f"result_{i}": y for i, y in enumerate(made.expected)}
    np.savez(folder / _folder.EXAMPLE, **arrays)
    formats = {x.dtype for launch in call.plan.launches() for x in launch.op.results}
    description = {
        "format": FORMAT,
        "version": VERSION,
        "device": {
            "name": call.plan.device.name,
            "architecture": call.plan.device.architecture,
            "grid": call.plan.device.grid,
        },
        "l1_small_size": small_l1_bytes(call.plan),
        "ttnn": TTNN_VERSION,
        "predicted_seconds": made.seconds,
        "inexact": made.inexact,
        "tolerance": _TOLERANCE if formats.isdisjoint(BLOCK_FLOATS) else _TOLERANCE_OF_BLOCK_FLOATS,
        "inputs": source.inputs,
        "results": len(made.expected),
        "weights": weights.listed,
        "launches": source.launches,
    }
    _folder.write_description(folder, description)


def _heading(call: Captured, made: Unrolled) -> str:
    bits = f"With ttnn {TTNN_VERSION}, the results are expected to have every bit of Tessella's."
    if made.inexact:
        bits = (
            f"It is written for ttnn {TTNN_VERSION}. The last bits of {', '.join(made.inexact)} "
            "are not known, so the results are expected to be near Tessella's."
        )
    small = small_l1_bytes(call.plan)
    opening = f" Open the device with l1_small_size={small}." if small else ""
    return (
        f"A ttnn program for {call.plan.device.name}, written by Tessella.\n\n{bits} One call is "
        f"predicted to take {made.seconds * 1e6:,.0f} us of the device's time.\n\n"
        "Run this file to check it on the example; --help lists its options. To use it elsewhere, "
        f"call forward(device, harness.load_weights(device), *upload(device, ...)).{opening}"
    )
