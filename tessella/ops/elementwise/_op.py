"""One operation on each element, or one of the chains that the vendors have a kernel for."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Self

from tessella.core._op import Op
from tessella.core._stock import StockOp, one_shard_each
from tessella.core._tensor import Home, Tensor, Tiles
from tessella.core.programs._products import activation_of
from tessella.core.programs._streams import elementwise_program
from tessella.numerics.tensix._unary import TABULATED
from tessella.ops.elementwise._values import BINARY
from tessella.sim._program import Program
from tessella.sim.machines._stock_prices import SIMPLE

_TIMED = ("add", "sub", "mul", "div", "scaled_add", "exp", "relu", "sqrt", "silu", "gelu_tanh")
_EXACT = ("simple", "cast", "copy", "relu", "relu6")


class Elementwise(StockOp):
    """Its `activation` is taken of the first operand of a product, or of the result of a sum."""

    kind = "elementwise"

    @property
    def rounds(self) -> bool:
        return super().rounds and self.name not in (*SIMPLE, *_EXACT)

    @property
    def is_like_ttsims(self) -> bool:
        if self.name == "cast":
            return self.device.family == "tensix" and self.result.dtype in self.device.dtypes
        has_scalar = self.name != "mul" and any(each.size == 1 for each in self.operands)
        is_compared = self.name in (*BINARY[:3], *TABULATED) and not self.activation
        return self.is_bfloat16 and is_compared and not has_scalar

    def backward(self, varied: Sequence[bool]) -> Op | None:
        op = None if self.is_backward else self.differentiated(varied[: len(self.operands)])
        return op.relocated(op.operands[:1], op.results) if op and self.name == "dropout" else op

    def for_members(self, size: int, mapped: Sequence[bool]) -> Self:
        def member(tensor: Tensor, is_own: bool = True) -> Tensor:
            return dataclasses.replace(tensor, shape=(size if is_own else 1, *tensor.shape))

        operands = [member(*each) for each in zip(self.operands, mapped, strict=False)]
        return self.relocated(operands, list(map(member, self.results)))

    def takes_order(self, order: tuple[int, ...], shape: tuple[int, ...]) -> bool:
        return self.can_move

    def in_order(self, order: tuple[int, ...], shapes: Sequence[tuple[int, ...]]) -> Self:
        def permuted(x: Tensor) -> Tensor:
            has_all_axes = len(x.shape) == len(order)
            shape = tuple(x.shape[axis] for axis in order) if has_all_axes else x.shape
            return dataclasses.replace(x, shape=shape)

        return self.relocated(list(map(permuted, self.operands)), list(map(permuted, self.results)))

    def keeps_to_tiles(self, first_axes: Sequence[int], tiles: Tiles) -> bool:
        return one_shard_each(first_axes, tiles)

    def sharded(self, homes: Sequence[Home]) -> Iterator[Self]:
        """All its arrays are cut alike, and worked on in place."""
        if all(each.size in (1, self.result.size) for each in self.operands):
            for home in homes:
                operands = [x.at(home) if x.size > 1 else x for x in self.operands]
                yield self.relocated(operands, [each.at(home) for each in self.results])

    @property
    def operations(self) -> list[str]:
        """A derivative takes the function again, and a little arithmetic for each gradient."""
        name = self.name.removesuffix("_backward")
        own = ["random", "select"] if name == "dropout" else [activation_of(self, name)]
        if self.activation and self.activation != "relu":  # the packer does that
            own.append(activation_of(self, self.activation))
        if self.is_backward and name not in ("relu", "relu6", "dropout"):
            own += ["fma", "mul"]
        return own + ["mul" for _ in self.more_results]

    @property
    def published_kind(self) -> str:
        return super().published_kind if self.name in ("cast", *_TIMED) else ""

    def tensix(self) -> list[Program]:
        return [elementwise_program(self)]
