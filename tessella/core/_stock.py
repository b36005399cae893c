"""The vendors' own kernels. Their programs have no addresses and carry no data."""

import abc
import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import Annotated, Any, ClassVar, Self, TypeVar

import jax

from tessella.chips._description import Device
from tessella.core._op import Op
from tessella.core._primitive import Batched, Pair
from tessella.core._scope import Settings
from tessella.core._tags import XLA
from tessella.core._tensor import Tensor, Tiles
from tessella.core.graph._graph import GraphNode, Value
from tessella.core.graph._vocabulary import ELEMENTWISE
from tessella.core.programs import _vertices as vertices
from tessella.core.programs._building import Code
from tessella.errors import UnsupportedError
from tessella.sim._program import Program

FIDELITIES = {"LoFi": 1, "HiFi2": 2, "HiFi3": 3, "HiFi4": 4}
"""How many phases a multiply takes on Tensix's matrix unit."""
OPTIONS = ("math_fidelity", "fp32_accumulate", "packer_l1_acc", "approximate", "max_cores")
LAYOUT = ("memory", "max_cores")
"""What may stay open once an op has its values."""

_Stock = TypeVar("_Stock", bound="StockOp")


class StockOp(Op, kw_only=True):
    computes: ClassVar[Collection[str]] = ()
    """The nodes of an offloaded function that it is selected for."""
    keeps_format: ClassVar[bool] = False
    """Whether a block float stays one."""
    has_operand_shape: ClassVar[bool] = False
    """Then a report gives that, and not the result's."""
    contracts: ClassVar[bool] = False
    """Then it takes its operands' axes in any order, and gives its result's in any."""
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
    """One that it applies on the way."""
    is_backward: Annotated[bool, "is_backward"] = False
    in_place: Annotated[bool, "in_place"] = False
    """Then its result is only the part that it changes of a larger array."""
    max_cores: Annotated[int | None, "max_cores"] = None
    tiles: Annotated[tuple[int, ...] | None, "tiles"] = None
    """On an IPU, those that each have such operands. None if they are spread over the chip."""
    unset: Annotated[tuple[str, ...], "unset"] = ()
    """What its caller left open: some of `OPTIONS`, and `memory` for where its arrays are."""
    bits: Annotated[str, "bits"] = XLA
    batch_axes: tuple[tuple[int | None, ...], ...] = ()
    """The `in_axes` of each `vmap` around it, innermost first."""

    @classmethod
    def select(cls, node: GraphNode, **fields: Any) -> "StockOp | None":
        """For a node that it `computes`. The `fields` replace those that the node gives.

        The op's operands are the first of the node's inputs, which this may put in order.
        """
        given = {
            "name": ELEMENTWISE.get(node.name, node.name),
            "operands": tuple(each.tensor() for each in node.inputs),
            "result": node.outputs[0].tensor(),
        }
        return cls.open(node.settings.device, **given | fields)

    @classmethod
    def open(cls, device: Device, **fields: Any) -> Self:
        """With all its options left to `offload`."""
        return cls(device=device, unset=(*OPTIONS, "memory"), **fields)

    def defaults(self) -> dict[str, Any]:
        """ttnn's options for such operands."""
        return {"math_fidelity": "HiFi4", "fp32_accumulate": False}

    def within(self, settings: Settings) -> Self:
        asked = {name: value for name, value in vars(settings).items() if value is not None}
        chosen = (self.defaults() | asked).items()
        return dataclasses.replace(self, **{n: value for n, value in chosen if n in self.unset})

    def pinned(self) -> Self:
        return dataclasses.replace(self, unset=tuple(n for n in self.unset if n in LAYOUT))

    def known_as(self, bits: str) -> Self:
        return dataclasses.replace(self, bits=bits)

    @property
    def best_bits(self) -> str:
        return self.bits

    @property
    def rounds(self) -> bool:
        return not self.keeps_format and "float" in self.result.dtype

    @property
    def is_bfloat16(self) -> bool:
        arrays = (*self.operands, *self.results)
        return self.device.family == "tensix" and {x.dtype for x in arrays} == {"bfloat16"}

    @property
    def rearranges(self) -> bool:
        """Then a neighbour that `contracts` makes it needless."""
        return self.kind in ("transpose", "heads")

    @property
    def can_move(self) -> bool:
        return "memory" in self.unset

    def relocated(self, operands: Sequence[Tensor], results: Sequence[Tensor]) -> Self:
        first, *more = results
        return dataclasses.replace(
            self, operands=tuple(operands), result=first, more_results=tuple(more)
        )

    def launching(self, cls: type[_Stock], **fields: Any) -> _Stock:
        """Another kernel, with this one's options."""
        return cls(device=self.device, **{n: getattr(self, n) for n in (*OPTIONS, "bits")} | fields)

    def differentiated(self, varied: Sequence[bool]) -> Self | None:
        """The usual `backward`, which writes an array like each of those operands."""
        if not (gradients := list(itertools.compress(self.operands, varied))):
            return None
        backward = dataclasses.replace(self, name=f"{self.name}_backward", is_backward=True)
        return backward.known_as(XLA).relocated((*self.results, *self.operands), gradients)

    def for_members(self, size: int, mapped: Sequence[bool]) -> Self:
        own = zip(self.operands[1:], mapped[1:], strict=False)
        operands = [self.operands[0].batched(size), *(t.batched(size) if m else t for t, m in own)]
        return self.relocated(operands, [each.batched(size) for each in self.results])

    def for_member(self, member: Self) -> Self:
        """For one member of a batch, with the batch's formats and options."""

        def like(own: Sequence[Tensor], shaped: Sequence[Tensor]) -> list[Tensor]:
            return [dataclasses.replace(y, dtype=x.dtype) for x, y in zip(own, shaped, strict=True)]

        operands, results = like(self.operands, member.operands), like(self.results, member.results)
        return self.relocated(operands, results)

    def config(self) -> dict[str, str]:
        fused = {"activation": repr(self.activation)} if self.activation else {}
        return super().config() | fused

    def on_tiles(self, node: GraphNode, varying: Sequence[Value], tiles: Tiles) -> Self | None:
        """The same for one tile's shards, if it keeps each tile to its own."""
        is_aligned = all(each.view.shape[:1] == (len(tiles),) for each in varying)
        return self.for_shards(tiles) if is_aligned else None

    def for_shards(self, tiles: Tiles) -> Self:
        def shard(tensor: Tensor) -> Tensor:
            return tensor.with_first_axis(lambda size: max(size // len(tiles), 1))

        own = self.relocated(list(map(shard, self.operands)), list(map(shard, self.results)))
        return dataclasses.replace(own, tiles=tiles)

    def programs(self) -> Sequence[Program]:
        if self.device.family == "tensix":
            return self.tensix()
        return [vertices.on_tiles(self, self.tiles) if self.tiles else vertices.spread(self)]

    @abc.abstractmethod
    def tensix(self) -> Sequence[Program]: ...

    def ipu_shard(self) -> Code:
        """What an IPU tile does for each of its shards."""
        return vertices.elementwise(self, self.result.size)

    def ipu_gathering(self, tiles: int) -> Code:
        """What so many tiles then do together."""
        return []

    def ipu_spread(self) -> vertices.Spread:
        """For plain arrays on an IPU."""
        return vertices.spread_elements(self)

    def xla_values(self, *operands: jax.Array) -> Sequence[jax.Array]:
        """Of one member of a batch."""
        return super().values(*operands)

    def values(self, *operands: jax.Array) -> Sequence[jax.Array]:
        batched = functools.reduce(jax.vmap, self.batch_axes, self.xla_values)
        return batched(*operands)

    run = values  # with nothing compiled

    def check(self, *avals: Any) -> None:
        """XLA can compute what does not fit, so only a clock refuses that."""

    def whole_axes(self, rank: int) -> Iterable[int]:
        return range(rank)

    def batched(self, operands: Sequence[Any], dims: Sequence[Any]) -> Batched:
        batch = next(x.shape[dim] for x, dim in zip(operands, dims, strict=True) if dim is not None)
        grown = self.for_members(batch, [dim is not None for dim in dims])
        axes = (*self.batch_axes, tuple(dims))
        results = dataclasses.replace(grown, batch_axes=axes).bind(*operands)
        return results, [0] * len(results)

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> Pair:
        raise UnsupportedError(
            "a quantised value has no derivative. precision.matmul and precision.norm_dense have "
            "first derivatives; anywhere else, quantise the result of jax.lax.stop_gradient"
        )

    @property
    def results(self) -> tuple[Tensor, ...]:
        return self.result, *self.more_results

    @property
    def result_tiles(self) -> Tiles | None:
        return self.tiles

    @property
    def published_kind(self) -> str:
        """All that there are of an IPU had placed arrays."""
        is_like_them = self.device.family == "tensix" or self.tiles
        return self.kind if is_like_them and not self.is_backward else ""

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.operands[0] if self.has_operand_shape else self.result).shape

    @property
    def dtype(self) -> str:
        return max(self.operands, key=lambda each: each.size, default=self.result).dtype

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
    def intermediate(self) -> str:
        return "float32" if self.fp32_accumulate else "bfloat16"
