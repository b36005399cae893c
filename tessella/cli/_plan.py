"""Rank the grids and layouts for one norm by their simulated cycles."""

import argparse
import dataclasses
from typing import Any

import tessella as ts
from tessella.chips._formats import BLOCK_FLOATS
from tessella.cli._inputs import FLOATS, add_device_arguments, checked_dtype, parse_shape
from tessella.errors import _ArgumentError
from tessella.planning._layouts import OPS
from tessella.profiling._table import format_shape, format_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shape", default="32x4096", help="of x (default: 32x4096)")
    add_device_arguments(parser, (*FLOATS, *BLOCK_FLOATS), dtype_help="default: float32")
    parser.add_argument("--op", choices=OPS, default="layer_norm", help="default: layer_norm")
    parser.add_argument(
        "--sfpu-broadcast",
        action="store_true",
        help="price the library design, with its statistics spread by the vector unit",
    )
    parser.add_argument(
        "--top", type=int, default=10, metavar="N", help="rows of the table (default: 10)"
    )


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    device, shape = ts.device(arguments.device), parse_shape(arguments.shape)
    dtype = checked_dtype(arguments.dtype or "float32", device)
    if arguments.top < 1:
        raise _ArgumentError(f"--top {arguments.top} shows nothing; give 1 or more")
    ranked = ts.planning.rank_layouts(
        shape,
        dtype,
        op=arguments.op,
        device=device,
        sfpu_broadcast=arguments.sfpu_broadcast,
        ttnn=True,
    )
    return {
        "version": 1,
        "op": arguments.op,
        "device": device.name,
        "shape": shape,
        "dtype": dtype,
        "basis": "extrapolated",
        "plans": [_entry(layout, device) for layout in ranked],
    }


def _entry(layout: ts.planning.RankedLayout, device: ts.Device) -> dict[str, Any]:
    entry = {field.name: getattr(layout, field.name) for field in dataclasses.fields(layout)}
    config = layout.memory_config
    return {
        "layout": str(config or "plain array"),
        **entry,
        "memory_config": config and _config(config),
        "microseconds": layout.cycles / device.clock_hz * 1e6,
    }


def _config(config: ts.MemoryConfig) -> dict[str, Any]:
    spec = config.shard_spec
    return {
        "memory_layout": config.memory_layout.name,
        "buffer_type": config.buffer_type.name,
        "shard_spec": spec
        and {
            "grid": [dataclasses.asdict(each) for each in spec.grid.ranges()],
            "shape": list(spec.shape),
            "orientation": spec.orientation.name,
        },
    }


def describe(result: dict[str, Any], arguments: argparse.Namespace) -> str:
    """The first rows, and wherever they rank, the even-shard rule's and the best of each kind."""
    plans, device = result["plans"], ts.device(result["device"])
    bests = [
        next(plan for plan in plans if not plan["reshard_cycles"]),
        *(
            next((p for p in plans if (p["strategy"] == "ttnn") == own), None)
            for own in (True, False)
        ),
    ]
    header = (
        *("rank", "layout", "strategy", "cycles", "us", "tiles"),
        *("peak bytes/tile", "bound", "from DRAM"),
    )
    rows = [
        (
            *(rank, plan["layout"], plan["strategy"], plan["cycles"]),
            *(f"{plan['microseconds']:,.2f}", plan["num_tiles"], plan["peak_tile_bytes"]),
            *(plan["bound"], plan["reshard_cycles"] or "-"),
        )
        for rank, plan in enumerate(plans, 1)
        if rank <= arguments.top
        or any(plan is each for each in bests)
        or plan["is_even_shard_rule"]
    ]
    subject = f"{result['op']} of {result['dtype']} {format_shape(result['shape'])} on {device}"
    lines = [f"{subject}: {len(plans)} plans fit; cycles are {result['basis']}"]
    lines += [format_table(header, rows, align="rllrrrrlr")]
    lines += [
        f"the even-shard rule gives {plan['layout']}, which takes "
        f"{plan['cycles'] / plans[0]['cycles']:.2f}x the cycles of the best"
        for plan in plans
        if plan["is_even_shard_rule"]
    ]
    if any(plan["strategy"] == "ttnn" for plan in plans):
        lines += [
            "ttnn is the vendor's kernel: it rounds more, and its bits differ from the others'"
        ]
    return "\n".join(lines)
