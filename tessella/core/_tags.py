"""How a lowered program says what it asks of the chip.

Each launch and counter read is a `stablehlo.composite` with its description as JSON. That costs
nothing at run time, survives `jax.export`, and leaves the pricing to whoever reads the clock.

A description is `[kind, {key: value}]`. The schema is each class's `kind`, and the key that each
stored field is `Annotated` with. Users' files hold those, so they never change, and neither does
the default that an absent key stands for. A key that the schema lacks has been retired.
"""

from __future__ import annotations

import enum
import functools
import json
import types
import typing
from typing import Annotated, Any, ClassVar

import numpy as np

from tessella._frozen import Frozen
from tessella.chips import _catalog
from tessella.chips._description import Device
from tessella.core._tensor import Home
from tessella.errors import ClockError

COMPOSITE = "tessella.op"
ATTRIBUTE = "description"
COMPUTED = "computed"
"""The attribute that holds a `Computed` tag, on a kernel whose own tag is its op."""
STANDS_FOR = "stands_for"
"""The attribute that marks a kernel which stands for ordinary ops, and holds them."""
DEVICES = "devices"
"""The attribute that says for how many devices the program was lowered."""
VERSION = 10
"""Each format adds kinds, and keys that have defaults."""
TTSIM, MODELLED, XLA = "matches ttsim", "modelled", "XLA's"
"""How an op's bits are known."""

registered: dict[str, type[Tag]] = {}


class Tag(Frozen):
    """A class that names its own `kind` is registered. Its subclasses are stored as it is."""

    kind: ClassVar[str]

    def __init_subclass__(cls, **options: bool) -> None:
        super().__init_subclass__(**options)
        if "kind" in vars(cls) and registered.setdefault(cls.kind, cls) is not cls:
            raise TypeError(f"{registered[cls.kind]} has the kind {cls.kind!r}; rename {cls}'s")

    def takes_order(self, order: tuple[int, ...], shape: tuple[int, ...]) -> bool:
        """Returns whether it can work on a first operand of that shape, stored in that order."""
        return False

    def needed_order(self, rank: int) -> tuple[int, ...]:
        """Returns the one order that it takes its first operand in, if that is not the model's."""
        return ()


class CounterRead(Tag, kw_only=True):
    kind = "read"
    tiles: Annotated[tuple[int, ...], "tiles"]
    sync: Annotated[bool, "sync"]
    device: Annotated[Device, "device"]


class Unpriced(Tag):
    """Work that has no cycle count. The reason completes "cannot count cycles: "."""

    kind = "unpriced"
    reason: Annotated[str, "reason"]


class Located(Tag, kw_only=True):
    """Says where an array of an offloaded function is."""

    kind = "located"
    home: Annotated[Home | None, "home"] = None
    block_float: Annotated[str | None, "block_float"] = None
    in_banks: Annotated[bool, "in_banks"] = False
    tiles: Annotated[tuple[int, ...] | None, "tiles"] = None
    is_result: Annotated[bool, "is_result"] = False
    """Then it is copied there, unless the kernel that makes it can write it there."""
    is_weight: Annotated[bool, "is_weight"] = False
    is_guessed: Annotated[bool, "is_guessed"] = False
    """Whether it is only inferred to be a weight. A product of it is then always launched."""


class OnHost(Tag):
    """An op that has no kernel, whatever it is lowered to."""

    kind = "host"
    name: Annotated[str, "name"]


class Included(Tag):
    """Work whose cost is part of a neighbouring launch's."""

    kind = "included"


