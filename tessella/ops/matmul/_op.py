"""A product of [batch, M, K] by [batch or 1, K, N], perhaps with a bias and an activation."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Self

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.chips._formats import BLOCK_FLOATS
from tessella.core._body import Body
from tessella.core._op import Op
from tessella.core._scope import Settings
from tessella.core._stock import StockOp
from tessella.core._tensor import Home, Tensor, Tiles, sharded_home, usual_shardings
from tessella.core._ttnn_text import compute_options
from tessella.core.exact._chip import Recipe
from tessella.core.graph._graph import GraphNode, Match, Subject, Value
from tessella.core.graph._passes import matrix_sizes
from tessella.core.programs._building import Code
from tessella.core.programs._vertices import Spread
from tessella.ops.elementwise._op import Elementwise
from tessella.ops.matmul import _ipu
from tessella.ops.matmul._configs import described
from tessella.ops.matmul._matches import contraction, termwise
from tessella.ops.matmul._ragged import Ragged
from tessella.ops.matmul._splits import Split, k_block, planned_k_block, splits
from tessella.ops.matmul._tensix import dram_sharded_program, multicast_program
from tessella.ops.reduce._op import Reduce
from tessella.sim import _program as ir


class Matmul(StockOp, kw_only=True):
    kind, computes, contracts = "matmul", ("dot_general",), True
    computes_exactly, has_weights = computes, True
    split: Annotated[Split | None, "split"] = None
    splits_as_ttnn: Annotated[bool, "splits_as_ttnn"] = False
    """Without a `split`, whether it takes ttnn's default or the fastest of a few."""
    in0_block_w: Annotated[int | None, "in0_block_w"] = None
    dram_readers: Annotated[int, "dram_readers"] = 1
    """The cores that share each bank of DRAM-sharded weights."""

    @classmethod
    def select(cls, node: GraphNode, **fields: Any) -> StockOp | None:
        """Weights go on the right. Without a sum, or with one result each, it is no matmul."""
        (a, b), (batch, m, k, n), (result,) = node.inputs, matrix_sizes(node), node.outputs
        is_on_tiles = a.stored.location.tiles or b.stored.location.tiles
        if k == 1 and not is_on_tiles:
            shapes = (each.shape if each.size == result.size else None for each in (a, b))
            own = [(batch, m, 1), (batch, 1, n)]
            operands = tuple(x.tensor(s or o) for x, s, o in zip((a, b), shapes, own, strict=True))
            return Elementwise.select(node, name="mul", operands=operands)
        if m == n == 1 and not is_on_tiles:
            return Reduce.of_products(node, (batch, k) if batch > 1 else (k,))
        if a.stored.is_weight and not b.stored.is_weight:
            (a, b), (m, n) = (b, a), (n, m)
            node.inputs = [a, b]
        # A batch that shares its matrix is more rows, however that is spelled.
        if batch > 1 and b.stored.size <= k * n:
            batch, m = 1, batch * m
        operands = a.tensor((batch, m, k)), b.tensor((batch, k, n))
        tensor = result.tensor((batch, m, n))
        return super().select(node, name="matmul", operands=operands, result=tensor)

    @classmethod
    def fusions(cls, found: Subject) -> Iterator[Match]:
        """The rows of a `ragged_dot` are taken to be dealt evenly to its matrices."""
        for node in found.named("ragged_dot", "ragged_dot_general"):
            (a, b, _), (result,) = node.inputs[:3], node.outputs
            if len(a.shape) == len(result.shape) == 2 and len(b.shape) == 3 and result.size:
                (rows, k), n = a.shape, result.shape[1]
                groups = min(b.shape[0], rows)
                m = ceil_div(rows, groups)
                operands = Tensor((groups, m, k), a.dtype), Tensor((groups, k, n), b.dtype)
                made = Tensor((groups, m, n), result.dtype)
                price = cls.open(found.device, name="ragged_dot", operands=operands, result=made)
                yield Match(node, [a, b], [], price)

    @classmethod
    def exact_match(cls, node: GraphNode, found: Subject) -> Match | None:
        are_floats = all("float" in each.dtype for each in node.inputs)
        op = cls.select(node)
        if not are_floats:
            return Match(node, node.inputs, [], op)
        if isinstance(op, cls):
            return contraction(node, op, found)
        return termwise(node, op) if op else None

    def recipe(self, body: Body) -> Recipe | None:
        is_ragged = self.name == "ragged_dot" and not self.is_backward
        return Ragged() if is_ragged and Ragged.fits(body) else None

    def within(self, settings: Settings) -> Self:
        op, is_open = super().within(settings), not (self.in0_block_w or self.splits_as_ttnn)
        plans = is_open and settings.optimize and self.device.family == "tensix"
        return dataclasses.replace(op, in0_block_w=planned_k_block(op)) if plans else op

    def pinned(self) -> Self:
        depth = k_block(self) if self.device.family == "tensix" else None
        return dataclasses.replace(super().pinned(), in0_block_w=depth)

    @property
    def takes_batched_kernel(self) -> bool:
        """Where that changes a bit."""
        if self.split:
            return self.split.kernel == "batched"
        return self.pages[0] > 1 and not (self.splits_as_ttnn or self.operands[1].in_banks)

    @property
    def is_like_ttsims(self) -> bool:
        """ttsim refuses Wormhole's float32 reload, except in the batched kernel."""
        arrays, k, has_bias = (*self.operands, self.result), self.pages[2], len(self.operands) > 2
        if self.device.family == "ipu" or any(x.shard or x.in_banks for x in arrays):
            return False
        if self.result.dtype == "bfloat4_b" or any(
            x.dtype not in self.device.dtypes for x in arrays
        ):
            return False
        reloads = k > k_block(self) and not (has_bias and self.packer_l1_acc)
        is_refused = reloads and self.device.architecture == "Wormhole"
        is_refused &= not self.takes_batched_kernel
        is_unknown = self.fp32_accumulate and (is_refused or self.activation not in (None, "relu"))
        return not is_unknown and not k % k_block(self) and self.activation != "relu6"

    def backward(self, varied: Sequence[bool]) -> Op | None:
        """JAX's own derivative of any other is matmuls already."""
        is_ragged = self.name == "ragged_dot" and not self.is_backward
        return self.differentiated(varied[:2]) if is_ragged else None

    def is_matrix(self, operand: int) -> bool:
        """A backward kernel takes the result's cotangent first."""
        return operand == (2 if self.is_backward else 1)

    def expanded(self) -> Sequence[Op]:
        if not self.is_backward:
            return [self]
        dy, a, b = self.operands

        forward = dataclasses.replace(self, is_backward=False)
        return [
            forward.relocated((dy, _turned(b)) if dx.shape == a.shape else (_turned(a), dy), [dx])
            for dx in self.results
        ]

    def transposed(self) -> Self:
        """The one that makes the result's transpose."""
        return self.relocated(list(map(_turned, self.operands[1::-1])), [_turned(self.result)])

    def defaults(self) -> dict[str, Any]:
        dtypes = [each.dtype for each in self.operands[:2]]
        if set(dtypes) == {"float32"}:
            return {"math_fidelity": "HiFi4", "fp32_accumulate": True}
        is_narrow = all(each in BLOCK_FLOATS for each in dtypes)
        return {"math_fidelity": "LoFi" if is_narrow else "HiFi2", "fp32_accumulate": False}

    def on_tiles(self, node: GraphNode, varying: Sequence[Value], tiles: Tiles) -> Self | None:
        _, (left, right) = node.params.get("dimension_numbers", (None, ((), ())))
        return self.for_shards(tiles) if left[:1] == right[:1] == (0,) else None

    @property
    def shape(self) -> tuple[int, ...]:
        """[batch, M, K, N]."""
        return (*self.operands[0].shape, self.result.shape[-1])

    @property
    def extents(self) -> tuple[int, ...]:
        batch, m, k, n = self.shape
        return batch * m, k, n

    @property
    def _sizes(self) -> tuple[int, int, int, int]:
        """A batch that shares B is more rows."""
        batch, m, k, n = self.shape
        return (batch, m, k, n) if self.operands[1].shape[0] > 1 else (1, batch * m, k, n)

    @property
    def pages(self) -> tuple[int, int, int, int]:
        """The batch, and M, K and N in pages."""
        batch, *sizes = self._sizes
        m, k, n = (max(ceil_div(size, PAGE), 1) for size in sizes)
        return batch, m, k, n

    def variants(self) -> Sequence[Self]:
        if self.device.family == "ipu" or self.is_empty:
            return [self]
        return [dataclasses.replace(self, split=each) for each in splits(self)]

    def tensix(self) -> list[ir.Program]:
        split = splits(self)[0]
        if split.kernel == "banks":
            return [dram_sharded_program(self)]
        return [multicast_program(self, split)]

    def ipu_shard(self) -> Code:
        return _ipu.products(self, *self.shape) + _ipu.epilogue(self, self.result.size)

    def ipu_spread(self) -> Spread:
        return _ipu.spread(self, *self._sizes)

    def sharded(self, homes: Sequence[Home]) -> Iterator[Self]:
        """The result is cut as A is, or any way if A is interleaved. A block divides A's shards."""
        (a, *others), result = self.operands, self.result
        if self.pages[0] > 1 or self.split or self.is_backward or others[0].in_banks:
            return
        for home in (
            each
            for each in homes
            if not min((each.shard or (0, 0))[1], self.pages[2]) % k_block(self)
        ):
            parts = home.across if len(home.cores) > home.across or result.bands > 1 else self.cores
            shard = (home.shard or (0, 0))[0], ceil_div(result.columns, parts)
            if made := sharded_home(result, shard, self.device):
                yield self.relocated([a.at(home), *others], [result.at(made)])
        for made in () if a.shard else usual_shardings(result, self.device, self.cores):
            yield self.relocated(self.operands, [result.at(made)])

    def config(self) -> dict[str, str]:
        if self.device.family == "ipu":
            return super().config()
        compute = compute_options(
            self.math_fidelity, self.fp32_accumulate, packer_l1_acc=self.packer_l1_acc
        )
        program = described(self, splits(self)[0], k_block(self))
        return super().config() | {"program_config": program} | compute


def _turned(x: Tensor) -> Tensor:
    return dataclasses.replace(x, shape=(x.shape[0], *x.shape[:0:-1]))
