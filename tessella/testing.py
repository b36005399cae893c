"""Assertions in the style of chex. They run on the host, and raise `AssertionError`."""

import numbers
from collections.abc import Callable, Iterable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

import tessella as ts
from tessella._integers import checked_items
from tessella.arrays._placement import block_float_of, is_placed, plain_arrays
from tessella.arrays._tile_sharded import describe_tiles
from tessella.chips._description import DeviceLike, whole_pages
from tessella.errors import _ArgumentError
from tessella.profiling.accuracy._agreement import (
    Agreement,
    agreements,
    check_reference,
    checked_pcc,
    has_numbers,
)

__all__ = [
    "assert_close_to_reference",
    "assert_cycle_budget",
    "assert_pcc",
    "assert_placement",
    "assert_same_bits",
]


def assert_close_to_reference(
    op: Callable[..., Any],
    *args: Any,
    reference: Callable[..., Any] | None = None,
    rtol: float | None = None,
    atol: float = 1e-5,
    **kwargs: Any,
) -> None:
    """Checks `op(*args, **kwargs)` against its twin: values, shapes, dtypes and placement.

    Args:
        op: a Tessella op, jitted or not, or any function if `reference` is given.
        reference: by default, the function of the same name in `tessella.reference`.
        rtol: by default 1e-5 for float32, and one unit in the last place for a 16-bit type.
    """
    name = getattr(op, "__name__", type(op).__name__)
    if reference is None and (name not in ts.reference.__all__ or name == "cycle_count"):
        raise _ArgumentError(f"{name} has no twin in tessella.reference; pass reference=")
    actual = op(*args, **kwargs)
    expected = (reference or getattr(ts.reference, name))(*args, **kwargs)
    pairs = _pairs(actual, expected)
    if reference is None and kwargs.get("kcat_pages"):
        width = np.shape(jax.tree.leaves(args[0] if args else kwargs["x"])[0])[-1]
        path, *operands = pairs.pop()
        pairs.append((path, _as_y(operands[0], width), _as_y(operands[1], width)))
    formats = [block_float_of(each) for each in jax.tree.leaves(actual, is_leaf=is_placed)]
    for (path, got, wanted), block_float in zip(pairs, formats, strict=True):
        # Values that differ in their last bit may round to different steps of a block float.
        steps = 2.0 ** (2 - block_float.magnitude_bits) if block_float else 0
        allowed = max(atol, steps * float(abs(wanted).max(initial=0))) if steps else atol
        ulp = float(jnp.finfo(got.dtype).eps) if jnp.issubdtype(got.dtype, jnp.floating) else 0
        chex.assert_trees_all_close(
            got.astype(np.float64),
            wanted.astype(np.float64),
            rtol=max(ulp, 1e-5 if ulp else 0) if rtol is None else rtol,
            atol=allowed,
            custom_message=f"{name}{path} differs from the reference",
        )


def assert_same_bits(first: Any, second: Any, *others: Any) -> None:
    """Checks that pytrees agree in every bit, so that -0 is not 0 and a NaN equals itself."""
    for other in (second, *others):
        for path, a, b in _pairs(first, other):
            differs = (_bytes(a) != _bytes(b)).any(-1).reshape(a.shape)
            if differs.any():
                index = tuple(np.argwhere(differs)[0].tolist())
                raise AssertionError(
                    f"{differs.sum()} of {a.size} elements of tree{path} differ in their bits; "
                    f"the first is at {index}: {_hex(a[index])} against {_hex(b[index])}"
                )


