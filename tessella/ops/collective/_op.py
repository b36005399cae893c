"""One of JAX's own collectives, tagged with its chip and its arrays' homes."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Annotated, Any, Self

import jax
from jax import lax

from tessella._integers import ceil_div
from tessella.chips._description import Device
from tessella.core import _meshes
from tessella.core._op import PrimitiveOp
from tessella.core._primitive import Linear
from tessella.core._tensor import Home, Tensor
from tessella.errors import UnsupportedError
from tessella.ops.collective._programs import Kind, collective_programs, result_shape
from tessella.sim._program import Program

_TRANSPOSES: dict[Kind, Kind] = {"all_gather": "reduce_scatter", "reduce_scatter": "all_gather"}


class Collective(PrimitiveOp, Linear):
    """One chip's part in a collective over a line or a ring of `chips`."""

    kind, only_moves, joins_chips = "collective", True, True
    name: Annotated[Kind, "name"]
    axis: Annotated[int, "axis"]
    """The one that is gathered or scattered."""
    device: Annotated[Device, "device"]
    chip_axes: tuple[str, ...] = ()
    source: Annotated[Home | None, "source"] = None
    target: Annotated[Home | None, "target"] = None
    dtype: Annotated[str, "dtype"] = ""
    """The operand's own, unless it is given."""
    shape: Annotated[tuple[int, ...], "shape"] = ()
    """Of the operand."""
    chips: Annotated[int, "chips"] = 1
    is_stack: bool = False
    """The operand stands for several arrays, along axis 0, that each have pages of their own."""
    is_ring: Annotated[bool, "is_ring"] = False
    workers: Annotated[tuple[int, ...] | None, "workers"] = None
    """On Tensix, the cores that do the work. If None, the first few."""
    has_barrier: Annotated[bool, "has_barrier"] = False
    """On Tensix, as ttnn's have whose buffers and connections do not persist."""
    is_overlapped: Annotated[bool, "is_overlapped"] = False
    """Then no kernel uses its workers or its links meanwhile."""
    joined_axis: int = 0
    """The one along which an all-to-all joins the pieces that it receives."""
    hops: int = 1
    """The most links that a piece of a permutation crosses."""
    load: int = 1
    """The most pieces of a permutation that cross one link in one direction."""
    is_open: bool = False
    """Whether a plan chooses where its arrays are, as it does for JAX's own collectives."""

    @property
    def strategy(self) -> str:
        return "ring" if self.is_ring else "line"

    @property
    def runs_beside(self) -> bool:
        return self.is_overlapped

    @property
    def operands(self) -> tuple[Tensor, ...]:
        return (Tensor(self.shape, self.dtype, self.source),)

    @property
    def results(self) -> tuple[Tensor, ...]:
        shape = result_shape(self.name, self.shape, self.axis, self.chips)
        if self.name == "all_to_all":
            piece = result_shape("reduce_scatter", shape, self.axis, self.chips)
            shape = result_shape("all_gather", piece, self.joined_axis, self.chips)
        return (Tensor(shape, self.dtype, self.target),)

    @property
    def can_move(self) -> bool:
        return self.is_open

    def relocated(self, operands: Sequence[Tensor], results: Sequence[Tensor]) -> Self:
        (x,), (y,) = operands, results
        return dataclasses.replace(self, source=x.home, target=y.home, dtype=x.dtype)

    def routed(self) -> Self:
        """Returns a copy that goes the way in which its device's system joins so many chips."""
        links = self.device._links
        has_barrier = bool(links and links.barrier)
        return dataclasses.replace(
            self, is_ring=self.device._is_ring(self.chips), has_barrier=has_barrier
        )

    def variants(self) -> Sequence[Self]:
        check_linked(self.device, self.chips)
        return [self]

    def programs(self) -> list[Program]:
        return collective_programs(self)

    def is_idle(self, x: Any) -> bool:
        return self._chips(jax.typeof(x)) == 1

    def _chips(self, aval: Any) -> int:
        return math.prod(aval.sharding.mesh.shape[axis] for axis in self.chip_axes)

    def sized(self, *avals: Any) -> Self:
        (x,), page = avals, self.device._page_shape[0]
        shape, dtype = _meshes.shape_on_chip(x), self.dtype or x.dtype.name
        if self.is_stack:
            shape = shape[0], ceil_div(math.prod(shape[1:-1]), page) * page, shape[-1]
        return dataclasses.replace(
            self, shape=shape, dtype=dtype, chips=self._chips(x), chip_axes=(), is_stack=False
        ).routed()

    def result_types(self, *avals: Any) -> list[Any]:
        (x,) = avals
        return [x.update(shape=result_shape(self.name, x.shape, self.axis, self._chips(x)))]

    def whole_axes(self, rank: int) -> list[int]:
        return [self.axis]

    def values(self, *operands: jax.Array) -> list[jax.Array]:
        (x,) = operands
        if self.name == "all_gather":
            return [lax.all_gather(x, self.chip_axes, axis=self.axis, tiled=True)]
        if self.name == "reduce_scatter":
            return [lax.psum_scatter(x, self.chip_axes, scatter_dimension=self.axis, tiled=True)]
        return [lax.psum(x, self.chip_axes)]

    def for_batch(self, x: Any) -> Self:
        source, target = (home and home.batched(len(x)) for home in (self.source, self.target))
        return dataclasses.replace(self, axis=self.axis + 1, source=source, target=target)

    def reverse(self, aval: Any) -> Self:
        name = _TRANSPOSES[self.name]
        return dataclasses.replace(self, name=name, source=self.target, target=self.source)


def check_linked(device: Device, chips: int) -> None:
    if device._links is None:
        raise UnsupportedError(
            f"{device.name} has no links, so it cannot work with other chips; use a p150"
        )
    if 0 < device._system_chips < chips:
        raise UnsupportedError(
            f"a collective spans {chips} chips, and {device._system} has {device._system_chips} "
            "chips; use a shorter mesh axis, or a larger system"
        )
    if chips > device._links.most_chips:
        raise UnsupportedError(
            f"a collective spans {chips} chips, and at most {device._links.most_chips} of "
            f"{device.name} are joined; use a shorter mesh axis, or galaxy (32) or bow (64)"
        )
