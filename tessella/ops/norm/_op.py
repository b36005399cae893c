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
from tessella.chips._formats import is_held_as_float32
from tessella.core._primitive import Pair, primitive
from tessella.core._stock import FIDELITIES
from tessella.core._tags import TTSIM
from tessella.core._tensor import Home, Tensor
from tessella.core._ttnn_text import call, compute_config, grid_size
from tessella.core.exact._chip import OnChip, Recipe, narrowed, widened
from tessella.core.exact._products import ALU, compute_of
from tessella.core.programs._rings import BLOCK
from tessella.core.rows._job import Job
from tessella.numerics._expression import Extent, Node
from tessella.numerics.tensix._rounding import packed
from tessella.numerics.tensix._rows import norm as ttnn_norm
from tessella.ops.collective._op import check_linked
from tessella.ops.norm import _derivatives, _kcat
from tessella.ops.norm._math import norm_results
from tessella.ops.norm._phases import in_phases, phases
from tessella.ops.norm.ttnn._programs import ttnn_programs
from tessella.ops.rows._host import ANY_HOST, HostCompiler
from tessella.ops.rows._op import RowOp, Typed
from tessella.ops.rows._values import aligned
from tessella.sim._program import Program

_PARAMETERS, _FULL = ("gate", "gamma", "beta"), ("x", "residual", "h", "y")
_PRIMALS = {f"d{role}": role for role in (*_PARAMETERS, *_FULL)} | {"dy again": "y"}
"""Of each tangent or cotangent. A kcat operand holds y twice."""
_EXTENTS = dict.fromkeys(_PARAMETERS, Extent.PER_COLUMN) | dict.fromkeys(_FULL, Extent.FULL)
"""Any other role is a statistic of one chip's part of each row."""
_WIDEST_COMPARED = 1024
"""Far wider rows take another of ttnn's kernels."""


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
    """This and the next two are for strategy "ttnn" alone."""
    fp32_accumulate: Annotated[bool, "fp32_accumulate"] = True
    gamma_layout: Annotated[str, "gamma_layout"] = "tile"
    phase: Annotated[Literal["whole", "statistics", "merge"], "phase"] = "whole"
    chips: Annotated[int, "chips"] = 1
    """How many share each row. Their kernels have two phases, with an all-gather between."""
    bits: Annotated[str, "bits"] = TTSIM
    chip_axes: tuple[str, ...] = ()
    """The manual mesh axes over which each row is spread."""
    formats: tuple[tuple[str, str], ...] = ()
    """The primals that are stored as a block float, or in a held format.

    So are their derivatives, except for a parameter's."""

    def attributes(self) -> Mapping[str, object]:
        shown = {"eps": self.eps, "roles": self.roles, "strategy": self.strategy}
        options = ("zero_centered_gamma", "transposed", "kcat_pages")
        return shown | {name: getattr(self, name) for name in options if getattr(self, name)}

    def takes_order(self, order: tuple[int, ...], shape: tuple[int, ...]) -> bool:
        """It takes its rows in any order, unless some have parameters of their own."""
        groups, axes = self.group_axes, tuple(range(len(order)))
        return self.can_move and order[-1] == axes[-1] and order[:groups] == axes[:groups]

    def in_formats(self) -> Recipe | None:
        return None if self.chip_axes else _InFormats(self)

    def known_as(self, bits: str) -> Self:
        return dataclasses.replace(self, bits=bits)

    @property
    def best_bits(self) -> str:
        return self.bits

    @property
    def is_like_ttsims(self) -> bool:
        dtypes = {dtype for _, dtype in self.inputs + self.outputs}
        if self.strategy == "ttnn":
            is_interleaved = not any(home.shard for _, home in self.homes)
            is_plain = is_interleaved and self.shape[-1] <= _WIDEST_COMPARED
            return is_plain and dtypes in ({"float32"}, {"bfloat16"})
        is_plain = self.name == "layer_norm" and not self.zero_centered_gamma
        return is_plain and dtypes == {"float32"} and self.device.architecture == "Blackhole"

    def backward(self, varied: Sequence[bool]) -> Self | None:
        given = itertools.compress(self.inputs, varied)
        if self.mode != "forward" or not (outputs := tuple((f"d{n}", t) for n, t in given)):
            return None
        primals = (each for each in self.inputs if each[0] != "beta")
        inputs = (*((f"d{name}", dtype) for name, dtype in self.outputs), *primals)
        strategy = "auto" if self.strategy == "ttnn" else self.strategy
        return dataclasses.replace(
            self, mode="backward", inputs=inputs, outputs=outputs, strategy=strategy
        )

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
        )

    def sharded(self, homes: Sequence[Home]) -> Iterator[Self]:
        def placed(arrays: Sequence[Tensor], home: Home) -> list[Tensor]:
            return [each.at(home) if each.shape == self.shape else each for each in arrays]

        for home in homes if self.mode == "forward" and not self.group_axes else ():
            yield self.relocated(placed(self.operands, home), placed(self.results, home))

    def tuned(self) -> Iterator[Self]:
        """Neither changes a bit."""
        is_ttnns = self.strategy == "ttnn"
        faster: Any = {"gamma_layout": "row_major"} if is_ttnns else {"sfpu_broadcast": True}
        yield dataclasses.replace(self, **faster)

    def config(self) -> dict[str, str]:
        if self.strategy != "ttnn":
            return super().config()
        compute = compute_config(self.math_fidelity, self.fp32_accumulate, approximate=False)
        own = {"compute_kernel_config": compute}
        if (home := self.home("x")) and home.shard:
            fields = {
                "compute_with_storage_grid_size": grid_size(home, self.device),
                "subblock_w": max(n for n in range(1, BLOCK + 1) if not home.shard[1] % n),
                "block_h": home.shard[0],
                "block_w": home.shard[1],
                "inplace": False,
            }
            own["program_config"] = call("LayerNormShardedMultiCoreProgramConfig", fields)
        return super().config() | own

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
        return ttnn_programs(self) if self.strategy == "ttnn" else super().programs()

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
        compute = compute_of(self.device, FIDELITIES[self.math_fidelity], self.fp32_accumulate)
        given = {role: widened(x) for role, x in aligned(self, operands).items()}
        found = ttnn_norm(compute, given, eps=self.eps, subtracts_mean=self.subtracts_mean)
        return [
            narrowed(packed(ALU, found[role], self.stored_as(role, dtype)), dtype)
            for role, dtype in self.outputs
        ]

    def in_float32(self, *operands: jax.Array) -> Sequence[jax.Array]:
        plain: Any = {"strategy": "auto", "tiles": None, "homes": (), "interpret": False}
        return dataclasses.replace(self._widened(()), **plain).bind(*operands)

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
        wide = op._widened(tuple(formats.items()))
        return wide.bind(*(chip.loaded(*each) for each in enumerate(operands)))


def extent_of(role: str) -> Extent:
    return _EXTENTS.get(_PRIMALS.get(role, role), Extent.PER_ROW)


layer_norm_p, residual_layer_norm_p = primitive("layer_norm"), primitive("residual_layer_norm")
rms_norm_p, residual_rms_norm_p = primitive("rms_norm"), primitive("residual_rms_norm")
