"""The vendors' own kernels. Their programs have no addresses and carry no data."""

import abc
import dataclasses
import enum
import itertools
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, ClassVar, Self, TypeVar

from tessella.chips._description import Device
from tessella.core._op import Op
from tessella.core._scope import Settings
from tessella.core._tags import XLA
from tessella.core._tensor import Tensor, Tiles
from tessella.core._ttnn_text import compute_config
from tessella.core.programs import _vertices as vertices
from tessella.core.programs._building import Code
from tessella.sim._program import Program

FIDELITIES = {"LoFi": 1, "HiFi2": 2, "HiFi3": 3, "HiFi4": 4}
"""How many phases a multiply takes on Tensix's matrix unit."""


class Choice(enum.StrEnum):
    """What a kernel's caller can leave to `offload`. Most are named as the op's fields are."""

    MATH_FIDELITY = "math_fidelity"
    FP32_ACCUMULATE = "fp32_accumulate"
    PACKER_L1_ACC = "packer_l1_acc"
    APPROXIMATE = "approximate"
    MAX_CORES = "max_cores"
    MEMORY = "memory"
    """Where its arrays are, and in which formats."""
    KERNEL = "kernel"
    """Whether another of ttnn's functions, with other bits, takes its place."""
    EXP_APPROX_MODE = "exp_approx_mode"
    Q_CHUNK_SIZE = "q_chunk_size"
    K_CHUNK_SIZE = "k_chunk_size"
    BACKWARD_Q_CHUNK_SIZE = "backward q_chunk_size"
    BACKWARD_K_CHUNK_SIZE = "backward k_chunk_size"


ARITHMETIC = (
    Choice.MATH_FIDELITY,
    Choice.FP32_ACCUMULATE,
    Choice.PACKER_L1_ACC,
    Choice.APPROXIMATE,
)
"""The options of every stock kernel that affect its result's bits."""
OPTIONS = (*ARITHMETIC, Choice.MAX_CORES)
LAYOUT = (Choice.MEMORY, Choice.MAX_CORES)
"""What may stay open once an op has its values."""

_Stock = TypeVar("_Stock", bound="StockOp")


