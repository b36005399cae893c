"""What the ttnn calls of convolutions and pools share: the input's shards, and its slices."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from tessella.core._ttnn_calls import Argument, Call, CallRequest, Operand, Result
from tessella.ops.conv._runs import run_of
from tessella.ops.conv._shards import HEIGHT, shards_text
from tessella.ops.conv._windows import Windowed

_Sizes = Callable[[Windowed], Mapping[str, object]]

_IN_SHARDS = '''
def in_shards(x, shards):
    """Brings a row-major image to L1. A row may be several pixels, or one that lacks padding."""
    spec, width = shards.shard_spec, x.shape[3]
    height, channels = spec.shape
    if width < channels:
        return ttnn.pad(x, [(0, 0)] * 3 + [(0, channels - width)], 0.0, memory_config=shards)
    if width == channels:
        return ttnn.to_memory_config(x, shards)
    spec = ttnn.ShardSpec(spec.grid, [height * channels // width, width], spec.orientation)
    by_rows = ttnn.MemoryConfig(shards.memory_layout, shards.buffer_type, spec)
    rows = ttnn.to_memory_config(x, by_rows)
    return ttnn.experimental.view(rows, [1, 1, x.shape[2] * width // channels, channels])
'''
_IN_SLICES = '''
def in_slices(function, x, slices, to_l1, shards, *, memory_config, **options):
    """Applies a convolution or a pool to images that are too large for L1, a slice at a time."""
    results, dram, width = [], ttnn.DRAM_MEMORY_CONFIG, x.shape[3]
    is_by_height = shards.memory_layout == ttnn.TensorMemoryLayout.HEIGHT_SHARDED
    in_a_row = max(width // shards.shard_spec.shape[1], 1) if is_by_height else 1
    for first, end, sizes in slices:
        bounds = (0, 0, first // in_a_row, 0), (1, 1, end // in_a_row, width)
        part = to_l1(ttnn.slice(x, *bounds, memory_config=dram), shards)
        results.append(function(input_tensor=part, memory_config=dram, **sizes, **options))
        ttnn.deallocate(part)
    return ttnn.concat(results, 2, memory_config=memory_config)
'''


def flat(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the shape in which ttnn holds images."""
    return 1, 1, math.prod(shape[:-1]), shape[-1]


def windowed_call(
    request: CallRequest[Any],
    function: str,
    sizes: _Sizes,
    keywords: Mapping[str, Argument],
    definition: str = "",
) -> Call:
    """Returns the call of a function that takes sharded images.

    `sizes` gives the keywords in which the op's slices differ.
    """
    op, config = request.op, request.keywords()
    results, keywords = (Result(flat(op.result.shape)),), {**keywords, **config}
    x: Argument = _image(request)
    if config:  # the layouts have been chosen
        run = run_of(op)
        shards = shards_text(run.source, run.kernel.own_cut, op.device)
        # ttnn would leave old bytes in a pixel's padding, which could set a block float's exponent.
        is_by_pixels = op.reads_rows(0) and run.kernel.own_cut.layout == HEIGHT
        to_l1, own = ("in_shards", _IN_SHARDS) if is_by_pixels else ("ttnn.to_memory_config", "")
        if run.slices:
            slices = [
                (first, first + math.prod(part.shape[:3]), dict(sizes(part)))
                for first, part in run.slices
            ]
            needed = "\n\n".join((definition, own, _IN_SLICES))
            arguments = [function, x, repr(slices), to_l1, shards]
            return Call("in_slices", arguments, keywords, results, needed)
        if run.moves_input:
            x = Call(to_l1, [x, shards], definition=own)
    whole = {name: repr(size) for name, size in sizes(op).items()}
    return Call(function, [], {"input_tensor": x, **whole, **keywords}, results, definition)


def _image(request: CallRequest[Any]) -> Operand:
    op, place = request.op, request.operands[0]
    *_, pixels, channels = shape = flat(op.shape)
    if not op.has_padded_pixels:
        return Operand(place, shape, is_tiled=not op.reads_rows(0))
    count, spacing = op.pixels_in_a_row, (channels, op.channels)
    return Operand(
        place, (1, 1, pixels // count, count * channels), is_tiled=False, spacing=spacing
    )
