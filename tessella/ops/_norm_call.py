"""The one parameter of a norm primitive, and the types that it gives the results."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tessella.kernels._request import NormOptions, NormRequest, extent_of
from tessella.numerics._expression import Extent


@dataclasses.dataclass(frozen=True, kw_only=True)
class NormCall(NormOptions):
    operands: tuple[str, ...]
    interpret: bool
    chip_axes: tuple[str, ...] = ()
    """The manual mesh axes over which each row is spread."""
    block_floats: tuple[tuple[str, str], ...] = ()
    """The primals that are stored as one, or in a held format.

    So are their derivatives, except for a parameter's."""

    def stored_as(self, name: str, dtype: Any) -> str:
        primal = name if is_parameter(name) else name.removeprefix("d")
        return dict(self.block_floats).get(primal, jnp.dtype(dtype).name)

    def request(self, dtypes: Sequence[Any], shape: Sequence[int]) -> NormRequest:
        options = {f.name: getattr(self, f.name) for f in dataclasses.fields(NormOptions)}
        options["results"] = tuple((n, self.stored_as(n, dtype)) for n, dtype in self.results)
        typed = tuple((n, self.stored_as(n, t)) for n, t in zip(self.operands, dtypes, strict=True))
        return NormRequest(operands=typed, shape=tuple(shape), **options)

    @property
    def sums_rows(self) -> bool:
        return any(is_parameter(name) for name, _ in self.results)

    def width_axis(self, name: str, array: jax.Array) -> int:
        return array.ndim - (2 if self.is_transposed(name) else 1)

    def spec_of(self, name: str, x_spec: Sequence[Any]) -> Any:
        """How an operand or a result is sharded beside x."""
        *rows, width = x_spec
        if is_parameter(name):
            return jax.P(*rows[: self.group_axes], width)
        if extent_of(name) == Extent.PER_ROW or (name == "y" and self.kcat_pages):
            return jax.P(*rows, None)
        return jax.P(*rows[:-1], width, rows[-1]) if self.is_transposed(name) else jax.P(*x_spec)

    def sharding_of(self, name: str, x: Any) -> Any:
        return x.sharding.update(spec=self.spec_of(name, x.sharding.spec))

    def result_types(self, x: Any) -> list[Any]:
        return [
            x.update(
                shape=self.shape_of(name, x.shape),
                sharding=self.sharding_of(name, x),
                dtype=jnp.dtype(dtype),
                weak_type=False,
            )
            for name, dtype in self.results
        ]


def is_parameter(name: str) -> bool:
    return extent_of(name) == Extent.PER_COLUMN
