"""What a launch is asked to do: all that its timing depends on, and no data."""

import dataclasses
from typing import Literal

from tessella.chips._description import Device

Mode = Literal["forward", "tangent", "backward"]
Pattern = Literal["shards", "broadcast", "gather"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class NormOptions:
    """What is fixed when a norm is bound, before its operands' types are looked at."""

    mode: Mode
    results: tuple[tuple[str, str], ...]
    """Names and dtypes. A tangent or cotangent has a `d` before its primal's name."""
    group_axes: int
    tiles: tuple[int, ...] | None
    tile_axis: int
    eps: float
    strategy: str
    device: Device


@dataclasses.dataclass(frozen=True, kw_only=True)
class NormRequest(NormOptions):
    """A LayerNorm, or one of its derivatives, on an array of shape [*groups, *rows, width].

    Each group has its own gamma, beta and gate.
    """

    operands: tuple[tuple[str, str], ...]
    """As `results`."""
    shape: tuple[int, ...]

    @property
    def name(self) -> str:
        op = "residual_layer_norm" if "residual" in dict(self.operands) else "layer_norm"
        return op if self.mode == "forward" else f"{op}_{self.mode}"

    @property
    def dtype(self) -> str:
        return self.operands[0][1]


@dataclasses.dataclass(frozen=True, kw_only=True)
class MoveRequest:
    """Shards of `shape` go from the `sources` to the `targets`.

    One to one, or every shard to every target (`broadcast`), or the reverse of that (`gather`).
    """

    pattern: Pattern
    shape: tuple[int, ...]
    dtype: str
    element_bytes: int
    sources: tuple[int, ...]
    targets: tuple[int, ...]
    device: Device

    @property
    def name(self) -> str:
        return "tile_move"


Request = NormRequest | MoveRequest
