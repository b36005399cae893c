"""The ttnn call that makes a launch, as each op's `_ttnn.py` describes it.

One description has two readers. The compiler learns from it in which shapes and layouts ttnn needs
the launch's arrays, and launches whatever brings them there. The port prints it.

ttnn pads each matrix of a tensor to whole pages, so a tensor's shape decides where its elements
are. Two shapes are views of the same pages if `Pages.of` gives the same for both.
"""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import numpy as np

from tessella._frozen import Frozen
from tessella.chips._description import PAGE, whole_pages
from tessella.core._meaning import Meaning
from tessella.core._stored import Array
from tessella.errors import UnsupportedError

if TYPE_CHECKING:
    from tessella.core._op import Op

Shape = tuple[int, ...]

_MOST_PADDING = 4 / 3

IN_DRAM = {"memory_config": "ttnn.DRAM_MEMORY_CONFIG"}
"""The keywords of a call whose result only another call of the same launch reads."""

ANY_SHAPE: Shape = (-1,)
"""Stands for the shape that the array has already. All such arrays of one call have the same."""


def any_rows(width: int) -> Shape:
    """Stands for rows of that width, however they are grouped into matrices.

    All such arrays of one call are grouped alike.
    """
    return -1, width


def merged_axes(shapes: Sequence[Shape]) -> list[Shape]:
    """Returns shapes that broadcast as these do, with the fewest axes but at least four.

    The last axis stays as it is.
    """
    rank = max(1, *map(len, shapes))
    *leading, last = zip(*((*[1] * (rank - len(each)), *each) for each in shapes), strict=True)
    axes: list[tuple[int, ...]] = []
    for sizes in (each for each in leading if max(each) > 1):
        if axes and [size > 1 for size in axes[-1]] == [size > 1 for size in sizes]:
            axes[-1] = tuple(map(operator.mul, axes[-1], sizes))
        else:
            axes.append(sizes)
    ones = [(1,) * len(shapes)] * (3 - len(axes))
    return list(zip(*ones, *axes, last, strict=True))


def number_text(number: float, dtype: str) -> str:
    """Returns a number of that dtype as source text."""
    if "int" in dtype:
        return str(int(number))
    return str(np.float32(number)) if math.isfinite(number) else f'float("{float(number)}")'


