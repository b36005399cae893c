"""One operation on each element, or one of the chains that the vendors have a kernel for."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Self

from tessella.core._op import Op
from tessella.core._stock import StockOp, one_shard_each
from tessella.core._tensor import Home, Tensor, Tiles
from tessella.core._ttnn_text import activation_text, dtype_text
from tessella.core.programs._products import activation_of
from tessella.core.programs._streams import elementwise_program
from tessella.numerics.tensix._unary import TABULATED
from tessella.ops.elementwise._values import BINARY, TTNN_NAMES
from tessella.sim._program import Program
from tessella.sim.machines._stock_prices import SIMPLE

_TIMED = ("add", "sub", "mul", "div", "scaled_add", "exp", "relu", "sqrt", "silu", "gelu_tanh")
_EXACT = ("simple", "cast", "copy", "relu", "relu6")
_WITH_DTYPE = ("add", "sub", "mul", "compare", "cast")
"""The functions whose ttnn call can write another format than it reads."""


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
        is_compared = self.name in (*BINARY[:3], *TABULATED, *TTNN_NAMES) and not self.activation
        return self.is_bfloat16 and is_compared and not has_scalar

    @property
    def writes_its_operands_format(self) -> bool:
        return self.name not in _WITH_DTYPE and bool(self.operands) and not self.is_backward

    @property
    def working_format(self) -> str | None:
        """All its operands have that format, and a selection's booleans too."""
        floats = [x for x in (*self.operands, self.result) if "float" in x.dtype and x.size > 1]
        is_one = self.writes_its_operands_format and self.device.family == "tensix"
        return max(floats, key=lambda x: x.page_bytes).dtype if is_one and floats else None

    def config(self) -> dict[str, str]:
        if not (keywords := super().config()):
            return {}
        if self.name in _WITH_DTYPE:
            keywords["dtype"] = dtype_text(self.result.dtype)
        if self.activation:
            name = "input_tensor_a_activations" if self.name == "mul" else "activations"
            keywords[name] = f"[{activation_text(activation_of(self, self.activation))}]"
        if self.name == "exp" and self.approximate:
            keywords["fast_and_approximate_mode"] = "True"
        return keywords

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
        """All its arrays are cut alike, and worked on in place. ttnn 0.66 refuses that for some."""
        has_one_array = len(self.operands) == 1 and self.name != "cast"
        takes_shards = has_one_array or self.name in BINARY[:3]
        if takes_shards and all(each.size in (1, self.result.size) for each in self.operands):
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