class Computed(Tag):
    """Says that ordinary ops have the values of one kernel, and all that was settled for it.

    Those ops are its body, or that of a `Replaced` which comes first in its body. Before format 8
    it had no `kernel`, and the two options instead.
    """

    kind = "computed"
    bits: Annotated[str, "bits"]
    math_fidelity: Annotated[str | None, "math_fidelity"] = None
    fp32_accumulate: Annotated[bool | None, "fp32_accumulate"] = None
    kernel: Annotated[Tag | None, "kernel"] = None
    """The op, with its formats and with every option that affects the result's bits."""
    loads: Annotated[tuple[str | None, ...], "loads"] = ()
    """The format that each operand has yet to be rounded to, if any."""
    has_recipe: Annotated[bool, "has_recipe"] = False
    """Whether the chip's arithmetic is known. If not, it is XLA's between the formats."""
    order: Annotated[tuple[int, ...] | None, "order"] = None
    """The order of the axes in which it works, if that affects the result's bits."""
    recipe: Annotated[Tag | None, "recipe"] = None
    """A public kernel's own recipe. Any other is found again from the ops that it stands for."""
    in_axes: Annotated[tuple[tuple[int | None, ...], ...], "in_axes"] = ()
    """Those of each `vmap` around that recipe, innermost first."""
    stored_as: Annotated[str | None, "stored_as"] = None
    """The format that an array is rounded to where no kernel does that."""


class Replaced(Tag):
    """Nothing reads its results, so XLA drops it."""

    kind = "replaced"


@functools.cache
def schema(cls: type) -> dict[str, tuple[str, Any]]:
    """The field and the type that each key stands for."""
    hints = typing.get_type_hints(cls, include_extras=True).items()
    stored = ((name, typing.get_args(h)) for name, h in hints if typing.get_origin(h) is Annotated)
    return {key: (name, kind) for name, (kind, key) in stored}


def encode(tag: Tag) -> str:
    return json.dumps(tag, separators=(",", ":"), default=_written)


def _written(value: Any) -> Any:
    if isinstance(value, np.integer):
        return int(value)
    if isinstance(value, Device):
        return value._full_name, value.grid
    cls: type = type(value)
    fields = {key: getattr(value, name) for key, (name, _) in schema(cls).items()}
    return [value.kind, fields] if isinstance(value, Tag) else fields


@functools.lru_cache(maxsize=4096)
def decode(text: str, version: int) -> Tag:
    kind, fields = json.loads(text)
    if kind == "stock":  # until format 3, the vendors' kernels were one kind
        kind = "elementwise" if fields["name"] == "cast" else fields["name"]
    elif kind == "norm" and fields.get("formula"):  # and a user's row kernel was a norm
        kind = "row_kernel"
    if not 1 <= version <= VERSION or kind not in registered:
        raise ClockError(
            f"cannot count cycles: the program was exported with a {kind} in format {version}, and "
            f"this Tessella reads its own ops in formats up to {VERSION}; upgrade Tessella, or "
            "export the program again"
        )
    tag: Tag = _read(registered[kind], fields)
    return tag


def _read(kind: Any, value: Any) -> Any:
    if isinstance(kind, types.UnionType):  # with None
        kind = typing.get_args(kind)[0]
    if isinstance(value, dict):
        keys = schema(kind).items()
        return kind(**{name: _read(of, value[key]) for key, (name, of) in keys if key in value})
    if not isinstance(value, list):
        return kind(value) if isinstance(kind, enum.EnumType) else value
    if kind is Tag:
        return _read(registered[value[0]], value[1])
    if kind is Device:
        return _catalog.restored(value[0], value[1])
    parts = typing.get_args(kind) or (Any, ...)
    items = map(_read, parts[:1] * len(value) if parts[-1] is ... else parts, value)
    return getattr(kind, "_make", tuple)(items)


def tag_of(composite: Any) -> Tag:
    attributes = composite.attributes
    return decode(attributes["composite_attributes"][ATTRIBUTE].value, attributes["version"].value)


def computed_of(composite: Any) -> Computed | None:
    """Returns what was settled for the composite's values, if they are a kernel's."""
    attributes = composite.attributes["composite_attributes"]
    if COMPUTED in attributes:
        tag = decode(attributes[COMPUTED].value, composite.attributes["version"].value)
    else:
        tag = tag_of(composite)
    return tag if isinstance(tag, Computed) else None
