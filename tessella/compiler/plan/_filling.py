"""The kernels with which ttnn fills the padding of an array's pages."""

import dataclasses
import math

from tessella.chips._description import PAGE, Device
from tessella.chips._formats import BLOCK_FLOATS
from tessella.core._op import Op
from tessella.core._stored import Array
from tessella.core._tags import TTSIM
from tessella.core._tensor import Tensor
from tessella.ops.copy._op import Copy
from tessella.ops.elementwise._op import Elementwise


def fills_of(x: Array, device: Device) -> list[Op]:
    """It rewrites the pages at the edges in place. A block float goes through bfloat16 for that."""
    whole = x.stored.whole().at(None)
    *leading, width = 1, *whole.shape
    height = whole.matrix_rows or math.prod(leading)
    pages = bool(width % PAGE) * whole.bands
    pages += bool(height % PAGE) * whole.columns * (math.prod(leading) // height)
    wide = dataclasses.replace(whole, dtype="bfloat16") if x.format in BLOCK_FLOATS else whole
    edge = Tensor((max(pages, 1) * PAGE, PAGE), wide.dtype)
    fill = Copy(device=device, name="fill_pad", operands=(edge,), result=edge, bits=TTSIM)
    if wide == whole:
        return [fill]
    cast = Elementwise(device=device, name="cast", operands=(whole,), result=wide, bits=TTSIM)
    return [cast, fill, cast.relocated([wide], [whole])]