class StockOp(Op, kw_only=True):
    keeps_format: ClassVar[bool] = False
    """Whether a block float stays one."""
    keeps_sharding: ClassVar[bool] = False
    """Whether a public call's result is sharded as its operand is."""
    has_operand_shape: ClassVar[bool] = False
    """Whether a report gives the first operand's shape, and not the result's."""
    shard_rank: ClassVar[int | None] = None
    """The fewest axes that a public call takes on each of an IPU's tiles. None if it takes none."""
    strategy = "stock"

    name: Annotated[str, "name"]
    operands: Annotated[tuple[Tensor, ...], "operands"]
    result: Annotated[Tensor, "result"]
    more_results: Annotated[tuple[Tensor, ...], "more_results"] = ()
    device: Annotated[Device, "device"]
    math_fidelity: Annotated[str, "math_fidelity"] = "HiFi4"
    fp32_accumulate: Annotated[bool, "fp32_accumulate"] = False
    packer_l1_acc: Annotated[bool, "packer_l1_acc"] = True
    approximate: Annotated[bool, "approximate"] = False
    activation: Annotated[str | None, "activation"] = None
    """The activation that it applies on the way, if any."""
    is_backward: Annotated[bool, "is_backward"] = False
    in_place: Annotated[bool, "in_place"] = False
    """Whether its result is only the part that it changes of a larger array."""
    max_cores: Annotated[int | None, "max_cores"] = None
    tiles: Annotated[Tiles | None, "tiles"] = None
    """The IPU tiles that each have such operands. None if they are spread over the chip."""
    left_open: Annotated[tuple[Choice, ...], "unset"] = ()
    bits: Annotated[str, "bits"] = XLA

    # Options

    @classmethod
    def open(cls, device: Device, **fields: Any) -> Self:
        """Returns one that leaves all its options to `offload`."""
        return cls(device=device, left_open=(*OPTIONS, Choice.MEMORY), **fields)

    def defaults(self) -> dict[str, Any]:
        """Returns ttnn's options for such operands."""
        return {"math_fidelity": "HiFi4", "fp32_accumulate": False}

    def within(self, settings: Settings) -> Self:
        asked = {name: value for name, value in vars(settings).items() if value is not None}
        chosen = (self.defaults() | asked).items()
        return dataclasses.replace(self, **{n: v for n, v in chosen if n in self.left_open})

    def leaving_open(self, choices: Iterable[Choice]) -> Self:
        """Returns a copy in which only those of its open choices stay open."""
        kept = set(choices)
        return dataclasses.replace(self, left_open=tuple(c for c in self.left_open if c in kept))

    def pinned(self) -> Self:
        return self.leaving_open(LAYOUT)

    def settled_as(self, kernel: Self) -> Self:
        options: dict[str, Any] = {name: getattr(kernel, name) for name in (*ARITHMETIC, "bits")}
        still_open = (choice for choice in self.left_open if choice not in ARITHMETIC)
        return dataclasses.replace(self, **options).leaving_open(still_open)

    def launching(self, cls: type[_Stock], **fields: Any) -> _Stock:
        """Returns another kernel, with this one's options."""
        options: dict[str, Any] = {name: getattr(self, name) for name in (*OPTIONS, "bits")}
        return cls(device=self.device, **options | fields)

    # Bits

    def known_as(self, bits: str) -> Self:
        return dataclasses.replace(self, bits=bits)

    @property
    def best_bits(self) -> str:
        return self.bits

    @property
    def rounds(self) -> bool:
        return not (self.keeps_format or self.only_moves) and "float" in self.result.dtype

    @property
    def working_format(self) -> str | None:
        """A caller who places the arrays has chosen their formats too."""
        return super().working_format if self.can_move else None

    @property
    def is_bfloat16(self) -> bool:
        arrays = (*self.operands, *self.results)
        return self.device.family == "tensix" and {x.dtype for x in arrays} == {"bfloat16"}

    # Arrays

    @property
    def can_move(self) -> bool:
        return Choice.MEMORY in self.left_open

    def relocated(self, operands: Sequence[Tensor], results: Sequence[Tensor]) -> Self:
        first, *more = results
        return dataclasses.replace(
            self, operands=tuple(operands), result=first, more_results=tuple(more)
        )

    def differentiated(self, varied: Sequence[bool]) -> Self | None:
        """Returns the usual `backward`, which writes an array like each of those operands."""
        if not (gradients := list(itertools.compress(self.operands, varied))):
            return None
        backward = dataclasses.replace(self, name=f"{self.name}_backward", is_backward=True)
        return backward.known_as(XLA).relocated((*self.results, *self.operands), gradients)

    def for_members(self, size: int, mapped: Sequence[bool]) -> Self:
        own = zip(self.operands[1:], mapped[1:], strict=False)
        operands = [self.operands[0].batched(size), *(t.batched(size) if m else t for t, m in own)]
        return self.relocated(operands, [each.batched(size) for each in self.results])

    def for_member(self, member: Self) -> Self:
        """Returns the kernel for one member of a batch, with the batch's formats and options."""

        def like(own: Sequence[Tensor], shaped: Sequence[Tensor]) -> list[Tensor]:
            return [dataclasses.replace(y, dtype=x.dtype) for x, y in zip(own, shaped, strict=True)]

        operands, results = like(self.operands, member.operands), like(self.results, member.results)
        return self.relocated(operands, results)

    def keeps_to_tiles(self, first_axes: Sequence[int], tiles: Tiles) -> bool:
        """Returns whether each tile can work on its own shards, of arrays with those first axes."""
        return False

    def for_shards(self, tiles: Tiles) -> Self:
        """Returns the kernel for one tile's shards."""

        def shard(tensor: Tensor) -> Tensor:
            return tensor.with_first_axis(lambda size: max(size // len(tiles), 1))

        own = self.relocated(list(map(shard, self.operands)), list(map(shard, self.results)))
        return dataclasses.replace(own, tiles=tiles)

    @property
    def results(self) -> tuple[Tensor, ...]:
        return self.result, *self.more_results

    @property
    def result_tiles(self) -> Tiles | None:
        return self.tiles

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.operands[0] if self.has_operand_shape else self.result).shape

    @property
    def dtype(self) -> str:
        return max(self.operands, key=lambda each: each.size, default=self.result).dtype

    # Programs

    def programs(self) -> Sequence[Program]:
        if self.device.family == "tensix":
            return self.tensix()
        return [vertices.on_tiles(self, self.tiles) if self.tiles else vertices.spread(self)]

    @abc.abstractmethod
    def tensix(self) -> Sequence[Program]: ...

    def ipu_shard(self) -> Code:
        """Returns what an IPU tile does for each of its shards."""
        return vertices.elementwise(self, self.result.size)

    def ipu_gathering(self, tiles: int) -> Code:
        """Returns what so many tiles then do together."""
        return []

    def ipu_spread(self) -> vertices.SpreadWork:
        """Returns what an IPU does for plain arrays."""
        return vertices.spread_elements(self)

    def blocks(self) -> Sequence[str]:
        """Says in which blocks it adds up its terms, if that affects its bits."""
        return ()

    @property
    def compute_config(self) -> str:
        """Its options for the compute kernel, as source text."""
        return compute_config(
            self.math_fidelity,
            self.fp32_accumulate,
            approximate=self.approximate,
            packer_l1_acc=self.packer_l1_acc and self.has_weights,
        )

    @property
    def published_kind(self) -> str:
        """Its kind, unless it is a derivative. All timings of an IPU had placed arrays."""
        is_like_them = self.device.family == "tensix" or self.tiles
        return self.kind if is_like_them and not self.is_backward else ""

    @property
    def operations(self) -> list[str]:
        """What it does to each element, if it works on them one by one."""
        return [self.name]

    @property
    def cores(self) -> int:
        return min(self.max_cores or self.device.num_tiles, self.device.num_tiles)

    @property
    def phases(self) -> int:
        return FIDELITIES[self.math_fidelity]

    @property
    def passes(self) -> int:
        """How often it goes over its arrays. Assumed: a derivative repeats the forward pass."""
        return 2 if self.is_backward else 1

    @property
    def intermediate(self) -> str:
        return "float32" if self.fp32_accumulate else "bfloat16"


def one_shard_each(first_axes: Sequence[int], tiles: Tiles) -> bool:
    """Returns whether arrays with those first axes have one shard for each of the tiles."""
    return all(size == len(tiles) for size in first_axes)
