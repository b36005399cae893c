"""An op whose arithmetic runs along rows, and is written once, as expressions.

Full-size operands have shape [*groups, *rows, width], and parameters [*groups, width].
"""

import abc
import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from tessella._integers import ceil_div
from tessella.chips._description import Device, whole_pages
from tessella.chips._formats import block_of
from tessella.core import _meshes
from tessella.core._emit import emit_tagged, is_outline, lower_tagged, placeholders
from tessella.core._op import PrimitiveOp
from tessella.core._primitive import Batched
from tessella.core._tags import TTSIM
from tessella.core._tensor import Home, Tensor, Tiles
from tessella.core._timing import check_fit, programs_of
from tessella.core._ttnn_calls import NoCallError
from tessella.core.programs._layout import Layout, Operand
from tessella.core.rows._job import Job, Result
from tessella.core.rows._unfused import unfuse
from tessella.core.rows.generated._program import generated_program, is_a_crowd
from tessella.core.rows.ipu._program import ipu_program
from tessella.core.rows.tensix._program import tensix_program
from tessella.errors import UnsupportedError
from tessella.numerics._expression import Extent, Node
from tessella.ops.rows._host import ANY_HOST, HostCompiler
from tessella.ops.rows._values import cuts_a_sum, evaluated, interpreted, on_each_chip
from tessella.sim._program import Program

STRATEGIES = ("rows", "stream", "split", "unfused")

Mode = Literal["forward", "tangent", "backward"]
Typed = tuple[tuple[str, str], ...]
"""Roles and their dtypes."""


