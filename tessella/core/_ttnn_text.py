"""Choices as the source text that a ttnn port would have."""

from collections.abc import Mapping

from tessella.chips._description import PAGE, Device
from tessella.chips._formats import element_of
from tessella.core._tensor import Home, Tensor


def call(name: str, arguments: Mapping[str, object]) -> str:
    return f"ttnn.{name}({', '.join(f'{key}={value}' for key, value in arguments.items())})"


def memory_options(result: Tensor, device: Device) -> dict[str, str]:
    if device.grid is None:
        return {}
    return {
        "memory_config": _memory_config(result, device.grid[0]),
        "dtype": f"ttnn.{element_of(result.dtype)}",
    }


def compute_options(math_fidelity: str, fp32_accumulate: bool, **more: bool) -> dict[str, str]:
    """Blackhole takes the same class."""
    fidelity = f"ttnn.MathFidelity.{math_fidelity}"
    arguments = {"math_fidelity": fidelity, "fp32_dest_acc_en": fp32_accumulate, **more}
    return {"compute_kernel_config": call("WormholeComputeKernelConfig", arguments)}


def grid_size(home: Home, device: Device) -> tuple[int, int]:
    """Of the rectangle from the first core that holds its cores."""
    width = (device.grid or (1, 1))[0]
    return max(core % width for core in home.cores) + 1, max(home.cores) // width + 1


def _memory_config(tensor: Tensor, grid_width: int) -> str:
    if not (home := tensor.home) or not home.shard:
        return f"ttnn.{'L1' if home else 'DRAM'}_MEMORY_CONFIG"
    down = len(home.cores) // home.across
    strategy = "HEIGHT" if home.across == 1 else "WIDTH" if down == 1 else "BLOCK"
    by_column = len(home.cores) > 1 and home.cores[1] - home.cores[0] == grid_width > 1
    arguments = {
        "shape": tuple(pages * PAGE for pages in home.shard),
        "core_grid": _core_ranges(home.cores, grid_width),
        "strategy": f"ttnn.ShardStrategy.{strategy}",
        "orientation": f"ttnn.ShardOrientation.{'COL' if by_column else 'ROW'}_MAJOR",
        "use_height_and_width_as_shard_shape": True,
    }
    return call("create_sharded_memory_config", arguments)


def _core_ranges(cores: tuple[int, ...], grid_width: int) -> str:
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
