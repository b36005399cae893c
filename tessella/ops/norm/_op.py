"""The norms: the forward kernels, their tangent, and its transpose, the backward kernel."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

import jax
from jax.interpreters import mlir

from tessella._frozen import Frozen
from tessella.chips._description import PAGE
from tessella.chips._formats import BLOCK_FLOATS, is_held_as_float32
from tessella.core._op import Op
from tessella.core._primitive import Pair, primitive
from tessella.core._scope import Settings
from tessella.core._tags import TTSIM
from tessella.core._tensor import Home, Tensor
from tessella.core.exact._chip import OnChip, Recipe
from tessella.core.rows._job import Job
from tessella.numerics._expression import Extent, Node
from tessella.ops.collective._op import check_linked
from tessella.ops.norm import _derivatives, _kcat
from tessella.ops.norm._math import norm_results
from tessella.ops.norm._phases import in_phases, phases
from tessella.ops.norm.ttnn import _layouts as ttnn_layouts
from tessella.ops.norm.ttnn._buffers import has_long_rows
from tessella.ops.norm.ttnn._config import FORMATS, ttnn_config
from tessella.ops.norm.ttnn._programs import ttnn_programs
from tessella.ops.norm.ttnn._shards import INTERLEAVED, RowSplit, is_a_rectangle, split_of
from tessella.ops.norm.ttnn._values import ttnn_values
from tessella.ops.rows._host import ANY_HOST, HostCompiler
from tessella.ops.rows._op import RowOp, Typed
from tessella.sim._program import Program

_PARAMETERS, _FULL = ("gate", "gamma", "beta"), ("x", "residual", "h", "y")
_PRIMALS = {f"d{role}": role for role in (*_PARAMETERS, *_FULL)} | {"dy again": "y"}
"""Of each tangent or cotangent. A kcat operand holds y twice."""
_EXTENTS = dict.fromkeys(_PARAMETERS, Extent.PER_COLUMN) | dict.fromkeys(_FULL, Extent.FULL)
"""Any other role is a statistic of one chip's part of each row."""


