"""How a lowered program says what it asks of the chip.

Each launch and counter read is a `stablehlo.composite` with its description as JSON. That costs
nothing at run time, survives `jax.export`, and leaves the pricing to whoever reads the clock.
"""

import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

from jax import lax
from jax.interpreters import mlir

from tessella.chips import _catalog
from tessella.chips._description import Device
from tessella.errors import ClockError
from tessella.kernels._request import MoveRequest, NormRequest

COMPOSITE = "tessella.op"
ATTRIBUTE = "description"
VERSION = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class CounterRead:
    tiles: tuple[int, ...]
    sync: bool
    device: Device


@dataclasses.dataclass(frozen=True)
class Unpriced:
    """Work that has no cycle count. The reason completes "cannot count cycles: "."""

    reason: str


Tag = NormRequest | MoveRequest | CounterRead | Unpriced

_KINDS: dict[str, type[Tag]] = {
    "norm": NormRequest,
    "move": MoveRequest,
    "read": CounterRead,
    "unpriced": Unpriced,
}


def encode(tag: Tag) -> str:
    fields = {field.name: getattr(tag, field.name) for field in dataclasses.fields(tag)}
    if "device" in fields:
        fields["device"] = fields["device"].name, fields["device"].grid
    kind = next(name for name, cls in _KINDS.items() if isinstance(tag, cls))
    return json.dumps([kind, fields], separators=(",", ":"))


@functools.lru_cache(maxsize=4096)
def decode(text: str, version: int) -> Tag:
    if version != VERSION:
        raise ClockError(
            f"cannot count cycles: the program was exported in format {version}, and this Tessella "
            f"reads format {VERSION}; upgrade Tessella, or export the program again"
        )
    kind, fields = json.loads(text)
    fields = {name: _frozen(value) for name, value in fields.items()}
    if "device" in fields:
        name, grid = fields["device"]
        fields["device"] = _catalog.device(name, grid=grid)
    return _KINDS[kind](**fields)


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def lower_tagged(
    ctx: mlir.LoweringRuleContext, args: Sequence[Any], tag: Tag, compute: Callable[..., Any]
) -> Any:
    def tessella(*arrays: Any, description: str) -> Any:
        return compute(*arrays)

    composite = lax.composite(tessella, name=COMPOSITE, version=VERSION)
    tagged = functools.partial(composite, **{ATTRIBUTE: encode(tag)})
    return mlir.lower_fun(lambda *arrays: tagged(*arrays), multiple_results=True)(ctx, *args)
