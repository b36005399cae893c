"""A maximum or a sum over windows. A window's pixels are gathered, and reduced as rows."""

import math
from collections.abc import Sequence
from typing import Any

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.core._stock import StockOp
from tessella.core.graph._graph import GraphNode, Match, Subject
from tessella.core.programs import _pieces as pieces
from tessella.core.programs import _vertices as vertices
from tessella.core.programs._rings import emptied, filled, ring
from tessella.ops.conv._windows import Windowed
from tessella.ops.scan._op import Scan
from tessella.sim import _program as ir


class Pool(Windowed):
    """A maximum's gradient finds each window's largest again, and is priced as that and a write."""

    kind, computes, keeps_format = "pool", ("reduce_window", "select_and_scatter"), True
    computes_exactly = ("reduce_window_sum",)

    @classmethod
    def select(cls, node: GraphNode, **fields: Any) -> StockOp | None:
        params, x, is_backward = node.params, node.inputs[0], node.name == "select_and_scatter"
        y, window = node.inputs[1] if is_backward else node.outputs[0], params["window_dimensions"]
        axes = [i for i, n in enumerate(window) if n > 1 or x.shape[i] != y.shape[i]]
        if len(axes) == 1 and x.shape == y.shape and window[axes[0]] == x.shape[axes[0]]:
            rows = x.size // window[axes[0]], window[axes[0]]
            arrays = {"operands": (x.tensor(rows),), "result": y.tensor(rows)}
            return Scan.select(node, name="cumsum", **arrays)
        if len(node.outputs) > 1:
            return None
        # The channels are the axes after the windows', or the one before if there are none.
        rest = [i for i in range(len(window)) if i not in axes]
        channels = [i for i in rest if i > max(axes, default=0)] or rest[-1:]

        def plane(sizes: Sequence[int]) -> tuple[int, int]:
            return math.prod(sizes[i] for i in axes[:-1]), math.prod(sizes[i] for i in axes[-1:])

        def image(shape: Sequence[int]) -> tuple[int, ...]:
            batch = math.prod(shape[i] for i in rest if i not in channels)
            return batch, *plane(shape), math.prod(shape[i] for i in channels)

        return super().select(
            node,
            name=f"{'avg' if params['by'] == 'sum' else 'max'}_pool{'_backward' * is_backward}",
            operands=(x.tensor(image(x.shape)),),
            result=node.outputs[0].tensor(image(y.shape)),
            kernel=plane(window),
            stride=plane(params["window_strides"]),
            dilation=plane(params["window_dilations"]),
            is_backward=is_backward,
        )

    @classmethod
    def exact_match(cls, node: GraphNode, found: Subject) -> Match | None:
        return Match(node, node.inputs, [], cls.select(node))

    @property
    def rounds(self) -> bool:
        return self.name != "max_pool"

    def kernel_program(self) -> ir.Program:
        pixels = min(self.share[0] * PAGE, math.prod(self.result.shape[:3]))
        pages = ceil_div(self.channels, PAGE) * ceil_div(math.prod(self.kernel), PAGE)
        windows = ring("windows", "bfloat16", 2 * min(pages, PAGE))
        # Two threads take turns, so one of them reads every second window.
        rows = ceil_div(self.kernel[0] * (1 + self.is_backward), 2)
        read = ir.Burst("window", rows, self.kernel[1] * self.pixel_bytes, "local")
        reduce = ir.Operate("pool", pages * (1 + self.is_backward), (), None)
        pixel = pieces.threads(
            filled([windows], 1, [read, ir.Barrier()]), emptied([windows], 1, [reduce]), []
        )
        cohort = pieces.cohort(
            self, self.home.cores, [windows, self.halo], pieces.looped(pixels, pixel)
        )
        return pieces.program(self, [cohort])

    def ipu_spread(self) -> vertices.Spread:
        workers = vertices.spread_elements(self).workers
        own, terms = ceil_div(self.result.size, workers), math.prod(self.kernel)
        size = vertices.bytes_of(self.operands[0], own * min(terms, 2 * math.prod(self.stride)))
        code = vertices.exchange("windows", size) + vertices.sums(self.dtype, own, terms, False)
        return vertices.Spread(workers, size, code * (1 + self.is_backward))
