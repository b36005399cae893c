"""What the placed array types share."""

import abc
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from tessella.chips import _catalog
from tessella.chips._description import Device, DeviceLike
from tessella.errors import PlacementError


class PlacedArray(abc.ABC):
    """A pytree with one leaf, whose placement is static."""

    __slots__ = ("_array", "_device")

    def __init__(self, array: Any, device: DeviceLike) -> None:
        if isinstance(array, PlacedArray):
            raise PlacementError(
                f"the array is already {array._whereabouts}; move it with tile_put_sharded or "
                "grid_put, whichever placed it, or pass its .array"
            )
        self._device = _catalog.device(device)
        self._array: Any = array if isinstance(array, jax.ShapeDtypeStruct) else jnp.asarray(array)

    @property
    def array(self) -> jax.Array:
        """The values, as a plain array."""
        self._check_axes()
        array: jax.Array = self._array
        return array

    @property
    @abc.abstractmethod
    def tiles(self) -> tuple[int, ...]: ...

    @property
    def device(self) -> Device:
        return self._device

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.array.dtype

    @property
    def ndim(self) -> int:
        return self.array.ndim

    @property
    def size(self) -> int:
        return self.array.size

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.array, dtype=dtype, copy=copy)

    @property
    @abc.abstractmethod
    def _whereabouts(self) -> str:
        """Completes "the array is"."""

    @abc.abstractmethod
    def _holding(self, array: Any) -> Self:
        """Other values with the same placement."""

    @abc.abstractmethod
    def _check_axes(self) -> None:
        """Raises if a transformation has taken away an axis that the placement is about."""
