"""Assertions in the style of chex. They run on the host, and raise `AssertionError`."""

import numbers as _numbers
from collections import abc as _abc
from typing import Any as _Any

import chex as _chex
import jax as _jax
import jax.numpy as _jnp
import numpy as _np

import tessella as _ts
from tessella.arrays import _placement, _tile_sharded
from tessella.errors import _ArgumentError

__all__ = [
    "assert_close_to_reference",
    "assert_cycle_budget",
    "assert_placement",
    "assert_same_bits",
]


def assert_close_to_reference(
    op: _abc.Callable[..., _Any],
    *args: _Any,
    reference: _abc.Callable[..., _Any] | None = None,
    rtol: float | None = None,
    atol: float = 1e-5,
    **kwargs: _Any,
) -> None:
    """Checks `op(*args, **kwargs)` against its twin: values, shapes, dtypes and placement.

    Args:
        op: a Tessella op, jitted or not, or any function if `reference` is given.
        reference: by default, the function of the same name in `tessella.reference`.
        rtol: by default 1e-5 for float32, and one unit in the last place for a 16-bit type.
    """
    name = getattr(op, "__name__", type(op).__name__)
    if reference is None and name not in ("layer_norm", "residual_layer_norm"):
        raise _ArgumentError(f"{name} has no twin in tessella.reference; pass reference=")
    actual = op(*args, **kwargs)
    expected = (reference or getattr(_ts.reference, name))(*args, **kwargs)
    for path, got, wanted in _pairs(actual, expected):
        ulp = float(_jnp.finfo(got.dtype).eps) if _jnp.issubdtype(got.dtype, _jnp.floating) else 0
        _chex.assert_trees_all_close(
            got.astype(_np.float64),
            wanted.astype(_np.float64),
            rtol=max(ulp, 1e-5 if ulp else 0) if rtol is None else rtol,
            atol=atol,
            custom_message=f"{name}{path} differs from the reference",
        )


def assert_same_bits(first: _Any, second: _Any, *others: _Any) -> None:
    """Checks that pytrees agree in every bit, so that -0 is not 0 and a NaN equals itself."""
    for other in (second, *others):
        for path, a, b in _pairs(first, other):
            differs = (_bytes(a) != _bytes(b)).any(-1).reshape(a.shape)
            if differs.any():
                index = tuple(_np.argwhere(differs)[0].tolist())
                raise AssertionError(
                    f"{differs.sum()} of {a.size} elements of tree{path} differ in their bits; "
                    f"the first is at {index}: {_hex(a[index])} against {_hex(b[index])}"
                )


def assert_placement(
    tree: _Any, tiles: _abc.Iterable[int], device: _ts.Device | str | None = None
) -> None:
    """Checks that every array in `tree` is on `tiles`, in that order, and on `device` if given."""
    expected, describe = tuple(map(int, tiles)), _tile_sharded.describe_tiles
    leaves = _jax.tree.leaves_with_path(tree, is_leaf=_placement.is_placed)
    if not leaves:
        raise AssertionError(f"there is no array in {tree!r}")
    for path, leaf in leaves:
        name = f"tree{_jax.tree_util.keystr(path)}"
        if not _placement.is_placed(leaf):
            raise AssertionError(f"{name} is not placed; expected tiles {describe(expected)}")
        if leaf.tiles != expected:
            raise AssertionError(
                f"{name} is on tiles {describe(leaf.tiles)}, not {describe(expected)}"
            )
        if device is not None and leaf.device != _ts.device(device):
            raise AssertionError(f"{name} is on {leaf.device}, not {_ts.device(device)}")


def assert_cycle_budget(count: _Any, max_cycles: float) -> None:
    """Checks that the slowest tile takes at most `max_cycles`.

    Args:
        count: a report or one of its ops, the count from `measure`, or the result of `elapsed`.
    """
    if not isinstance(max_cycles, _numbers.Real) or not float(max_cycles) >= 0:
        raise _ArgumentError(f"max_cycles={max_cycles!r} must be a number, and not negative")
    if isinstance(count, _ts.Report | _ts.OpReport):
        cycles, detail = count.cycles, f"\n{count}"
    else:
        cycles, detail = (
            int(_np.max(_ts.elapsed(count) if _placement.is_placed(count) else count)),
            "",
        )
    if cycles > max_cycles:
        raise AssertionError(f"{cycles:,} cycles is over the budget of {max_cycles:,}{detail}")


def _pairs(first: _Any, second: _Any) -> list[tuple[str, _np.ndarray, _np.ndarray]]:
    """Matching leaves, once the trees are known to agree in structure, shapes and dtypes."""
    _chex.assert_trees_all_equal_structs(first, second)
    first, second = _jax.tree.map(_np.asarray, (first, second))
    _chex.assert_trees_all_equal_shapes_and_dtypes(first, second)
    leaves = zip(_jax.tree.leaves_with_path(first), _jax.tree.leaves(second), strict=True)
    return [(_jax.tree_util.keystr(path), a, b) for (path, a), b in leaves]


def _bytes(array: _np.ndarray) -> _np.ndarray:
    return _np.frombuffer(array.tobytes(), _np.uint8).reshape(array.size, array.dtype.itemsize)


def _hex(value: _np.generic) -> str:
    return f"{value} (0x{value.tobytes()[::-1].hex()})"
