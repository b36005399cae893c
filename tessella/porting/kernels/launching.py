"""Tessella's own kernels, as ttnn runs them. Each function at the end of this file is one launch.

The file needs only ttnn, so it can be copied into any model. A function is generated for one set of
shapes and formats, and its operands may be in any memory.
"""

import itertools
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import ttnn  # type: ignore[import-not-found]

DATAFLOW_HEADER = ""
COMPUTE_HEADER = ""
_PAGE_BYTES = {ttnn.float32: 4096, ttnn.bfloat16: 2048, ttnn.bfloat8_b: 1088, ttnn.bfloat4_b: 576}


class Thread(NamedTuple):
    """The C++ that some of the cores run as their reader, compute kernel or writer."""

    kind: str
    cores: Sequence[int]
    """They are numbered along the rows of the grid."""
    source: str


class Team(NamedTuple):
    """Cores that signal one another. The first is the leader."""

    members: Sequence[int]
    rectangles: Sequence[tuple[int, int]]
    """The first and the last core of each of those that cover it."""


def check(name: str, tensor: Any, shape: Sequence[int], dtype: Any) -> None:
    """Raises unless the tensor has the pages that the kernel was generated for."""
    found, wanted = ((*_matrices(tuple(each)), each[-1]) for each in (tensor.shape, shape))
    if (found, tensor.dtype, tensor.layout) != (wanted, dtype, ttnn.TILE_LAYOUT):
        raise ValueError(
            f"{name} is {tensor.dtype} of shape {tuple(tensor.shape)} in {tensor.layout}, and this "
            f"kernel is for tiled {dtype} of shape {tuple(shape)}; convert it, or port it anew"
        )


def _matrices(shape: Sequence[int]) -> tuple[int, int]:
    """Returns how many matrices are padded to pages apart, and the rows of each."""
    *batch, rows, _ = (1, *shape)
    count = math.prod(batch)
    return (count, rows) if rows % 32 else (1, count * rows)


def allocate(beside: Any, shape: Sequence[int], dtype: Any, memory_config: Any) -> Any:
    """Returns a tensor for a result, on the same card."""
    layout, device = ttnn.TILE_LAYOUT, beside.device()
    return ttnn.allocate_tensor_on_device(ttnn.Shape(shape), dtype, layout, device, memory_config)


