"""Choices as the source text that a ttnn port would have."""

from collections.abc import Mapping

from tessella._integers import ceil_div
from tessella.chips._description import PAGE, Device
from tessella.chips._formats import element_of
from tessella.core._tensor import Home, Tensor


def call(name: str, arguments: Mapping[str, object]) -> str:
    return f"ttnn.{name}({', '.join(f'{key}={value}' for key, value in arguments.items())})"


def dtype_text(dtype: str) -> str:
    """Booleans are stored as the bfloat16 numbers 0 and 1, and narrow integers as wide ones."""
    name = element_of(dtype)
    if "int" in name:
        return "ttnn.uint32" if name == "uint32" else "ttnn.int32"
    return f"ttnn.{'bfloat16' if name == 'bool' else name}"


def memory_options(result: Tensor, device: Device) -> dict[str, str]:
    return {} if device.grid is None else {"memory_config": memory_config(result, device)}


def compute_config(
    math_fidelity: str, fp32_accumulate: bool, *, approximate: bool, packer_l1_acc: bool = False
) -> str:
    """Blackhole takes the same class. Its defaults differ by call, so every field is stated."""
    arguments = {
        "math_fidelity": f"ttnn.MathFidelity.{math_fidelity}",
        "math_approx_mode": approximate,
        "fp32_dest_acc_en": fp32_accumulate,
        "packer_l1_acc": packer_l1_acc,
    }
    return call("WormholeComputeKernelConfig", arguments)


def activation_text(name: str) -> str:
    """Returns a function that a kernel applies on the way. Older ttnn has only the other GELU."""
    if name == "gelu_tanh":
        kind = 'getattr(ttnn.UnaryOpType, "GELU_TANH", ttnn.UnaryOpType.GELU)'
        return f"ttnn.UnaryWithParam({kind})"
    function = name.removesuffix("_approx").upper()
    return f"ttnn.UnaryWithParam(ttnn.UnaryOpType.{function}{_PARAMETERS.get(name, '')})"


_PARAMETERS = {"gelu": ", 0", "gelu_approx": ", 1", "tanh": ", 0"}


def shard_layout(home: Home) -> str:
    """Returns `HEIGHT`, `WIDTH` or `BLOCK`, as ttnn calls the sharding."""
    return "HEIGHT" if home.across == 1 else "WIDTH" if len(home.cores) == home.across else "BLOCK"


def is_by_column(home: Home, device: Device) -> bool:
    """Returns whether consecutive shards go down the grid's columns."""
    width = (device.grid or (1, 1))[0]
    return len(home.cores) > 1 and home.cores[1] - home.cores[0] == width > 1


def grid_size(home: Home, device: Device) -> tuple[int, int]:
    """Of the rectangle from the first core that holds its cores."""
    width = (device.grid or (1, 1))[0]
    return max(core % width for core in home.cores) + 1, max(home.cores) // width + 1


def memory_config(tensor: Tensor, device: Device) -> str:
    """It gives the shard's shape itself, since ttnn's helper swaps that for shards by column."""
    grid_width, home = (device.grid or (1, 1))[0], tensor.home
    if tensor.in_banks:
        banks = device._dram_banks
        cores, memory, layout = core_ranges(tuple(range(banks)), banks), "DRAM", "WIDTH"
        shard, order = (tensor.bands, ceil_div(tensor.columns, banks)), "ROW"
    elif home and home.shard:
        cores, memory, layout = core_ranges(home.cores, grid_width), "L1", shard_layout(home)
        shard, order = home.shard, "COL" if is_by_column(home, device) else "ROW"
    else:
        return f"ttnn.{'L1' if home else 'DRAM'}_MEMORY_CONFIG"
    shape = [pages * PAGE for pages in shard]
    spec = f"ttnn.ShardSpec({cores}, {shape}, ttnn.ShardOrientation.{order}_MAJOR)"
    kinds = f"ttnn.TensorMemoryLayout.{layout}_SHARDED, ttnn.BufferType.{memory}"
    return f"ttnn.MemoryConfig({kinds}, {spec})"


def core_ranges(cores: tuple[int, ...], grid_width: int) -> str:
    rectangles: list[tuple[int, int, int, int]] = []  # left, top, right, bottom
    for y, x in sorted(divmod(core, grid_width) for core in cores):
        *before, last = rectangles or [(0, -1, 0, -1)]
        extends = last[1:] == (y, x - 1, y)
        rectangles = [*before, (last[0], y, x, y)] if extends else [*rectangles, (x, y, x, y)]
    merged = rectangles[:1]
    for left, top, right, bottom in rectangles[1:]:
        if (merged[-1][0], *merged[-1][2:]) == (left, right, top - 1):
            top = merged.pop()[1]
        merged.append((left, top, right, bottom))
    ranges = (f"ttnn.CoreRange(ttnn.CoreCoord{r[:2]}, ttnn.CoreCoord{r[2:]})" for r in merged)
    return f"ttnn.CoreRangeSet([{', '.join(ranges)}])"
