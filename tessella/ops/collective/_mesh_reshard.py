"""Resharding over explicit mesh axes, with the all-gather that it takes in the open."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax

from tessella.chips._description import Device
from tessella.core import _meshes
from tessella.core._primitive import Linear
from tessella.ops.collective._op import Collective


def conformed(
    arrays: Sequence[jax.Array], shardings: Sequence[Any], device: Device, axes: Iterable[str] = ()
) -> list[jax.Array]:
    """Gives all operands one mesh type, which varies over the manual `axes` too."""
    pairs = zip(arrays, shardings, strict=True)
    return _meshes.varying_alike([MeshReshard(each, device)(x) for x, each in pairs], axes)


class MeshReshard(Linear):
    primitive_name = "mesh_reshard"
    sharding: Any
    device: Device

    def is_idle(self, x: Any) -> bool:
        wanted = self.sharding
        return not wanted.mesh.explicit_axes or jax.typeof(x).sharding.spec == wanted.spec

    def result_types(self, *avals: Any) -> list[Any]:
        return [avals[0].update(sharding=self.sharding)]

    def values(self, *operands: jax.Array) -> list[jax.Array]:
        """Gathers, then slices. Taking a chip's own part of what it has is free."""
        (x,), spec = operands, jax.typeof(operands[0]).sharding.spec
        own, wanted = (tuple(map(_meshes.axis_names, each)) for each in (spec, self.sharding.spec))
        cut = [axis for axis, names in enumerate(own) if wanted[axis][: len(names)] != names]

        def gather(part: jax.Array) -> jax.Array:
            for axis in cut:
                part = Collective("all_gather", axis, self.device, own[axis])(part)
            return part

        if cut:
            whole = jax.P(*(None if i in cut else names or None for i, names in enumerate(own)))
            x = _meshes.per_chip(gather, self.sharding.mesh, spec, whole)(x)
        return [jax.sharding.reshard(x, self.sharding)]

    def for_batch(self, x: Any) -> Linear:
        spec = jax.P(jax.typeof(x).sharding.spec[0], *self.sharding.spec)
        return MeshReshard(self.sharding.update(spec=spec), self.device)

    def reverse(self, aval: Any) -> Linear:
        return MeshReshard(self.sharding.update(spec=aval.sharding.spec), self.device)