def launch(
    tensors: Mapping[str, Any],
    buffers: Mapping[str, tuple[Any, int]],
    starts: Mapping[int, tuple[int, int]],
    threads: Sequence[Thread],
    *,
    grid_width: int,
    routines: str,
    teams: Sequence[Team] = (),
    semaphores: int = 0,
    takes_all_of_dst: bool = False,
    packs_bfloat4: bool = False,
) -> None:
    """Runs one kernel.

    Args:
        tensors: the operands and then the results, by their names in the C++.
        buffers: the format and the pages of each circular buffer.
        starts: each core's first band, which is a row of pages, and its first column of pages.
        routines: the vector code that the compute kernels call.
    """
    device = next(iter(tensors.values())).device()
    everywhere = _core_set(starts, grid_width)
    arguments = {core: list(start) for core, start in starts.items()}
    for team in teams:
        for core, more in _team_arguments(device, team, grid_width).items():
            arguments[core] += more
    longest = max(map(len, arguments.values()))  # a cached program takes one length from all cores
    arguments = {core: own + [0] * (longest - len(own)) for core, own in arguments.items()}

    accessors: list[int] = []
    declared = ""
    for place, (name, tensor) in enumerate(tensors.items()):
        page_bytes = _PAGE_BYTES.get(tensor.dtype, 4096)
        declared += f"#define {name} TENSOR({place}, {len(accessors)}, {page_bytes})\n"
        accessors += ttnn.TensorAccessorArgs(tensor).get_compile_time_args()
    constants = "".join(
        f"constexpr Buffer {name}{{{place}, {_PAGE_BYTES[dtype]}}};\n"
        for place, (name, (dtype, _)) in enumerate(buffers.items())
    )
    dataflow = DATAFLOW_HEADER + constants + declared
    target = "#define ON_TTSIM\n" * ("TT_METAL_SIMULATOR" in os.environ)
    own_code = f"#ifdef TRISC_MATH\nnamespace lanes {{{routines}}}\n#endif\n"
    compute = target + COMPUTE_HEADER + own_code + constants
    settings = {
        "reader": (dataflow, ttnn.ReaderConfigDescriptor()),
        "compute": (compute, _compute_config(buffers, takes_all_of_dst, packs_bfloat4)),
        "writer": (dataflow, ttnn.WriterConfigDescriptor()),
    }

    kernels = []
    for kind, cores, source in threads:
        own = ttnn.RuntimeArgs()
        for core in cores:
            own[core % grid_width][core // grid_width] = arguments[core]
        header, config = settings[kind]
        kernel = ttnn.KernelDescriptor(
            kernel_source=header + source,
            source_type=ttnn.KernelDescriptor.SourceType.SOURCE_CODE,
            core_ranges=_core_set(cores, grid_width),
            compile_time_args=accessors,
            runtime_args=own,
            common_runtime_args=[tensor.buffer_address() for tensor in tensors.values()],
            config=config,
        )
        kernels.append(kernel)
    program = ttnn.ProgramDescriptor(
        kernels=kernels,
        semaphores=[
            ttnn.SemaphoreDescriptor(id=i, core_ranges=everywhere, initial_value=0)
            for i in range(semaphores)
        ],
        cbs=[_buffer(place, *each, everywhere) for place, each in enumerate(buffers.values())],
    )
    given = list(tensors.values())
    ttnn.generic_op(given * 2 if len(given) == 1 else given, program)  # it wants an operand too


def _core_set(cores: Iterable[int], width: int) -> Any:
    each = (ttnn.CoreCoord(core % width, core // width) for core in cores)
    return ttnn.CoreRangeSet([]).merge(ttnn.CoreRangeSet([ttnn.CoreRange(c, c) for c in each]))


def _team_arguments(device: Any, team: Team, width: int) -> dict[int, list[int]]:
    logical = (ttnn.CoreCoord(core % width, core // width) for core in team.members)
    found = map(device.worker_core_from_logical_core, logical)
    on_noc = {core: at.x * 256 + at.y for core, at in zip(team.members, found, strict=True)}

    def rectangles(sender: int) -> Iterator[tuple[int, int, int]]:
        for first, last in team.rectangles:
            rows = range(first // width, last // width + 1)
            columns = range(first % width, last % width + 1)
            has_sender = sender // width in rows and sender % width in columns
            if others := len(rows) * len(columns) - has_sender:
                yield on_noc[first], on_noc[last], others

    leader, arguments = team.members[0], {}
    for core in team.members:
        own = list(rectangles(core))
        arguments[core] = [on_noc[leader], len(own), *itertools.chain(*own)]
    arguments[leader] += on_noc.values()
    return arguments


def _buffer(place: int, dtype: Any, pages: int, cores: Any) -> Any:
    size = _PAGE_BYTES[dtype]
    page = ttnn.CBFormatDescriptor(buffer_index=place, data_format=dtype, page_size=size)
    return ttnn.CBDescriptor(pages * size, cores, [page])


def _compute_config(
    buffers: Mapping[str, tuple[Any, int]], takes_all_of_dst: bool, packs_bfloat4: bool
) -> Any:
    """By default float32 would pass through SrcA, and lose 13 bits."""
    mode = ttnn._ttnn.program_descriptor.UnpackToDestMode  # ttnn 0.66.0 has it nowhere else
    modes = [
        mode.UnpackToDestFp32 if dtype == ttnn.float32 else mode.Default
        for dtype, _ in buffers.values()
    ]
    config = ttnn.ComputeConfigDescriptor(
        fp32_dest_acc_en=True,
        math_approx_mode=False,
        dst_full_sync_en=takes_all_of_dst,
        bfp8_pack_precise=not packs_bfloat4,  # as in ttnn.typecast
    )
    config.unpack_to_dest_mode = modes + [mode.Default] * (64 - len(modes))
    return config
