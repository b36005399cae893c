"""Converts tensors and their dtypes between torch and JAX."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch._subclasses import FakeTensor

from tessella.errors import UnsupportedError


def has_values(tensor: torch.Tensor) -> bool:
    return not (tensor.is_meta or isinstance(tensor, FakeTensor))


def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    try:
        return jnp.dtype(str(dtype).removeprefix("torch."))
    except TypeError:
        raise UnsupportedError(f"JAX has no {dtype}; use unquantised tensors") from None


def torch_dtype(dtype: Any) -> torch.dtype:
    return getattr(torch, np.dtype(dtype).name)


def shape_of(tensor: torch.Tensor) -> jax.ShapeDtypeStruct:
    """Without `jax_enable_x64`, 64-bit types become their 32-bit ones."""
    dtype = jax.dtypes.canonicalize_dtype(numpy_dtype(tensor.dtype))
    return jax.ShapeDtypeStruct(tuple(tensor.shape), dtype)


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """The result may share the tensor's memory. It goes by bytes, as torch knows no ml_dtypes."""
    dense = tensor.detach().cpu().to_dense().resolve_conj().resolve_neg()
    flat = dense.contiguous().view(-1).as_strided((dense.numel(),), (1,))
    data: np.ndarray = flat.view(torch.uint8).numpy()
    return data.view(numpy_dtype(tensor.dtype)).reshape(tuple(tensor.shape))


def narrowed(array: Any, what: str) -> np.ndarray:
    """Returns a copy in the dtype that JAX gives it, and refuses integers that this would wrap."""
    array = np.asarray(array)
    with np.errstate(over="ignore"):
        copy: np.ndarray = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
    if array.dtype.kind in "iu" and copy.dtype != array.dtype and (copy != array).any():
        raise too_wide(f"{what} holds {array[copy != array].flat[0]}")
    return copy


def too_wide(cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"{cause}, which needs 64-bit integers; call jax.config.update('jax_enable_x64', True)"
    )
