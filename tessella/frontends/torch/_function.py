"""The function that `from_torch` returns. It has a program for each form of its inputs."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from tessella.core._arrays import ARRAY_TYPES
from tessella.errors import UnsupportedError, _ArgumentError
from tessella.frontends.torch import _state, _trees
from tessella.frontends.torch._arrays import narrowed, shape_of, to_numpy, torch_dtype
from tessella.frontends.torch._exporting import Exported, Input, exported

_ARRAYS = (torch.Tensor, *ARRAY_TYPES)


def imported(
    module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Callable[..., Any], dict[str, Any]]:
    _state.check_module(module)
    traces = _Traces(module, (args, kwargs))

    def fn(weights: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        trace, inputs = traces.of((args, kwargs))
        arrays = [_weight(weights, *each) for each in trace.weights]
        arrays += [_as_array(x, "an input").astype(dtype) for x, dtype in inputs]
        return trace.results(arrays)

    fn.__name__ = fn.__qualname__ = type(module).__name__
    return fn, _state.weights_of(module)


def as_arrays(tree: Any) -> Any:
    """Returns a module's inputs as JAX takes them. A tensor without values becomes a shape."""

    def converted(x: Any) -> Any:
        if not isinstance(x, torch.Tensor | np.ndarray):
            return x
        return shape_of(x) if getattr(x, "is_meta", False) else _as_array(x, "an input")

    return jax.tree.map(converted, _trees.plain(tree))


class _Traces:
    def __init__(self, module: torch.nn.Module, example: Any) -> None:
        self._module, self._example = module, example
        self._by_inputs: dict[Hashable, Exported] = {}
        self._leaves = dict(jax.tree.leaves_with_path(_trees.plain(example)))
        self.of(example)

    def of(self, inputs: Any) -> tuple[Exported, list[tuple[Any, Any]]]:
        """Returns the trace for these inputs, and their arrays with the dtypes that it takes."""
        if any(map(_trees.is_cache, jax.tree.leaves(inputs))):
            raise UnsupportedError(
                "a Transformers cache is changed in place, so it cannot be an input; pass the "
                "whole sequence, or generate with tessella.llm"
            )
        leaves, structure = jax.tree.flatten_with_path(_trees.plain(inputs))
        described = [self._described(path, x) for path, x in leaves]
        # With their text, because 1, 1.0 and True are equal.
        key = structure, repr(described), jax.dtypes.canonicalize_dtype(np.int64)
        if key not in self._by_inputs:
            _state.check_module(self._module)
            self._by_inputs[key] = exported(
                self._module,
                described,
                lambda given: _trees.like(jax.tree.unflatten(structure, given), self._example),
            )
        pairs = zip(leaves, described, strict=True)
        arrays = [(x, own.jax_dtype) for (_, x), own in pairs if isinstance(own, Input)]
        return self._by_inputs[key], arrays

    def _described(self, path: Any, x: Any) -> Any:
        """Returns an array's shape and its dtype in torch, or anything else as it is."""
        if not isinstance(x, _ARRAYS):
            return x
        example = self._leaves.get(path)
        if isinstance(example, bool) and isinstance(x, jax.core.Tracer):
            raise _ArgumentError(
                f"the flag {jax.tree_util.keystr(path[1:])} is traced, but the module needs its "
                "value; bind it with functools.partial, or name it in static_argnames"
            )
        dtype = _dtype_in_torch(x)
        if isinstance(example, _ARRAYS):
            own = _dtype_in_torch(example)
            are_floats = own.is_floating_point and dtype.is_floating_point
            if are_floats or (own, dtype) == (torch.int32, torch.int64):
                dtype = own
        return Input(tuple(x.shape), dtype)


def _dtype_in_torch(x: Any) -> torch.dtype:
    """An array's int32 stands for torch's usual int64, and its float64 is what JAX makes of it."""
    if isinstance(x, torch.Tensor):
        return x.dtype
    dtype = torch_dtype(jax.dtypes.canonicalize_dtype(x.dtype))
    return torch.int64 if dtype == torch.int32 else dtype


def _as_array(x: Any, what: str) -> jax.Array:
    if isinstance(x, jax.ShapeDtypeStruct) or getattr(x, "is_meta", False):
        raise _ArgumentError(f"{what} is only a shape; pass it through profile or jax.eval_shape")
    if isinstance(x, jax.Array):
        return x
    return jnp.asarray(narrowed(to_numpy(x) if isinstance(x, torch.Tensor) else x, what))


def _weight(weights: Any, name: str, wanted: jax.ShapeDtypeStruct) -> jax.Array:
    if not isinstance(weights, Mapping) or name not in weights:
        raise _ArgumentError(
            f"the weights have no {name!r}; pass those that from_torch returned, then the inputs"
        )
    array = _as_array(weights[name], name)
    if array.shape != wanted.shape:
        raise _ArgumentError(f"the weight {name!r} has the shape {array.shape}, not {wanted.shape}")
    return array.astype(wanted.dtype)
