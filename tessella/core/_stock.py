"""The vendors' own kernels. Their programs have no addresses and carry no data."""

import abc
import dataclasses
import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Annotated, Any, ClassVar, Self

import jax

from tessella.chips._description import Device
from tessella.core._op import Op
from tessella.core._primitive import Batched, Pair
from tessella.core._tensor import Tensor, Tiles
from tessella.core.graph._graph import GraphNode, Value
from tessella.core.graph._vocabulary import ELEMENTWISE
from tessella.core.programs import _vertices as vertices
from tessella.core.programs._building import Code
from tessella.errors import UnsupportedError
from tessella.sim._program import Program

FIDELITIES = {"LoFi": 1, "HiFi2": 2, "HiFi3": 3, "HiFi4": 4}
"""How many phases a multiply takes on Tensix's matrix unit."""


class StockOp(Op, kw_only=True):
    """Its values, if it is bound, are XLA's."""

    computes: ClassVar[Collection[str]] = ()
    """The nodes of an offloaded function that it is selected for."""
    keeps_format: ClassVar[bool] = False
    """Whether a block float stays one."""
    has_operand_shape: ClassVar[bool] = False
    """Then a report gives that, and not the result's."""
    strategy = "stock"

    name: Annotated[str, "name"]
    operands: Annotated[tuple[Tensor, ...], "operands"]
    result: Annotated[Tensor, "result"]
    device: Annotated[Device, "device"]
    math_fidelity: Annotated[str, "math_fidelity"] = "HiFi4"
    fp32_accumulate: Annotated[bool, "fp32_accumulate"] = False
    max_cores: Annotated[int | None, "max_cores"] = None
    tiles: Annotated[tuple[int, ...] | None, "tiles"] = None
    """On an IPU, those that each have such operands. None if they are spread over the chip."""
    batch_axes: tuple[tuple[int | None, ...], ...] = ()
    """The `in_axes` of each `vmap` around it, innermost first."""

    @classmethod
    def select(cls, node: GraphNode, **fields: Any) -> Self:
        """For a node that it `computes`. The `fields` replace those that the node gives."""
        given = {
            "name": ELEMENTWISE.get(node.name, node.name),
            "operands": tuple(each.tensor() for each in node.inputs),
            "result": node.outputs[0].tensor(),
        }
        return cls(**given | vars(node.settings) | fields)

    def on_tiles(self, node: GraphNode, varying: Sequence[Value], tiles: Tiles) -> Self | None:
        """The same for one tile's shards, if it keeps each tile to its own."""
        is_aligned = all(each.view.shape[:1] == (len(tiles),) for each in varying)
        return self.for_shards(tiles) if is_aligned else None

    def for_shards(self, tiles: Tiles) -> Self:
        def shard(tensor: Tensor) -> Tensor:
            return tensor.with_first_axis(lambda size: max(size // len(tiles), 1))

        operands, result = tuple(map(shard, self.operands)), shard(self.result)
        return dataclasses.replace(self, operands=operands, result=result, tiles=tiles)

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

        def grown(tensor: Tensor) -> Tensor:
            return tensor.with_first_axis(lambda size: size * batch)

        first, *others = self.operands  # a matmul's weights may be shared by the batch
        own = (t if dim is None else grown(t) for t, dim in zip(others, dims[1:], strict=False))
        results = dataclasses.replace(
            self,
            operands=(grown(first), *own),
            result=grown(self.result),
            batch_axes=(*self.batch_axes, tuple(dims)),
        ).bind(*operands)
        return results, [0] * len(results)

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> Pair:
        raise UnsupportedError(
            "a quantised value has no derivative. precision.matmul and precision.norm_dense have "
            "first derivatives; anywhere else, quantise the result of jax.lax.stop_gradient"
        )

    @property
    def results(self) -> tuple[Tensor, ...]:
        return (self.result,)

    @property
    def result_tiles(self) -> Tiles | None:
        return self.tiles

    @property
    def published_kind(self) -> str:
        """All that there are of an IPU had placed arrays."""
        return self.kind if self.device.family == "tensix" or self.tiles else ""

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.operands[0] if self.has_operand_shape else self.result).shape

    @property
    def dtype(self) -> str:
        return max(self.operands, key=lambda each: each.size, default=self.result).dtype

    @property
    def cores(self) -> int:
        return min(self.max_cores or self.device.num_tiles, self.device.num_tiles)

    @property
    def phases(self) -> int:
        return FIDELITIES[self.math_fidelity]

    @property
    def intermediate(self) -> str:
        return "float32" if self.fp32_accumulate else "bfloat16"