class RowOp(PrimitiveOp, kw_only=True):
    holds_arithmetic = True

    mode: Annotated[Mode, "mode"] = "forward"
    inputs: Annotated[Typed, "operands"]
    """x comes first."""
    outputs: Annotated[Typed, "results"]
    device: Annotated[Device, "device"]
    strategy: Annotated[str, "strategy"] = "auto"
    shape: Annotated[tuple[int, ...], "shape"] = ()
    """Of x."""
    group_axes: Annotated[int, "group_axes"] = 0
    """So many leading axes have parameters of their own."""
    tiles: Annotated[Tiles | None, "tiles"] = None
    tile_axis: Annotated[int, "tile_axis"] = 0
    sfpu_broadcast: Annotated[bool, "sfpu_broadcast"] = False
    homes: Annotated[tuple[tuple[str, Home], ...], "homes"] = ()
    """Of the arrays that are in L1."""
    is_staggered: bool = False
    """Whether half of the cores start late. It is one of the variants of `rows`."""
    interpret: bool = False

    # The arrays, by their roles

    @abc.abstractmethod
    def extent_of(self, role: str) -> Extent: ...

    def is_transposed(self, role: str) -> bool:
        return False

    def own_width(self, role: str) -> int | None:
        """Of an array that is wider than the rows that are worked on."""
        return None

    def first_column(self, part: int) -> int:
        """Of one of a result's expressions."""
        return part * whole_pages(self.shape[-1])

    def home(self, role: str) -> Home | None:
        return dict(self.homes).get(role)

    def is_parameter(self, role: str) -> bool:
        return self.extent_of(role) == Extent.PER_COLUMN

    def shape_of(self, role: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        """If x has `shape`."""
        return self._arranged(role, shape, 1 if self._is_statistic(role) else self.own_width(role))

    def spec_of(self, role: str, x_spec: Sequence[Any]) -> Any:
        """How it is sharded beside x."""
        *rows, width = x_spec
        is_whole = self._is_statistic(role) or self.own_width(role)
        return jax.P(*self._arranged(role, (*rows, None if is_whole else width)))

    def width_axis(self, role: str, array: jax.Array) -> int:
        return array.ndim - (2 if self.is_transposed(role) else 1)

    def _is_statistic(self, role: str) -> bool:
        return self.extent_of(role) == Extent.PER_ROW

    def _arranged(self, role: str, axes: Sequence[Any], width: Any = None) -> tuple[Any, ...]:
        *rows, last = (*axes[:-1], width) if width else axes
        if self.is_parameter(role):
            return *rows[: self.group_axes], last
        return (*rows[:-1], last, rows[-1]) if self.is_transposed(role) else (*rows, last)

    def _tensors(self, typed: Typed) -> tuple[Tensor, ...]:
        return tuple(Tensor(self.shape_of(n, self.shape), t, self.home(n)) for n, t in typed)

    @property
    def roles(self) -> tuple[str, ...]:
        return tuple(role for role, _ in self.inputs)

    @property
    def operands(self) -> tuple[Tensor, ...]:
        return self._tensors(self.inputs)

    @property
    def results(self) -> tuple[Tensor, ...]:
        return self._tensors(self.outputs)

    @property
    def dtype(self) -> str:
        return self.inputs[0][1]

    @property
    def result_tiles(self) -> Tiles | None:
        return self.tiles

    @property
    def extents(self) -> tuple[int, ...]:
        rows, width = super().extents
        return ceil_div(rows, len(self.tiles or [0])), width

    @property
    def best_bits(self) -> str:
        return TTSIM

    @property
    def is_like_ttsims(self) -> bool:
        """Every design has the generated kernel's bits."""
        dtypes = {dtype for _, dtype in self.inputs + self.outputs} - {"int32"}
        is_forward = self.device.family == "tensix" and self.mode == "forward"
        return is_forward and dtypes.issubset(self.device.dtypes)

    @property
    def takes_any_matrices(self) -> bool:
        """Whether its rows may be grouped into any matrices, each padded to whole pages."""
        return False

    @property
    def keeps_dtypes(self) -> bool:
        return not (self.can_move or self.why_not_generated())

    @property
    def sums_rows(self) -> bool:
        return any(self.is_parameter(role) for role, _ in self.outputs)

    # Timing

    @abc.abstractmethod
    def math(self) -> dict[str, list[Node]]:
        """Each result's expression. Several lie side by side, and each starts a new page."""

    def job(self) -> Job:
        arrays = {n: Operand(n, self.extent_of(n), t) for n, t in self.inputs + self.outputs}
        layout = Layout(
            self.shape,
            self.device,
            self.group_axes,
            self.tiles,
            self.tile_axis,
            transposed=frozenset(filter(self.is_transposed, arrays)),
            homes={role: home for role in arrays if (home := self.home(role))},
            widths={role: width for role in arrays if (width := self.own_width(role))},
            matrix_rows=self.operands[0].matrix_rows if self.mode == "forward" else 0,
            block=max(1, *(block_of(dtype) for _, dtype in self.outputs)),
        )
        results = tuple(
            Result(dataclasses.replace(arrays[role], first_column=self.first_column(i)), n)
            for role, nodes in self.math().items()
            for i, n in enumerate(nodes)
        )
        # A sum over tiles comes from other tiles.
        summed = () if layout.sums_stay_on_tile else filter(self.is_parameter, dict(self.outputs))
        resident = frozenset(() if self.tiles is None else arrays.keys() - set(summed))
        return Job(layout, results, tuple(arrays.values()), resident, self.sfpu_broadcast)

    def jobs(self) -> list[Job]:
        return unfuse(self.job()) if self.strategy == "unfused" else [self.job()]

    def generated(self) -> list[Program]:
        """Returns the kernels that a port runs, or raises `NoCallError`."""
        if reason := self.why_not_generated():
            raise NoCallError(reason)
        return [
            generated_program(job, self.strategy, is_staggered=self.is_staggered)
            for job in self.jobs()
        ]

    def why_not_generated(self) -> str:
        """Returns, with what to do about it, why it is priced as calls of the vendor's library."""
        if self.device.family != "tensix":
            return "kernels are generated only for Tensix; choose a Tenstorrent card"
        if self.mode != "forward":
            return "no derivative's kernel is generated; port the forward pass"
        if self.uses_library_calls:
            return "lean and sfpu_broadcast describe a design that is only priced; leave them out"
        return ""

    @property
    def uses_library_calls(self) -> bool:
        return self.sfpu_broadcast

    def programs(self) -> Sequence[Program]:
        with contextlib.suppress(NoCallError):
            return self.generated()
        program = tensix_program if self.device.family == "tensix" else ipu_program
        programs = (program(job, self.strategy) for job in self.jobs())
        return [dataclasses.replace(each, is_only_priced=True) for each in programs]

    def variants(self) -> Sequence[Self]:
        if self.strategy == "split" and self.tiles is not None:
            raise UnsupportedError(
                "strategy 'split' spreads a row over tiles, but a TileShardedArray keeps each row "
                "on its own tile; use strategy='auto', or pass x.array"
            )
        chosen = self._every_strategy() if self.strategy == "auto" else [self]
        late = (dataclasses.replace(op, is_staggered=True) for op in chosen if op._may_stagger)
        return [*chosen, *late]

    @property
    def _may_stagger(self) -> bool:
        """With more bands on each core, reading and computing overlap by themselves."""
        if self.strategy != "rows" or self.is_staggered or self.why_not_generated() or self.tiles:
            return False
        x, cores = self.operands[0], self.device.num_tiles
        return not x.home and is_a_crowd(x.bands // 2, self.device) and x.bands <= 2 * cores

    def _every_strategy(self) -> list[Self]:
        applicable = (each for each in STRATEGIES if each != "split" or self.tiles is None)
        return [dataclasses.replace(self, strategy=each) for each in applicable]

    def way_out(self) -> str:
        if fitting := next(
            (each for each in self._every_strategy() if programs_of(each).fits), None
        ):
            return f"use strategy={fitting.strategy!r} or 'auto'"
        if self.tiles is not None:
            return (
                "no strategy fits, so shard the array over more tiles, or pass it as a plain array"
            )
        if self.homes:
            return "no strategy fits, so shard the arrays over more cores, or keep some in DRAM"
        return "no strategy fits, so split the rows over several calls"

    # Being a primitive

    def at(self, shape: Sequence[int]) -> Self:
        """As a chip is asked for it, if x has `shape` there."""
        return dataclasses.replace(self, shape=tuple(shape), interpret=False)

    def sized(self, *avals: Any) -> Self:
        return self.at(_meshes.shape_on_chip(avals[0]))

    def launches(self, shape: Sequence[int]) -> Sequence[Self]:
        return [self.at(shape)]

    def whole_axes(self, rank: int) -> list[int]:
        return [] if self.tiles is None else [self.tile_axis]

    def check(self, *avals: Any) -> None:
        """Under grad a tangent is traced but never launched, so it is checked when lowered."""
        x = avals[0]
        is_known = not (_meshes.cutting(x, self.whole_axes(x.ndim)) or _meshes.is_symbolic(x.shape))
        if is_known and self.mode != "tangent":
            for launch in self.launches(self._smallest_shape_on_chip(x)):
                check_fit(launch)

    def _smallest_shape_on_chip(self, x: Any) -> tuple[int, ...]:
        """Rows are whole. Under auto axes, the compiler may cut the longest other axis."""
        leading, mesh = list(_meshes.shape_on_chip(x)[:-1]), x.sharding.mesh
        if leading and self.tiles is None and not self.homes:
            ways = math.prod(mesh.shape[axis] for axis in mesh.auto_axes)
            leading[leading.index(max(leading))] = ceil_div(max(leading), ways)
        return *leading, x.shape[-1]

    def result_types(self, *avals: Any) -> list[Any]:
        x = avals[0]
        return [
            x.update(
                shape=self.shape_of(role, x.shape),
                sharding=x.sharding.update(spec=self.spec_of(role, x.sharding.spec)),
                dtype=jnp.dtype(dtype),
                weak_type=False,
            )
            for role, dtype in self.outputs
        ]

    def lower(self, ctx: mlir.LoweringRuleContext, *args: Any) -> Any:
        x: Any = ctx.avals_in[0]
        op, unpriced = self.sized(x), _meshes.why_unpriced(ctx, self.whole_axes(x.ndim))
        if not unpriced and cuts_a_sum(self, x):
            return mlir.lower_fun(functools.partial(on_each_chip, self))(ctx, *args)
        if not unpriced:
            check_fit(op)
            if is_outline(ctx) and not self.interpret:
                return emit_tagged(ctx, args, op, lambda *_: placeholders(ctx))
        compute = functools.partial(self.values, host=HostCompiler.of(ctx))
        return lower_tagged(ctx, args, unpriced or op, _meshes.with_free_sharding(ctx, compute))

    def values(self, *operands: jax.Array, host: HostCompiler = ANY_HOST) -> Sequence[jax.Array]:
        if self.interpret and not self.at(operands[0].shape).is_empty:
            return interpreted(self, operands)
        return evaluated(
            self, operands, functools.partial(host.evaluate, family=self.device.family)
        )

    def joined(self, role: str, parts: Sequence[jax.Array]) -> jax.Array:
        """A result, from the values of its expressions."""
        return parts[0]

    def batched(self, operands: Sequence[Any], dims: Sequence[Any]) -> Batched:
        """A batch is more rows, unless each member has its own parameters, or their gradients."""
        mapped = (role for role, dim in zip(self.roles, dims, strict=True) if dim is not None)
        new_group = self.sums_rows or any(map(self.is_parameter, mapped))
        axis = 0 if new_group else self.group_axes

        def is_shared(role: str) -> bool:
            return self.is_parameter(role) and not new_group

        out_axes = tuple(None if is_shared(role) else axis for role in self.roles)
        operands = jax.vmap(lambda *xs: xs, in_axes=tuple(dims), out_axes=out_axes)(*operands)
        size = _meshes.shape_on_chip(jax.typeof(operands[0]))[axis]
        homes = tuple((n, home if is_shared(n) else home.batched(size)) for n, home in self.homes)
        tile_axis = self.tile_axis + (self.tiles is not None and self.tile_axis >= axis)
        groups = self.group_axes + new_group
        batched = dataclasses.replace(self, group_axes=groups, tile_axis=tile_axis, homes=homes)
        return batched.bind(*operands), [axis] * len(self.outputs)

    def launch(
        self, mode: Mode, operands: Mapping[str, Any], dtypes: Mapping[str, str]
    ) -> dict[str, jax.Array]:
        """Binds a related kernel with the same options, for results of these `dtypes`."""
        related = dataclasses.replace(
            self, mode=mode, inputs=typed(operands), outputs=tuple(dtypes.items())
        )
        return dict(zip(dtypes, related.bind(*operands.values()), strict=True))

    def pruned(self, used: Sequence[bool]) -> Self | None:
        return dataclasses.replace(self, outputs=tuple(itertools.compress(self.outputs, used)))


def typed(arrays: Mapping[str, Any]) -> Typed:
    return tuple((role, array.dtype.name) for role, array in arrays.items())
