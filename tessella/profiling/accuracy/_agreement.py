"""How well arrays agree with a reference. `compare`, `tune` and `assert_pcc` all ask here.

The measure is Pearson's correlation coefficient (PCC), wherever that means something. Each case in
which it would be 1, or 0, whatever the array holds has a measure of its own on the same scale.
"""

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tessella._frozen import Frozen
from tessella.errors import TessellaError, _ArgumentError
from tessella.profiling.accuracy._masks import masked

_FEW = 32
"""Fewer points than this can lie near a line by chance, so their distance counts too."""
_FLOAT32_NOISE, _ANY_NOISE = 2.0**-21, 2.0**-10
"""An array may be rounding noise if it is so much smaller than the largest beside it."""
_LOUDER = 32
"""A narrower format's noise is at least so many times float32's."""
_QUIET, _QUIET_BESIDE_ZEROS = 2.0**-5, 2.0**-10
"""Where nothing else shows it to be noise, it is at most this share of the usual array's size."""
_MOSTLY = 0.9
_STABLE = 0.9


class _EmptyReferenceError(TessellaError, AssertionError, ValueError):
    """There is nothing to compare with, which also fails an assertion."""


class Agreement(Frozen):
    pcc: float
    max_abs_error: float
    is_share: bool = False
    """Whether the arrays are ids, and `pcc` is the share of them that are equal."""


def agreements(
    actual: Sequence[Any],
    expected: Sequence[Any],
    *,
    operands: Sequence[Any] = (),
    again: Callable[[], Sequence[Any]] | None = None,
) -> list[Agreement]:
    """Returns the agreement of each pair, so that a large array does not hide a small one.

    An expected array that is zero but for rounding correlates with nothing. Its error is measured
    against the size of the other arrays instead.

    Args:
        operands: those of the one op that made the arrays. They give that size too.
        again: gives the expected arrays from inputs that differ in their last bits, which tells
            noise from a small result. Without it, noise is known by growing in a narrower format.
    """
    found = [_of_pair(*pair) for pair in zip(actual, expected, strict=True)]
    if len(expected) + len(operands) == 1 or all(each.pcc >= _STABLE for each in found):
        return found
    sizes = [_size(each) for each in (*expected, *operands)]
    least = max(sizes) * (_ANY_NOISE if again or operands else _FLOAT32_NOISE)
    usual = float(np.median([each for each in sizes if each >= least]))
    rerun = again and functools.cache(again)

    def is_noise(place: int) -> bool:
        size = sizes[place]
        if found[place].is_share or found[place].pcc >= _STABLE or not size < least:
            return False
        if rerun and size:
            return _of_pair(rerun()[place], expected[place]).pcc < _STABLE
        loudest = usual * (1 if operands else _QUIET if size else _QUIET_BESIDE_ZEROS)
        return np.size(expected[place]) > 1 and _LOUDER * size <= _size(actual[place]) <= loudest

    for place in filter(is_noise, range(len(found))):
        error = found[place].max_abs_error
        loss = (_size(_real(actual[place]) - _real(expected[place])) / usual) ** 2 / 2
        found[place] = Agreement(max(1 - loss, 0.0) if np.isfinite(error) else 0.0, error)
    return found


def worst(several: Sequence[Agreement]) -> Agreement:
    """Returns the least PCC, with the largest error among floats."""
    errors = (each.max_abs_error for each in several if not each.is_share)
    return Agreement(min((each.pcc for each in several), default=1.0), max(errors, default=0.0))


def has_numbers(array: Any) -> bool:
    """Returns whether it can be compared: a random key or an integer's gradient cannot."""
    dtype = jax.typeof(array).dtype
    return bool(np.size(array)) and any(jnp.issubdtype(dtype, kind) for kind in (jnp.number, bool))


def check_reference(name: str, expected: Any) -> None:
    """Refuses a reference whose NaNs leave too little, which any array would agree with."""
    y = _real(expected)
    nans, finite = np.count_nonzero(np.isnan(y)), y[np.isfinite(y)]
    if nans and (nans > _MOSTLY * y.size or not finite.size or np.ptp(finite) == 0):
        raise _EmptyReferenceError(
            f"{name} is NaN in {nans:,} of the {y.size:,} elements of its reference, which leaves "
            "nothing to correlate; check the inputs and the weights, or leave that result out"
        )


def _of_pair(actual: Any, expected: Any) -> Agreement:
    x, y = _real(actual), _real(expected)
    if _are_ids(actual) and _are_ids(expected):
        are_equal = np.ravel(actual) == np.ravel(expected)
        share = float(are_equal.mean()) if y.size else 1.0
        if np.asarray(expected).dtype.kind == "b":  # nearly all of a sparse mask would agree
            share = min(share, _correlation(x, y))
        return Agreement(share, float(abs(x - y).max(initial=0)), is_share=True)
    if not (is_finite := np.isfinite(y)).all():
        # The packer writes a NaN as an infinity.
        if not np.all(np.where(np.isnan(y), ~np.isfinite(x), x == y)[~is_finite]):
            return Agreement(0.0, np.inf)
        x, y = x[is_finite], y[is_finite]
    is_masked = masked(y)
    if not np.isfinite(x).all():  # a mask may be past the range of a narrower format
        x = np.where((x == np.copysign(np.inf, y)) & (is_masked | (abs(y) >= 2.0**127)), y, x)
        if not np.isfinite(x).all():
            return Agreement(0.0, np.inf)
    pcc = _correlation(x, y)
    if is_masked.any():
        x, y = x[~is_masked], y[~is_masked]
        pcc = min(pcc, _correlation(x, y)) if np.ptp(y) or y.size == 1 else pcc
    return Agreement(pcc, float(abs(x - y).max(initial=0)))


def _correlation(x: np.ndarray, y: np.ndarray) -> float:
    if not (error := float(abs(x - y).max(initial=0))):
        return 1.0
    if np.ptp(x) == 0 or np.ptp(y) == 0:
        return max(1 - error / float(max(abs(x).max(), abs(y).max())), 0.0)
    closeness = 2 * _dot(x, y) / (_dot(x, x) + _dot(y, y)) if y.size < _FEW else 1.0
    if y.size == 2:  # which always correlate
        return closeness
    x, y = x - x.mean(), y - y.mean()
    return min(float(_dot(x, y) / np.sqrt(_dot(x, x)) / np.sqrt(_dot(y, y))), closeness)


def _dot(a: np.ndarray, b: np.ndarray) -> float:
    """Does without BLAS, whose threads would compete with XLA's."""
    return float(np.einsum("i,i", a, b))


def _size(array: Any) -> float:
    """Returns the root mean square of the floats that are finite and no mask."""
    y = _real(array)
    y = y[np.isfinite(y)]
    y = y[~masked(y)]
    return 0.0 if _are_ids(array) or not y.size else float(np.sqrt(_dot(y, y) / y.size))


def _are_ids(array: Any) -> bool:
    """Returns whether it holds booleans or wide integers. Narrow ones are pixels and the like."""
    dtype = np.asarray(array).dtype
    return dtype.kind == "b" or (dtype.kind in "iu" and dtype.itemsize > 2)


def _real(array: Any) -> np.ndarray:
    flat = np.ravel(array)
    is_complex = np.iscomplexobj(flat)
    return flat.astype(np.complex128).view(np.float64) if is_complex else flat.astype(np.float64)


def checked_pcc(value: Any) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and 0 < float(value) <= 1):
        raise _ArgumentError(f"min_pcc={value!r} must be above 0 and at most 1, such as 0.99")
    return float(value)
