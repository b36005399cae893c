"""Loads, runs and checks the port in this folder. It needs only ttnn and NumPy.

`port.json` lists the weights in `weights.npz`, and each launch with the checksums that its results
have on the example in `example.npz`.
"""

import argparse
import importlib
import importlib.metadata
import json
import pathlib
import sys
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any

import numpy as np

FOLDER = pathlib.Path(__file__).resolve().parent
_TRACE_BYTES_FOR_A_LAUNCH, _LEAST_TRACE_BYTES = 2**18, 2**24
_MASKED = -(2**13)
"""A mask's -1e4 or less is no part of a result's size, or it would hide any error."""

Tensor = Any
Weights = dict[str, Any]


def _ttnn() -> Any:
    """Tessella imports this file too, where there is no ttnn."""
    return importlib.import_module("ttnn")


def has_older_ttnn() -> bool:
    """Returns whether ttnn is older than the version that ports are written for."""
    major, minor, *_ = importlib.metadata.version("ttnn").split(".")
    return (int(major), int(minor)) < (0, 76)


def description() -> dict[str, Any]:
    return dict(json.loads((FOLDER / "port.json").read_bytes()))


# Tensors


def checked(array: Any, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Returns an input as a NumPy array. In another shape, it would be read in the wrong order."""
    found = np.asarray(array)
    if [size for size in found.shape if size != 1] != [size for size in shape if size != 1]:
        raise ValueError(
            f"{name} has shape {found.shape}, and this port is for {shape}; bring it to that "
            "shape, or port the model again with such an example"
        )
    return found


def to_host(array: np.ndarray, dtype: Any, layout: Any = None) -> Tensor:
    """Returns a ttnn tensor of that dtype, which is tiled unless another layout is given."""
    ttnn = _ttnn()
    layout = ttnn.TILE_LAYOUT if layout is None else layout
    if dtype in (ttnn.int32, ttnn.uint32):
        integers = np.ascontiguousarray(array, np.int32 if dtype == ttnn.int32 else np.uint32)
        return ttnn.Tensor(integers, dtype, None, layout)
    floats = np.ascontiguousarray(array, np.float32)
    floats = _nearest_bfloat16(floats) if dtype == ttnn.bfloat16 else floats
    return ttnn.to_dtype(ttnn.Tensor(floats, ttnn.float32, None, layout), dtype)


def to_device(
    device: Any, array: np.ndarray, dtype: Any, layout: Any = None, memory_config: Any = None
) -> Tensor:
    """Returns the array on the card, in DRAM unless another memory is given."""
    return to_host(array, dtype, layout).to(device, memory_config or _ttnn().DRAM_MEMORY_CONFIG)


def to_numpy(tensor: Tensor) -> np.ndarray:
    """Returns floats as float32."""
    ttnn = _ttnn()
    on_host = ttnn.from_device(tensor)
    is_bfloat16 = on_host.dtype == ttnn.bfloat16
    return np.asarray((ttnn.to_dtype(on_host, ttnn.float32) if is_bfloat16 else on_host).to_numpy())


def indices(array: np.ndarray, rows: int, *, wraps: bool = True) -> np.ndarray:
    """Returns indices as ttnn takes them. It would read past its table for one out of range.

    If the lookup wraps, a negative index counts from the end.
    """
    if array.size and not -rows * wraps <= int(array.min()) <= int(array.max()) < rows:
        raise IndexError(f"indices from {array.min()} to {array.max()} for a table of {rows} rows")
    return array.astype(np.int64) % rows


def pixels(rows: np.ndarray, channels: int, padded: int) -> np.ndarray:
    """Returns rows of pixels with their channels padded. Long rows reach L1 far sooner.

    An older ttnn cannot view such a row as its pixels, and gets a row for each.
    """
    apart = np.pad(rows.reshape(1, 1, -1, channels), [(0, 0)] * 3 + [(0, padded - channels)])
    return apart if has_older_ttnn() else apart.reshape(*rows.shape[:3], -1)


def bfloat16(numbers: Any) -> np.ndarray:
    """Returns the nearest values of bfloat16, which NumPy lacks, as float32."""
    return _nearest_bfloat16(np.ravel(numbers).astype(np.float32)).reshape(np.shape(numbers))


def _nearest_bfloat16(floats: np.ndarray) -> np.ndarray:
    """Rounds to nearest even, as Tessella does. What is finite stays so."""
    largest = np.uint32(0x7F7F0000).view(np.float32)
    bits = np.clip(floats, -largest, largest).view(np.uint32)
    rounded = (bits + np.uint32(0x7FFF) + (bits >> 16 & 1)) & np.uint32(0xFFFF0000)
    return np.where(np.isfinite(floats), rounded.view(np.float32), floats)


def load_weights(device: Any, memory: Mapping[tuple[str, ...], Any] | None = None) -> Weights:
    """Returns the weights as nested dictionaries. `memory` has the configs of some, by key."""
    ttnn, weights = _ttnn(), Weights()
    with np.load(FOLDER / "weights.npz") as stored:
        for place, weight in enumerate(description()["weights"]):
            array, (*modules, name) = stored[str(place)], weight["keys"]
            if array.dtype == np.uint16:  # the bits of bfloat16
                array = (array.astype(np.uint32) << 16).view(np.float32)
            layout = ttnn.TILE_LAYOUT if weight["layout"] == "tiled" else ttnn.ROW_MAJOR_LAYOUT
            tensor = to_host(array, getattr(ttnn, weight["dtype"]), layout)
            if weight["layout"] != "host":
                config = (memory or {}).get((*modules, name), ttnn.DRAM_MEMORY_CONFIG)
                tensor = tensor.to(device, config)
            module = weights
            for key in modules:
                module = module.setdefault(key, {})
            module[name] = tensor
    return weights


# Checks


def checksum(array: np.ndarray) -> int:
    """Returns a number for the values in order. The sign of a zero does not count."""
    return zlib.crc32((np.ascontiguousarray(array, np.float32) + np.float32(0)).data)


def agree(results: Sequence[np.ndarray], expected: Sequence[np.ndarray], tolerance: float) -> bool:
    """Says how each result compares. With no tolerance, every element must be equal."""
    all_agree = len(results) == len(expected)
    for place, (found, wanted) in enumerate(zip(results, expected, strict=False)):
        if found.shape != wanted.shape:
            print(f"result {place} has shape {found.shape}, and {wanted.shape} is expected")
            return False
        found, wanted = found.astype(np.float64), wanted.astype(np.float64)
        is_equal = (found == wanted) | (np.isnan(found) & np.isnan(wanted))
        if is_equal.all():
            print(f"result {place} has every bit")
            continue
        is_masked = is_equal & (wanted <= _MASKED)
        size = np.linalg.norm(wanted[np.isfinite(wanted) & ~is_masked])
        error = np.linalg.norm(found[~is_equal] - wanted[~is_equal]) / (size or 1)
        print(
            f"result {place}: {is_equal.mean():.2%} of its elements are equal, and its relative "
            f"error is {error:.3g}, where {tolerance or 'none'} is allowed"
        )
        all_agree &= bool(tolerance and error <= tolerance)
    return all_agree


def first_difference(run: Callable[[], Sequence[Tensor]], file: str) -> str:
    """Runs the model line by line, and describes the first launch that has other bits.

    A launch is known by its function and its variables, so the file may have been edited.
    """
    launches = [
        (number, launch)
        for number, launch in enumerate(description()["launches"], 1)
        if any(each is not None for each in launch["checksums"].values())
    ][::-1]
    found, lines = list[str](), dict[FrameType, set[str]]()

    def after_each_line(frame: FrameType, event: str, _: object) -> Any:
        if found or not launches or frame.f_code.co_filename != file:
            return None
        number, launch = launches[-1]
        wanted, seen = launch["checksums"], lines.setdefault(frame, set())
        is_made = all(name in frame.f_locals and name not in seen for name in wanted)
        if frame.f_code.co_name == launch["function"] and is_made:
            launches.pop()
            seen.update(wanted)
            sums = {name: checksum(to_numpy(frame.f_locals[name])) for name in wanted}
            if any(wanted[name] not in (None, sums[name]) for name in wanted):
                found.append(
                    f"the first launch that differs is number {number}: the {launch['call']} that "
                    f"makes {', '.join(wanted)} in {launch['function']}()"
                    + (launch["scope"] and f", for {launch['scope']!r}")
                )
        return after_each_line

    outer = sys.gettrace()
    sys.settrace(after_each_line)
    try:
        run()
    finally:
        sys.settrace(outer)
    return found[0] if found else "no launch that has a checksum differs"


# The command


def main(
    upload: Callable[..., Sequence[Tensor]],
    forward: Callable[..., Sequence[Tensor]],
    download: Callable[[Sequence[Tensor]], Sequence[np.ndarray]],
    memory: Mapping[tuple[str, ...], Any] | None = None,
) -> int:
    """Runs the example, and returns 1 unless the results agree with those expected."""
    options, port, ttnn = _options(), description(), _ttnn()
    with np.load(FOLDER / "example.npz") as example:
        inputs = [example[f"input_{place}"] for place in range(len(port["inputs"]))]
        expected = [example[f"result_{place}"] for place in range(port["results"])]
    room = max(len(port["launches"]) * _TRACE_BYTES_FOR_A_LAUNCH, _LEAST_TRACE_BYTES)
    sizes = {"l1_small_size": port["l1_small_size"], "trace_region_size": room * options.trace}
    device = ttnn.open_device(device_id=0, **{name: size for name, size in sizes.items() if size})
    try:
        _check_card(device, port["device"])
        weights, tensors = load_weights(device, memory), upload(device, *inputs)

        def run() -> Sequence[Tensor]:
            return forward(device, weights, *tensors)

        results = download(run())  # which also compiles the kernels
        if options.save:
            np.savez(options.save, *(each.astype(np.float32) for each in results))
        seconds = _traced_seconds(device, run) if options.trace else _seconds(device, run)
        how = "from a trace" if options.trace else "with the host's work; --trace leaves that out"
        print(f"one call took {seconds * 1e6:,.0f} us {how}")
        print(f"Tessella predicted {port['predicted_seconds'] * 1e6:,.0f} us on the device")
        if options.no_check or agree(results, expected, _tolerance(port)):
            return 0
        print(first_difference(run, forward.__code__.co_filename))
        return 1
    finally:
        ttnn.close_device(device)


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Runs the port on its example, and checks it.")
    parser.add_argument("--no-check", action="store_true", help="only run it, as on a mock card")
    parser.add_argument("--save", metavar="FILE.npz", help="write the results in order, as float32")
    parser.add_argument("--trace", action="store_true", help="time it with ttnn's trace")
    return parser.parse_args()


def _check_card(device: Any, planned: Mapping[str, Any]) -> None:
    grid, architecture = device.compute_with_storage_grid_size(), str(device.arch())
    columns, rows = planned["grid"]
    if (
        planned["architecture"].upper() not in architecture.upper()
        or grid.x < columns
        or grid.y < rows
    ):
        raise SystemExit(
            f"this port is for {planned['name']}, a {planned['architecture']} of {columns}x{rows} "
            f"cores, and the card is {architecture} with {grid.x}x{grid.y}; port it again for that"
        )


def _tolerance(port: Mapping[str, Any]) -> float:
    version = importlib.metadata.version("ttnn")
    if version != port["ttnn"]:
        print(f"the expected bits are those of ttnn {port['ttnn']}, and this is {version}")
    elif port["inexact"]:
        print(f"the last bits of {', '.join(port['inexact'])} are not known")
    else:
        return 0
    return float(port["tolerance"])


def _seconds(device: Any, run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    _ttnn().synchronize_device(device)
    return time.perf_counter() - start


def _traced_seconds(device: Any, run: Callable[[], object]) -> float:
    ttnn = _ttnn()
    trace = ttnn.begin_trace_capture(device, cq_id=0)
    run()
    ttnn.end_trace_capture(device, trace, cq_id=0)
    seconds = _seconds(device, lambda: ttnn.execute_trace(device, trace, cq_id=0, blocking=False))
    ttnn.release_trace(device, trace)
    return seconds