class Pages(NamedTuple):
    """How a tensor's elements lie in its pages."""

    width: int
    rows: int
    """The height of each matrix, if those are padded apart, and otherwise 0."""

    @classmethod
    def of(cls, shape: Shape, *, is_tiled: bool = True) -> Pages:
        """A row-major tensor has no padding, so only its width counts."""
        *batch, rows, width = (1, 1, *shape)
        return cls(width, rows if is_tiled and rows % PAGE and math.prod(batch) > 1 else 0)

    @staticmethod
    def is_worth_padding(rows: int) -> bool:
        """Returns whether matrices so high are padded apart even where no call needs that."""
        return whole_pages(rows) <= rows * _MOST_PADDING

    def shape(self, size: int) -> Shape:
        """Returns the shape of four axes in which so many elements lie like this."""
        rows = size // self.width
        is_padded = self.rows and rows > self.rows and not rows % self.rows
        return (
            (rows // self.rows, 1, self.rows, self.width) if is_padded else (1, 1, rows, self.width)
        )


class Operand(Frozen):
    """One of the launch's inputs. If that is a weight or a constant, it is loaded as asked."""

    place: int
    shape: Shape = ANY_SHAPE
    """It has the elements of the input's `extent`, or else those of its whole `shape`."""
    is_tiled: bool = True
    name: str = "weight"
    """What the port calls it, if it is loaded."""
    dtype: str | None = None
    """The format that the call needs, if that is not the plan's."""
    may_be_narrow: bool = False
    """Whether `any_rows` stands only for the input's `extent`, as `ANY_SHAPE` always does."""
    limit: int | None = None
    """For indices, the number of rows that they choose from."""
    wraps: bool = False
    """For indices, whether a negative one counts from the end."""
    spacing: tuple[int, int] | None = None
    """For rows of pixels that are an argument, their channels, and what the host pads those to."""

    def finds(self, x: Array) -> bool:
        """Returns whether that input is stored as the call needs it."""
        stored = x.stored
        width = math.prod((stored.matrix or stored.extent)[-1:])
        if self.is_tiled != stored.is_tiled or self.size_of(x) != math.prod(stored.extent):
            return False
        if self.shape[0] < 0:
            return self.shape == ANY_SHAPE or self.shape[-1] == width
        return Pages.of(self.shape, is_tiled=self.is_tiled) == (width, stored.matrix_rows)

    def size_of(self, x: Array) -> int:
        """Returns how many elements the call needs of that input."""
        if self.shape[0] >= 0:
            return math.prod(self.shape)
        return math.prod(x.extent if self.may_be_narrow or self.shape == ANY_SHAPE else x.shape)


class Loaded(Frozen, eq=False):
    """A tensor that is worked out when the port is written, such as a filter in ttnn's order."""

    name: str
    make: Callable[..., Any]
    """It takes the inputs at `places`, as float32 if they are floats, and gives an array."""
    places: tuple[int, ...] = ()
    dtype: str = "bfloat16"
    is_tiled: bool = True
    is_on_host: bool = False


class Result(Frozen):
    """The tensor that a call gives for one of the launch's outputs."""

    shape: Shape = ANY_SHAPE
    is_tiled: bool = True
    keeps_blocks: bool = True
    """For a call that moves elements, whether those that shared an exponent still can."""


class Call(Frozen, eq=False):
    """A call of a function, such as `ttnn.linear`.

    An argument is source text, an `Operand`, a `Loaded`, a list of those, or another `Call`. That
    one must launch a kernel, which the op prices, and its result is freed after the outermost call.
    The text `device` is the card.
    """

    function: str
    arguments: Sequence[Argument]
    keywords: Mapping[str, Argument] = dataclasses.field(default_factory=dict)
    results: tuple[Result, ...] = (Result(),)
    definition: str = ""
    """The source of the function, if the port defines it. It may use `ttnn`, `np` and `harness`."""
    is_view: bool = False
    """Whether its result is in its first argument's memory, and so is not freed."""
    generated: Any = None
    """A row op whose kernel the port defines. `function` is then the user's name for it."""

    def parts(self) -> Iterator[Operand | Loaded | Call]:
        """Yields its arguments that are no text, at any depth, with each call after its own."""
        for argument in (*self.arguments, *self.keywords.values()):
            for part in argument if isinstance(argument, list) else [argument]:
                if isinstance(part, Call):
                    yield from part.parts()
                if not isinstance(part, str):
                    yield part


Argument = str | Operand | Loaded | Call | list[Any]

_Op = TypeVar("_Op", bound="Op")


class CallRequest(Generic[_Op], Frozen, eq=False):
    """One launch of a plan."""

    op: _Op
    meaning: Meaning
    inputs: tuple[Array, ...]
    outputs: tuple[Array, ...]
    operands: tuple[int, ...]
    """The place of each of the op's operands among the inputs."""
    keywords: Callable[[], Mapping[str, str]]
    """Gives `op.config()` to the port. The compiler has not chosen layouts yet, and gets none."""


class NoCallError(UnsupportedError):
    """ttnn has no call for a launch. The message says why, and what to do about it."""


Calls = Call | Sequence[Call]
"""Several calls are made in order, and their results together are the launch's outputs."""
_Describe = TypeVar("_Describe", bound=Callable[[CallRequest[Any]], Calls])
_registered: dict[str, Callable[[CallRequest[Any]], Calls]] = {}


def ttnn_call(kind: str) -> Callable[[_Describe], _Describe]:
    """Registers the function that describes the calls of this kind of op."""

    def register(function: _Describe) -> _Describe:
        _registered[kind] = function
        return function

    return register


def calls_for(request: CallRequest[Any]) -> Sequence[Call]:
    """Returns the launch's calls, or raises `NoCallError`."""
    if request.op.kind not in _registered or getattr(request.op, "is_backward", False):
        raise NoCallError("write it with other ops, or call it outside the offloaded function")
    calls = _registered[request.op.kind](request)
    return [calls] if isinstance(calls, Call) else calls
