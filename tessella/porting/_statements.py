"""The records that a port's program is made of, before it has names and functions."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from tessella.porting.kernels._file import Kernels

Path = tuple[str, ...]
"""The names of nested modules, or the keys of a weight."""


@dataclasses.dataclass(eq=False)
class Variable:
    """A ttnn tensor that is no weight, or an array that one is made of."""

    hint: str
    """What it should be called. This is the user's text, and may be anything."""
    shape: tuple[int, ...]
    is_input: bool = False


Piece = str | Variable | Path
"""Source text, a tensor, or the keys of a weight. Only the first is ever printed as it is."""


@dataclasses.dataclass(eq=False)
class Statement:
    """One call, whose results are assigned to variables."""

    targets: tuple[Variable, ...]
    pieces: tuple[Piece, ...]
    scope: Path
    kernel: str
    holds: tuple[Variable, ...] = ()
    """What must outlive it besides its arguments, because the plan's allocations count on that."""
    frees: tuple[Variable, ...] = ()
    checksums: tuple[int | None, ...] = ()
    """Those of its results on the example, where they are known."""


class Program(NamedTuple):
    inputs: list[Variable]
    """The caller's arrays."""
    uploads: list[tuple[Variable, int, str, str]]
    """Each tensor, the input that it is made of, and the text before and after its name."""
    statements: list[Statement]
    results: list[tuple[Piece, str]]
    """Each tensor, and the text that makes the result of its NumPy array."""
    definitions: list[str]
    kernels: Kernels
    weight_memory: dict[Path, str]
    """The memory config of each weight that is not interleaved in DRAM."""


def joined(parts: Sequence[Sequence[Piece]]) -> list[Piece]:
    """Returns the parts with commas between them."""
    return [piece for part in parts for piece in (", ", *part)][1:]
