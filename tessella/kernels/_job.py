"""One launch's worth of arithmetic, with where its operands live."""

import dataclasses
import functools

from tessella.chips._description import Device
from tessella.chips._formats import block_of
from tessella.kernels import _kcat
from tessella.kernels._layout import Layout, Operand, deal
from tessella.kernels._norm_math import norm_results
from tessella.kernels._request import NormRequest, extent_of
from tessella.numerics._expression import Extent, Node, ancestry


@dataclasses.dataclass(frozen=True)
class Result:
    operand: Operand
    node: Node


@dataclasses.dataclass(frozen=True)
class ColumnSum:
    """Summed once every row is done, from stored terms, so that no plan changes its order."""

    result: Result
    terms: Operand


@dataclasses.dataclass(frozen=True)
class Job:
    layout: Layout
    results: tuple[Result, ...]
    live: tuple[Operand, ...]
    """Every array that exists during the launch, whether it is used or not."""
    resident: frozenset[str]
    """The arrays that are in the working tiles' own memory."""
    lean: bool
    sfpu_broadcast: bool
    constant_columns: tuple[tuple[Operand, int, float], ...]
    """Where each run of them starts, how wide it is, and its value."""

    @property
    def device(self) -> Device:
        return self.layout.device

    @functools.cached_property
    def column_sums(self) -> tuple[ColumnSum, ...]:
        sums = (result for result in self.results if result.node.operation == "column_sum")
        return tuple(ColumnSum(result, self._terms(result)) for result in sums)

    @functools.cached_property
    def row_results(self) -> tuple[Result, ...]:
        """What the pass over the rows writes: results, and the terms of column sums."""
        return (
            *(result for result in self.results if result.node.operation != "column_sum"),
            *(
                Result(total.terms, total.result.node.arguments[0])
                for total in self.column_sums
                if total.terms not in self.live
            ),
        )

    @property
    def inputs(self) -> list[Operand]:
        nodes = ancestry(result.node for result in self.results)
        return [as_operand(node) for node in nodes if node.operation == "input"]

    @property
    def outputs(self) -> list[Operand]:
        return list(dict.fromkeys(result.operand.array for result in self.results))

    @property
    def arrays(self) -> list[Operand]:
        return list(dict.fromkeys([*self.live, *(total.terms for total in self.column_sums)]))

    def is_resident(self, operand: Operand) -> bool:
        is_scratch = operand.array not in self.live
        return self._sums_in_place if is_scratch else operand.name in self.resident

    def share_out_sums(self, per_group: int) -> dict[int, range]:
        """Which strips of columns each tile sums, when every group has `per_group` of them."""
        if not self.column_sums:
            return {}
        if self.layout.sums_stay_on_tile:
            return self.layout.share_out(per_group)
        groups = self.layout.summed_tensor(self.column_sums[0].terms).groups
        return deal(groups * per_group, self.layout.working_tiles)

    def on_its_shards(self) -> "Job":
        """For tiles that each work on their own shard of x, and so hold those sharded like it."""
        layout = self.layout
        alike = {name for name, home in layout.homes.items() if home == layout.homes["x"]}
        alike &= {a.name for a in self.live if a.extent == Extent.FULL and a.name != "dy again"}
        resident = alike - layout.transposed - set(layout.widths)
        return dataclasses.replace(self, resident=frozenset(resident))

    @property
    def _sums_in_place(self) -> bool:
        return self.device.family == "ipu" and self.layout.sums_stay_on_tile

    def _terms(self, total: Result) -> Operand:
        term = total.node.arguments[0]
        if term.operation == "input" and (term.name in self.resident) == self._sums_in_place:
            return as_operand(term)
        return Operand(f"terms of {total.operand.name}", Extent.FULL, "float32")


def as_operand(node: Node) -> Operand:
    return Operand(node.name, node.extent, node.dtype)


def fused_job(request: NormRequest) -> Job:
    arrays = {n: Operand(n, extent_of(n), dtype) for n, dtype in request.operands + request.results}
    width, kcat_pages = request.shape[-1], request.kcat_pages if "y" in arrays else None
    layout = Layout(
        request.shape,
        request.device,
        request.group_axes,
        request.tiles,
        request.tile_axis,
        transposed=frozenset(filter(request.is_transposed, arrays)),
        homes={name: home for name in arrays if (home := request.home(name))},
        widths={"y": request.shape_of("y", request.shape)[-1]} if kcat_pages else {},
        block=max(1, *(block_of(dtype) for _, dtype in request.results)),
    )

    def part(name: str, first_column: int) -> Operand:
        return dataclasses.replace(arrays[name], first_column=first_column)

    results = [
        Result(part(name, i * _kcat.part_width(width)), node)
        for name, nodes in norm_results(request).items()
        for i, node in enumerate(nodes)
    ]
    constants = _kcat.constant_columns(width, kcat_pages) if kcat_pages else []
    # Statistics come from, or go to, other chips. So does a sum over tiles, from other tiles.
    summed = set() if layout.sums_stay_on_tile else {name for name, _ in request.results}
    placed = (
        array.name
        for array in arrays.values()
        if array.extent == Extent.FULL
        or (array.extent == Extent.PER_ROW and request.formula)
        or (array.extent == Extent.PER_COLUMN and array.name not in summed)
    )
    return Job(
        layout,
        tuple(results),
        live=tuple(arrays.values()),
        resident=frozenset(() if request.tiles is None else placed),
        lean=request.lean,
        sfpu_broadcast=request.sfpu_broadcast,
        constant_columns=tuple((part("y", run.start), len(run), v) for run, v in constants),
    )
