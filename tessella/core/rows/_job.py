"""One launch's worth of arithmetic, with where its operands live."""

import dataclasses
import functools

from tessella._frozen import Frozen
from tessella.chips._description import Device
from tessella.core.programs._layout import Layout, Operand, deal
from tessella.numerics._expression import Extent, Node, ancestry
from tessella.numerics._windows import located


class Result(Frozen):
    operand: Operand
    node: Node


class ColumnSum(Frozen):
    """Summed once every row is done, from stored terms, so that no plan changes its order."""

    result: Result
    terms: Operand


class Job(Frozen):
    layout: Layout
    results: tuple[Result, ...]
    live: tuple[Operand, ...]
    """Every array that exists during the launch, whether it is used or not."""
    resident: frozenset[str]
    """The arrays that are in the working tiles' own memory."""
    sfpu_broadcast: bool
    lean: bool = True
    constant_columns: tuple[tuple[Operand, int, float], ...] = ()
    """Where each run of them starts, how wide it is, and its value."""
    aliases: frozenset[str] = frozenset()
    """The arrays that are further parts of another."""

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

    @functools.cached_property
    def has_row_sums(self) -> bool:
        return any(node.folds_row for node in ancestry(result.node for result in self.results))

    @property
    def inputs(self) -> list[Operand]:
        nodes = ancestry(result.node for result in self.results)
        return list(dict.fromkeys(as_operand(n).array for n in nodes if n.operation == "input"))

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
        alike &= {a.name for a in self.live if a.extent == Extent.FULL} - self.aliases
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
    array, first_column = located(node.name)
    return Operand(array, node.extent, node.dtype, first_column)
