"""One operation on each element, or one of the chains that the vendors have a kernel for."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Self

from tessella.chips._description import PAGE
from tessella.chips._formats import BLOCK, BLOCK_FLOATS
from tessella.core._op import Op
from tessella.core._stock import StockOp, one_shard_each
from tessella.core._tensor import Home, Tensor, Tiles
from tessella.core._ttnn_text import activation_text, dtype_text
from tessella.core.programs._products import activation_of
from tessella.core.programs._streams import elementwise_program
from tessella.numerics.tensix._unary import TABULATED
from tessella.ops.copy._op import Copy
from tessella.ops.elementwise._values import BINARY, TTNN_NAMES
from tessella.sim._program import Program
from tessella.sim.machines._stock_prices import SIMPLE

_TIMED = (
    "add",
    "sub",
    "mul",
    "div",
    "scaled_add",
    "exp",
    "relu",
    "sqrt",
    "silu",
    "gelu",
    "gelu_tanh",
)
_EXACT = ("simple", "cast", "copy", "relu", "relu6")
KEEP_ZERO = (
    *("mul", "cast", "copy", "negate", "abs", "sqrt", "tanh", "relu", "relu6", "silu"),
    *("gelu", "gelu_tanh", "hardswish", "mish", "elu"),
)
_WITH_DTYPE = ("add", "sub", "mul", "compare", "cast")
"""The functions whose ttnn call can write another format than it reads."""


class Elementwise(StockOp, kw_only=True):
    """Its `activation` is taken of the first operand of a product, or of the result of a sum."""

    kind = "elementwise"
    is_filled: bool = False
    """Whether it is the kernel alone, after the launch that fills the padding."""

    @property
    def rounds(self) -> bool:
        return super().rounds and self.name not in (*SIMPLE, *_EXACT)

    @property
    def is_like_ttsims(self) -> bool:
        if self.name == "cast":
            return self.device.family == "tensix" and self.result.dtype in self.device.dtypes
        formats = {x.dtype for x in (*self.operands, self.result) if x.size > 1}
        is_narrow = self.device.family == "tensix" and formats <= {"bfloat16", "bfloat8_b"}
        return is_narrow and self.name in (*BINARY, *TABULATED, *TTNN_NAMES, "relu", "relu6")

    @property
    def writes_its_operands_format(self) -> bool:
        lacks_dtype = self.name not in (*_WITH_DTYPE, "is_finite") or self._spoils_its_blocks
        return lacks_dtype and bool(self.operands) and not self.is_backward

    @property
    def _spoils_its_blocks(self) -> bool:
        """Whether it would write numbers into the padding, which shares a block's exponent.

        The reciprocal of a padding of zeros would turn the last columns into zeros.
        """
        if self.result.dtype not in BLOCK_FLOATS or not math.prod(self.shape[-1:]) % BLOCK:
            return False
        are_rows = all(x.shape[-1:] == self.shape[-1:] for x in self.operands)
        return not (self.name in KEEP_ZERO or (self.name in ("add", "sub") and are_rows))

    @property
    def working_format(self) -> str | None:
        """All its operands have that format, and a selection's booleans too."""
        floats = [x for x in (*self.operands, self.result) if "float" in x.dtype and x.size > 1]
        is_one = self.writes_its_operands_format and self.device.family == "tensix"
        is_one &= self.can_move
        name = max(floats, key=lambda x: x.page_bytes).dtype if is_one and floats else None
        is_wrong_in_blocks = self._spoils_its_blocks or self._spreads_its_condition
        return "bfloat16" if name in BLOCK_FLOATS and is_wrong_in_blocks else name

    @property
    def _spreads_its_condition(self) -> bool:
        """Whether it selects between two arrays under a mask that is broadcast."""
        if self.name != "select" or len(self.operands) != 3:
            return False
        mask, *values = self.operands
        return mask.size < self.result.size and all(x.size > 1 for x in values)

    @property
    def clears_padding(self) -> bool:
        """Whether it is a cast to a block float whose last block has padding, which it zeroes."""
        is_narrowing = self.name == "cast" and self.operands[0].dtype in ("bfloat16", "float32")
        is_ragged = math.prod(self.shape[-1:]) % BLOCK and self.result.dtype in BLOCK_FLOATS
        return bool(is_narrowing and is_ragged and self.can_move and not self.is_filled)

    @property
    def casts_its_answer(self) -> bool:
        """Whether it is a test that ttnn answers in a format which is not that of booleans."""
        is_test = self.name == "is_finite" and self.device.family == "tensix" and self.can_move
        return is_test and self.result.dtype == "bool" and self.operands[0].dtype != "bfloat16"

    def expanded(self) -> Sequence[Op]:
        if self.casts_its_answer:
            answer = self.operands[0].at(None)
            cast = self.launching(Elementwise, name="cast", operands=(answer,), result=self.result)
            return [self.relocated(self.operands, [answer]), cast]
        if not self.clears_padding:
            return [self]
        x = self.operands[0]
        edge = Tensor((x.bands * PAGE, PAGE), x.dtype, x.home)
        fill = self.launching(Copy, name="fill_pad", operands=(edge,), result=edge)
        return [fill, dataclasses.replace(self, is_filled=True)]

    def temporaries(self) -> Sequence[int]:
        return ()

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
        has_one_array = len(self.operands) == 1 and self.name not in ("cast", "is_finite")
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
            own += ["prepass"] * (name == "mul" and self.device.family == "tensix")
        if self.is_backward and name not in ("relu", "relu6", "dropout"):
            own += ["fma", "mul"]
        return own + ["mul" for _ in self.more_results]

    @property
    def published_kind(self) -> str:
        return super().published_kind if self.name in ("cast", *_TIMED) else ""

    @property
    def published_options(self) -> tuple[str, ...]:
        is_arithmetic = self.name in ("add", "sub", "mul")
        own = () if is_arithmetic else (activation_of(self, self.name),)
        activations = [self.activation] if self.activation not in (None, "relu") else []
        return *own, *filter(None, activations), *super().published_options

    def tensix(self) -> list[Program]:
        return [elementwise_program(self)]