def assert_pcc(actual: Any, expected: Any, min_pcc: float = 0.99) -> None:
    """Checks that each array of a pytree has at least that Pearson correlation with its match.

    Dtypes and placements may differ, and shapes may not. The measure is that of `tessella.compare`:

    - A NaN or an infinity fails unless both arrays have it. A reference that is mostly NaN fails.
    - What a mask has filled in, such as logits of -1e9, must agree, and so must the rest alone.
    - Ids, which are integers of 32 bits or more, pass if that share of them are equal.
    - Under 32 elements must also be near in value, and a constant array within 1 - `min_pcc`.
    - An array that is zero but for rounding passes if its error is small beside the other arrays.
    """
    least = checked_pcc(min_pcc)
    actual, expected = jax.tree.map(
        lambda x: np.asarray(x) if isinstance(x, numbers.Number) else x,
        plain_arrays((actual, expected)),
    )
    chex.assert_trees_all_equal_structs(actual, expected)
    chex.assert_trees_all_equal_shapes(actual, expected)
    pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True)
    named = ((f"tree{jax.tree_util.keystr(path)}", x, y) for (path, x), y in pairs)
    leaves = [each for each in named if has_numbers(each[-1])]
    if not leaves:
        raise AssertionError(f"there is no array of numbers in {actual!r}")
    names, arrays, references = zip(*leaves, strict=True)
    for name, reference in zip(names, references, strict=True):
        check_reference(name, reference)
    name, found = min(zip(names, agreements(arrays, references), strict=True), key=_pcc_of)
    if found.pcc < least:
        measure = "agrees in a share" if found.is_share else "has a PCC"
        raise AssertionError(
            f"{name} {measure} of {found.pcc:.6f}, which is under {min_pcc}; its largest error is "
            f"{found.max_abs_error:.3g}"
        )


def _pcc_of(named: tuple[str, Agreement]) -> float:
    return named[1].pcc


def assert_placement(tree: Any, tiles: Iterable[int], device: DeviceLike = None) -> None:
    """Checks that every array in `tree` is on `tiles`, in that order, and on `device` if given."""
    expected = checked_items("tiles", map(int, tiles))
    leaves = jax.tree.leaves_with_path(tree, is_leaf=is_placed)
    if not leaves:
        raise AssertionError(f"there is no array in {tree!r}")
    for path, leaf in leaves:
        name = f"tree{jax.tree_util.keystr(path)}"
        if not is_placed(leaf):
            raise AssertionError(f"{name} is not placed; expected tiles {describe_tiles(expected)}")
        if leaf.tiles != expected:
            raise AssertionError(
                f"{name} is on tiles {describe_tiles(leaf.tiles)}, not {describe_tiles(expected)}"
            )
        if device is not None and not leaf.device._agrees_with(ts.device(device)):
            raise AssertionError(f"{name} is on {leaf.device}, not {ts.device(device)}")


def assert_cycle_budget(count: Any, max_cycles: float) -> None:
    """Checks that the slowest tile takes at most `max_cycles`. It fails if no kernel ran at all.

    Args:
        count: a report or one of its ops, the count from `measure`, or the result of `elapsed`.
    """
    if not isinstance(max_cycles, numbers.Real) or not float(max_cycles) >= 0:
        raise _ArgumentError(f"max_cycles={max_cycles!r} must be a number, and not negative")
    if isinstance(count, ts.Report | ts.OpReport):
        cycles, detail = count.cycles, f"\n{count}"
    else:
        values = np.asarray(count)
        is_counter = values.dtype == np.uint32 and values.shape[-1:] == (2,)
        cycles, detail = int(np.max(ts.elapsed(values) if is_counter else values)), ""
    if not cycles:
        raise AssertionError(
            "no kernel ran, so there are no cycles to hold to a budget; ordinary JAX ops cost "
            "nothing unless tessella.offload(fn) puts them on the chip"
        )
    if cycles > max_cycles:
        raise AssertionError(f"{cycles:,} cycles is over the budget of {max_cycles:,}{detail}")


def _as_y(kcat: np.ndarray, width: int) -> np.ndarray:
    """Adds y_lo to each y_hi, since a y that differs in its last bit may be cut differently."""
    part = whole_pages(width)
    *highs, low, rest = np.split(kcat, [part, 2 * part, 3 * part], -1)
    return np.concatenate([*(high + low for high in highs), rest], -1)


def _pairs(first: Any, second: Any) -> list[tuple[str, np.ndarray, np.ndarray]]:
    """Matching leaves, once the trees are known to agree in structure, shapes and dtypes."""
    chex.assert_trees_all_equal_structs(first, second)
    first, second = jax.tree.map(np.asarray, (first, second))
    chex.assert_trees_all_equal_shapes_and_dtypes(first, second)
    leaves = zip(jax.tree.leaves_with_path(first), jax.tree.leaves(second), strict=True)
    return [(jax.tree_util.keystr(path), a, b) for (path, a), b in leaves]


def _bytes(array: np.ndarray) -> np.ndarray:
    return np.frombuffer(array.tobytes(), np.uint8).reshape(array.size, array.dtype.itemsize)


def _hex(value: np.generic) -> str:
    return f"{value} (0x{value.tobytes()[::-1].hex()})"
