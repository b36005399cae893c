"""How a lowered program says what it asks of the chip.

Each launch and counter read is a `stablehlo.composite` with its description as JSON. That costs
nothing at run time, survives `jax.export`, and leaves the pricing to whoever reads the clock.
"""

import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.mlir.dialects import stablehlo as hlo
from jax.interpreters import mlir

from tessella._jax_versions import device_count
from tessella.chips import _catalog
from tessella.chips._description import Device
from tessella.errors import ClockError
from tessella.kernels._homes import Home
from tessella.kernels._map import MapRequest
from tessella.kernels._request import (
    CollectiveRequest,
    MoveRequest,
    NormRequest,
    Request,
    ReshardRequest,
)
from tessella.kernels.stock._request import Array, StockRequest
from tessella.ops import _emit
from tessella.ops._arrays import is_symbolic

COMPOSITE = "tessella.op"
ATTRIBUTE = "description"
DEVICES = "devices"
"""The attribute that says for how many devices the program was lowered."""
VERSION = 2
"""Format 2 adds kinds, and fields that have defaults, so format 1 is read as it is."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class CounterRead:
    tiles: tuple[int, ...]
    sync: bool
    device: Device


@dataclasses.dataclass(frozen=True)
class Unpriced:
    """Work that has no cycle count. The reason completes "cannot count cycles: "."""

    reason: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Located:
    """Says where an argument or a result of an offloaded function is."""

    home: Home | None = None
    block_float: str | None = None
    in_banks: bool = False
    tiles: tuple[int, ...] | None = None
    is_result: bool = False
    """Then it is copied there, unless the kernel that makes it can write it there."""


@dataclasses.dataclass(frozen=True)
class Included:
    """Work whose cost is part of a neighbouring launch's."""


Tag = Request | Located | Included | CounterRead | Unpriced

_KINDS: dict[str, type[Tag]] = {
    "norm": NormRequest,
    "move": MoveRequest,
    "reshard": ReshardRequest,
    "collective": CollectiveRequest,
    "stock": StockRequest,
    "map": MapRequest,
    "located": Located,
    "included": Included,
    "read": CounterRead,
    "unpriced": Unpriced,
}


def encode(tag: Tag) -> str:
    fields = {field.name: getattr(tag, field.name) for field in dataclasses.fields(tag)}
    if "device" in fields:
        fields["device"] = fields["device"].name, fields["device"].grid
    kind = next(name for name, cls in _KINDS.items() if isinstance(tag, cls))
    return json.dumps([kind, fields], separators=(",", ":"), default=_plain)


def _plain(value: Any) -> Any:
    return int(value) if isinstance(value, np.integer) else dataclasses.asdict(value)


@functools.lru_cache(maxsize=4096)
def decode(text: str, version: int) -> Tag:
    if not 1 <= version <= VERSION:
        raise ClockError(
            f"cannot count cycles: the program was exported in format {version}, and this Tessella "
            f"reads formats up to {VERSION}; upgrade Tessella, or export the program again"
        )
    kind, fields = json.loads(text)
    fields = {name: _frozen(value) for name, value in fields.items()}
    fields.pop("has_residual", None)  # the operands say so too
    if "device" in fields:
        name, grid = fields["device"]
        fields["device"] = _catalog.device(name, grid=grid)
    return _KINDS[kind](**fields)


def tag_of(composite: Any) -> Tag:
    attributes = composite.attributes
    return decode(attributes["composite_attributes"][ATTRIBUTE].value, attributes["version"].value)


def _frozen(value: Any) -> Any:
    if isinstance(value, dict):
        return (Home if "cores" in value else Array)(
            **{name: _frozen(field) for name, field in value.items()}
        )
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def lower_tagged(
    ctx: mlir.LoweringRuleContext, args: Sequence[Any], tag: Tag, compute: Callable[..., Any]
) -> Any:
    """Lowers the JAX function `compute` inside a tagged composite."""
    lower = mlir.lower_fun(compute, multiple_results=True)
    avals: Any = ctx.avals_in
    if any(is_symbolic(aval.shape) for aval in avals):
        return _marked(ctx, lower(ctx, *args), tag)
    # Under jax.export a function also takes the platform's index and the symbolic sizes.
    extra = len(ctx.dim_var_values)

    def body(*values: Any) -> Any:
        return lower(ctx.replace(dim_var_values=values[:extra]), *values[extra:])

    return emit_tagged(ctx, [*ctx.dim_var_values, *args], tag, body)


def emit_tagged(
    ctx: mlir.LoweringRuleContext, operands: Sequence[Any], tag: Tag, body: Callable[..., Any]
) -> Any:
    attributes = {ATTRIBUTE: encode(tag), DEVICES: str(device_count(ctx))}
    return _emit.composite(
        ctx, operands, body, name=COMPOSITE, version=VERSION, attributes=attributes
    )


def _marked(ctx: mlir.LoweringRuleContext, results: Sequence[Any], tag: Tag) -> Any:
    """A composite cannot have symbolic shapes, so a scalar carries the tag beside the results."""
    scalar = _emit.integers(np.zeros((), np.int32))
    (mark,) = emit_tagged(ctx, [scalar], tag, lambda value: [value])
    return list(hlo.OptimizationBarrierOp([*results, mark]).results)[:-1]
