"""One step in making the additive mask that ttnn's attention and softmax take."""

import dataclasses
from collections.abc import Sequence
from typing import Self

from tessella.core._stock import StockOp
from tessella.core._tensor import Tensor
from tessella.core.programs._streams import elementwise_program
from tessella.sim._program import Program

_PRICED_AS = {
    "mask_times": "mul",
    "mask_floor": "maximum",
    "mask_add": "add",
    "mask_spread": "add",
    "mask_keep": "select",
    "mask_hide": "select",
}


class Mask(StockOp):
    """It is one of ttnn's elementwise kernels, whose operands broadcast."""

    kind = "mask"

    @property
    def is_like_ttsims(self) -> bool:
        return True

    @property
    def published_kind(self) -> str:
        return ""

    def relocated(self, operands: Sequence[Tensor], results: Sequence[Tensor]) -> Self:
        """Attention takes its mask only from DRAM."""
        return super().relocated(operands, [y.at(None) for y in results])

    def tensix(self) -> list[Program]:
        return [elementwise_program(dataclasses.replace(self, name=_PRICED_AS[self.name]))]