class Norm(RowOp, kw_only=True):
    kind = "norm"
    eps: Annotated[float, "eps"]
    subtracts_mean: Annotated[bool, "subtracts_mean"] = True
    zero_centered_gamma: Annotated[bool, "zero_centered_gamma"] = False
    transposed: Annotated[tuple[str, ...], "transposed"] = ()
    """The primals whose last two axes are swapped."""
    kcat_pages: Annotated[int | None, "kcat_pages"] = None
    lean: Annotated[bool, "lean"] = True
    math_fidelity: Annotated[str, "math_fidelity"] = "HiFi4"
    """This and the next five are for strategy "ttnn" alone."""
    fp32_accumulate: Annotated[bool, "fp32_accumulate"] = True
    gamma_layout: Annotated[str, "gamma_layout"] = "tile"
    approximate: Annotated[bool | None, "approximate"] = None
    row_split: Annotated[RowSplit | None, "row_split"] = None
    """How shards cut a row, once that is settled. Until then it follows from where x is."""
    is_between_matmuls: bool = False
    """Whether matmuls make x and read y, and so may share their shards."""
    phase: Annotated[Literal["whole", "statistics", "merge"], "phase"] = "whole"
    chips: Annotated[int, "chips"] = 1
    """How many share each row. Their kernels have two phases, with an all-gather between."""
    bits: Annotated[str, "bits"] = TTSIM
    chip_axes: tuple[str, ...] = ()
    """The manual mesh axes over which each row is spread."""
    formats: tuple[tuple[str, str], ...] = ()
    """The primals that are stored as a block float, or in a held format.

    So are their derivatives, except for a parameter's."""
    matrix_rows: int = 0
    """The rows of each matrix of x, if those are padded to whole pages apart."""

    def attributes(self) -> Mapping[str, object]:
        shown = {"eps": self.eps, "roles": self.roles, "strategy": self.strategy}
        options = ("zero_centered_gamma", "transposed", "kcat_pages")
        return shown | {name: getattr(self, name) for name in options if getattr(self, name)}

    def takes_order(self, order: tuple[int, ...], shape: tuple[int, ...]) -> bool:
        """It takes its rows in any order, unless some have parameters of their own.

        The bits of ttnn's sharded kernel depend on where a row is.
        """
        groups, axes = self.group_axes, tuple(range(len(order)))
        if self.strategy == "ttnn" and len(shape) <= ttnn_layouts.MOST_AXES:
            return self.can_move and order == axes
        return self.can_move and order[-1] == axes[-1] and order[:groups] == axes[:groups]

    def in_formats(self) -> Recipe | None:
        return None if self.chip_axes else _InFormats(self)

    @property
    def takes_fast_root(self) -> bool:
        """By default only RMSNorm with 16-bit sums does, as ttnn's default for it has both."""
        is_default_fast = not (self.subtracts_mean or self.fp32_accumulate)
        return is_default_fast if self.approximate is None else self.approximate

    @property
    def split(self) -> RowSplit:
        """How the cores of ttnn's kernel share a row."""
        if self.row_split is not None:
            return self.row_split
        x = self.operands[0]
        return split_of(x, self.device) if x.home and x.home.across > 1 else INTERLEAVED

    @property
    def settles_layout(self) -> bool:
        return self.strategy == "ttnn" and self.mode == "forward"

    def within(self, settings: Settings) -> Self:
        """Only the chip's values tie a plan to one split. Shards that x has already are kept."""
        is_open = self.settles_layout and self.row_split is None and not self.is_empty
        if not (is_open and settings.optimize and settings.values == "chip"):
            return self
        split = self.split or ttnn_layouts.planned_split(self)
        return dataclasses.replace(self, row_split=split)

    def pinned(self) -> Self:
        return dataclasses.replace(self, is_between_matmuls=False)

    def settled_as(self, kernel: Self) -> Self:
        return dataclasses.replace(self, bits=kernel.bits, row_split=kernel.row_split)

    def known_as(self, bits: str) -> Self:
        return dataclasses.replace(self, bits=bits)

    @property
    def best_bits(self) -> str:
        return self.bits

    @property
    def is_like_ttsims(self) -> bool:
        dtypes = {dtype for _, dtype in self.inputs + self.outputs}
        if self.strategy == "ttnn":
            home = ttnn_layouts.kernel_home(self) if self.split else None
            has_its_values = not home or (self.row_split and is_a_rectangle(home, self.device))
            return bool(has_its_values) and dtypes.issubset(FORMATS)
        return super().is_like_ttsims and self.chips == 1

    @property
    def uses_library_calls(self) -> bool:
        return self.sfpu_broadcast or not self.lean

    def why_not_generated(self) -> str:
        if self.chips > 1:
            return "no kernel is generated for a row that chips share; keep each row on one chip"
        return super().why_not_generated()

    def backward(self, varied: Sequence[bool]) -> Self | None:
        given = itertools.compress(self.inputs, varied)
        if self.mode != "forward" or not (outputs := tuple((f"d{n}", t) for n, t in given)):
            return None
        primals = (each for each in self.inputs if each[0] != "beta")
        inputs = (*((f"d{name}", dtype) for name, dtype in self.outputs), *primals)
        strategy = "auto" if self.strategy == "ttnn" else self.strategy
        own: dict[str, Any] = {"strategy": strategy, "row_split": None}
        return dataclasses.replace(self, mode="backward", inputs=inputs, outputs=outputs, **own)

    def for_members(self, size: int, mapped: Sequence[bool]) -> Self:
        own = (role for role, is_mapped in zip(self.roles, mapped, strict=False) if is_mapped)
        is_group = self.group_axes or self.sums_rows or any(map(self.is_parameter, own))
        groups = self.group_axes + bool(is_group)
        return dataclasses.replace(self, shape=(size, *self.shape), group_axes=groups)

    @property
    def can_move(self) -> bool:
        """Unless its caller has placed or converted something, or it needs other chips."""
        is_plain = not (self.homes or self.tiles or self.transposed or self.kcat_pages)
        are_wide = not any(is_held_as_float32(dtype) for _, dtype in self.inputs + self.outputs)
        return is_plain and are_wide and self.chips == 1

    def relocated(self, operands: Sequence[Tensor], results: Sequence[Tensor]) -> Self:
        inputs = dict(zip(self.roles, operands, strict=True))
        outputs = dict(zip(dict(self.outputs), results, strict=True))
        homes = {_PRIMALS.get(n, n): t.home for n, t in (inputs | outputs).items()}
        return dataclasses.replace(
            self,
            inputs=tuple((name, tensor.dtype) for name, tensor in inputs.items()),
            outputs=tuple((name, tensor.dtype) for name, tensor in outputs.items()),
            homes=tuple((name, home) for name, home in homes.items() if home),
            matrix_rows=operands[0].matrix_rows,
        )

    def _tensors(self, typed: Typed) -> tuple[Tensor, ...]:
        def tensor(role: str, dtype: str) -> Tensor:
            rows = self.matrix_rows if extent_of(role) == Extent.FULL else 0
            return Tensor(self.shape_of(role, self.shape), dtype, self.home(role), matrix_rows=rows)

        return tuple(itertools.starmap(tensor, typed))

    def at_home(self, home: Home) -> Self:
        """Returns it with all its arrays of x's size there."""

        def placed(typed: Typed) -> list[Tensor]:
            arrays = zip(dict(typed), self._tensors(typed), strict=True)
            return [x.at(home) if extent_of(role) == Extent.FULL else x for role, x in arrays]

        return self.relocated(placed(self.inputs), placed(self.outputs))

    @property
    def takes_interleaved(self) -> bool:
        return not self.row_split

    @property
    def writes_its_operands_format(self) -> bool:
        return self.strategy == "ttnn"

    def sharded(self, homes: Sequence[Home]) -> Iterator[Self]:
        if self.mode == "forward" and not self.group_axes:
            is_ttnns = self.strategy == "ttnn"
            yield from map(
                self.at_home, ttnn_layouts.usable_homes(self, homes) if is_ttnns else homes
            )

    @property
    def takes_row_major(self) -> bool:
        """Whether ttnn can take its gamma and beta row-major, and gives the same bits then."""
        parameters = (dtype for role, dtype in self.inputs if self.is_parameter(role))
        needs_pages = self.shape[-1] % PAGE or any(each in BLOCK_FLOATS for each in parameters)
        return not (needs_pages or (not self.split and has_long_rows(self)))

    def tuned(self) -> Iterator[Self]:
        """Neither changes a bit."""
        if self.strategy != "ttnn":
            yield dataclasses.replace(self, sfpu_broadcast=bool(self.why_not_generated()))
        else:
            yield (
                dataclasses.replace(self, gamma_layout="row_major")
                if self.takes_row_major
                else self
            )

    @property
    def takes_any_matrices(self) -> bool:
        return self.can_move and not self.group_axes

    def expanded(self) -> Sequence[Op]:
        return ttnn_layouts.with_reshards(self) if self.settles_layout else [self]

    def config(self) -> dict[str, str]:
        is_ttnns = self.strategy == "ttnn"
        return ttnn_config(ttnn_layouts.kernel_of(self)) if is_ttnns else super().config()

    @property
    def name(self) -> str:
        extras = (each for each in (self.mode, self.phase) if each not in ("forward", "whole"))
        return "_".join([self._forward_name, *extras])

    @property
    def primitive_name(self) -> str:
        return self._forward_name if self.mode == "forward" else f"norm_{self.mode}"

    @property
    def _forward_name(self) -> str:
        name = "layer_norm" if self.subtracts_mean else "rms_norm"
        return f"residual_{name}" if "residual" in self.roles else name

    @property
    def published_kind(self) -> str:
        is_plain = not (self.kcat_pages or self.transposed or self.strategy == "unfused")
        is_ipus = self.tiles and self.name == "layer_norm" and self.dtype == "float16" and is_plain
        return "norm" if self.mode == "forward" and (self.strategy == "ttnn" or is_ipus) else ""

    @property
    def published_options(self) -> tuple[str, ...]:
        return *["residual"] * ("residual" in self.roles), *super().published_options

    def extent_of(self, role: str) -> Extent:
        return extent_of(role)

    def is_transposed(self, role: str) -> bool:
        return _PRIMALS.get(role, role) in self.transposed

    def own_width(self, role: str) -> int | None:
        return self.kcat_pages * PAGE if role == "y" and self.kcat_pages else None

    def home(self, role: str) -> Home | None:
        return super().home(_PRIMALS.get(role, role))

    def stored_as(self, role: str, dtype: str) -> str:
        return dict(self.formats).get(
            role if self.is_parameter(role) else _PRIMALS.get(role, role), dtype
        )

    def math(self) -> dict[str, list[Node]]:
        return norm_results(self)

    def job(self) -> Job:
        job = super().job()
        columns = [
            (dataclasses.replace(y, first_column=run.start), len(run), value)
            for y in job.live
            if (width := self.own_width(y.name))
            for run, value in _kcat.constant_columns(self.shape[-1], width // PAGE)
        ]
        return dataclasses.replace(
            job,
            # Statistics come from, or go to, other chips.
            resident=job.resident
            - {each.name for each in job.live if each.extent == Extent.PER_ROW},
            lean=self.lean,
            constant_columns=tuple(columns),
            aliases=frozenset(["dy again"]),
        )

    def programs(self) -> Sequence[Program]:
        is_ttnns = self.strategy == "ttnn"
        return ttnn_programs(ttnn_layouts.kernel_of(self)) if is_ttnns else super().programs()

    def at(self, shape: Sequence[int]) -> Self:
        inputs, outputs = (
            tuple((role, self.stored_as(role, dtype)) for role, dtype in each)
            for each in (self.inputs, self.outputs)
        )
        return dataclasses.replace(super().at(shape), inputs=inputs, outputs=outputs, formats=())

    def launches(self, shape: Sequence[int]) -> Sequence[Self]:
        return [each.at(shape) for each in (phases(self) if self.chip_axes else [self])]

    def check(self, *avals: Any) -> None:
        if self.chip_axes and self.mode != "tangent":
            check_linked(self.device, self.chips)
        super().check(*avals)

    def lower(self, ctx: mlir.LoweringRuleContext, *args: Any) -> Any:
        if self.chip_axes:
            return mlir.lower_fun(functools.partial(in_phases, self))(ctx, *args)
        return super().lower(ctx, *args)

    def values(self, *operands: jax.Array, host: HostCompiler = ANY_HOST) -> Sequence[jax.Array]:
        if self.strategy != "ttnn" or not operands[0].size:
            return super().values(*operands, host=host)
        return ttnn_values(self, operands)

    def in_float32(self, *operands: jax.Array) -> Sequence[jax.Array]:
        plain: Any = {"strategy": "auto", "tiles": None, "homes": (), "interpret": False}
        return dataclasses.replace(self._widened(()), row_split=None, **plain).bind(*operands)

    def _widened(self, formats: Typed) -> Self:
        inputs, outputs = (tuple((n, "float32") for n, _ in x) for x in (self.inputs, self.outputs))
        return dataclasses.replace(self, inputs=inputs, outputs=outputs, formats=formats)

    def joined(self, role: str, parts: Sequence[jax.Array]) -> jax.Array:
        width = self.own_width(role)
        return _kcat.join_kcat(parts, width // PAGE) if width else parts[0]

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> Pair:
        rule = _derivatives.first if self.mode == "forward" else _derivatives.higher
        return rule(self, primals, tangents)

    def transpose(self, cotangents: Sequence[Any], *operands: Any) -> Sequence[Any]:
        if self.mode == "forward":
            return super().transpose(cotangents, *operands)
        return _derivatives.transposed(self, cotangents, operands)

    def pruned(self, used: Sequence[bool]) -> Self | None:
        """The forward kernels obey `write_h` instead."""
        return None if self.mode == "forward" else super().pruned(used)


class _InFormats(Frozen):
    """The recipe for a norm whose arrays are in a policy's formats."""

    op: Norm

    def __call__(self, chip: "OnChip[Norm]", *operands: jax.Array) -> Sequence[jax.Array]:
        op, typed = self.op, (*chip.op.inputs, *chip.op.outputs)
        formats = {n if op.is_parameter(n) else _PRIMALS.get(n, n): dtype for n, dtype in typed}
        loaded = [chip.loaded(*each) for each in enumerate(operands)]
        wide = op._widened(tuple(formats.items()))
        if op.settles_layout:
            return ttnn_values(dataclasses.replace(wide, row_split=chip.op.split), loaded)
        return wide.bind(*loaded)


def extent_of(role: str) -> Extent:
    return _EXTENTS.get(_PRIMALS.get(role, role), Extent.PER_ROW)


layer_norm_p, residual_layer_norm_p = primitive("layer_norm"), primitive("residual_layer_norm")
rms_norm_p, residual_rms_norm_p = primitive("rms_norm"), primitive("residual_rms_norm")
