"""What a launch is asked to do: all that its timing depends on, and no data."""

import dataclasses
from typing import Literal

from tessella.chips._description import PAGE, Device
from tessella.kernels._homes import Home
from tessella.kernels._map import MapRequest
from tessella.kernels.stock._request import StockRequest
from tessella.numerics._expression import Extent
from tessella.numerics._formula import Formula

Mode = Literal["forward", "tangent", "backward"]
Phase = Literal["whole", "statistics", "merge"]
Pattern = Literal["shards", "broadcast", "gather"]
Collective = Literal["all_gather", "reduce_scatter", "all_reduce", "permute"]

STATISTICS = ("mean", "variance", "mean_change", "covariance")
"""Of one chip's part of each row. The merge phase reads "mean 0", "mean 1" and so on."""


def extent_of(name: str) -> Extent:
    """By its first word. A user's kernel has `row`, `column` and `full` arrays."""
    kind = name.partition(" ")[0]
    if kind in (*STATISTICS, "row"):
        return Extent.PER_ROW
    is_parameter = kind.removeprefix("d") in ("gamma", "beta", "gate", "column")
    return Extent.PER_COLUMN if is_parameter else Extent.FULL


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

    subtracts_mean: bool = True
    zero_centered_gamma: bool = False
    transposed: tuple[str, ...] = ()
    """The primals whose last two axes are swapped."""
    kcat_pages: int | None = None
    lean: bool = True
    sfpu_broadcast: bool = False
    math_fidelity: str = "HiFi4"
    """This and the next two are for strategy "ttnn" alone."""
    fp32_accumulate: bool = True
    gamma_layout: str = "tile"
    homes: tuple[tuple[str, Home], ...] = ()
    """Of the primals that are in L1."""
    phase: Phase = "whole"
    chips: int = 1
    """How many share each row. Their kernels have two phases, with an all-gather between."""
    formula: Formula | None = None
    """A user's arithmetic, in place of a norm's."""
    label: str = ""

    def is_transposed(self, name: str) -> bool:
        return name.removeprefix("d") in self.transposed

    def home(self, name: str) -> Home | None:
        return dict(self.homes).get(name.removeprefix("d").removesuffix(" again"))

    def shape_of(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Of an operand or a result, if x has `shape`."""
        if extent_of(name) == Extent.PER_COLUMN:
            return (*shape[: self.group_axes], shape[-1])
        if extent_of(name) == Extent.PER_ROW:
            return (*shape[:-1], 1)
        if name == "y" and self.kcat_pages:
            return (*shape[:-1], self.kcat_pages * PAGE)
        return (*shape[:-2], shape[-1], shape[-2]) if self.is_transposed(name) else shape


@dataclasses.dataclass(frozen=True, kw_only=True)
class NormRequest(NormOptions):
    """A norm, or one of its derivatives, on an array of shape [*groups, *rows, width].

    Each group has its own gamma, beta and gate.
    """

    operands: tuple[tuple[str, str], ...]
    """As `results`."""
    shape: tuple[int, ...]

    @property
    def name(self) -> str:
        words = (
            "residual" if "residual" in dict(self.operands) else "",
            self.label or ("layer_norm" if self.subtracts_mean else "rms_norm"),
            "" if self.mode == "forward" else self.mode,
            "" if self.phase == "whole" else self.phase,
        )
        return "_".join(filter(None, words))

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
    picks: tuple[int, ...] | None = None
    """Which shard each target gets, if some get the same one."""

    @property
    def name(self) -> str:
        return "tile_move"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReshardRequest:
    """An array on a Tensix chip goes from one home to another."""

    shape: tuple[int, ...]
    dtype: str
    source: Home | None
    target: Home | None
    device: Device

    @property
    def name(self) -> str:
        return "reshard"


@dataclasses.dataclass(frozen=True, kw_only=True)
class CollectiveRequest:
    """One chip's part in a collective over a line of `chips`."""

    name: Collective
    shape: tuple[int, ...]
    """Of the operand."""
    dtype: str
    axis: int
    """The one that is gathered or scattered."""
    chips: int
    device: Device
    source: Home | None = None
    target: Home | None = None


Request = NormRequest | MoveRequest | ReshardRequest | CollectiveRequest | StockRequest | MapRequest
