"""Finds the elements of a result that a mask has filled in.

A few logits of -1e9 outweigh all others in a correlation, which is then 1 whatever those are.
"""

import numpy as np

_LEAST_NEGATIVE, _LEAST_POSITIVE = 20, 1e3
"""A mask that is added to logits, or that fills a distance, is at least so large."""
_MOST_LEVELS = 4
"""Masks that are added up, such as a causal one and padding, give several."""
_APART, _GULF = 4, 5
"""These are a factor, and a number of octaves."""
_FEWEST_BELOW = 4
"""Any array's smallest few elements may be far from the next."""
_BFLOAT16_STEP = 2.0**-7


def masked(y: np.ndarray) -> np.ndarray:
    """Returns which of these finite numbers are a fill, far from all that varies."""
    is_masked = _beyond_a_gulf(y)
    is_masked[~is_masked] = _far_levels(y[~is_masked])
    is_masked[~is_masked] = _repeated_least(y[~is_masked])
    return is_masked


def _beyond_a_gulf(y: np.ndarray) -> np.ndarray:
    """Returns the large numbers that many empty octaves part from the others, however they vary."""
    if abs(y).max(initial=0) >= _LEAST_POSITIVE:
        octaves, counts = np.unique(np.frexp(y[y != 0])[1], return_counts=True)
        is_gulf = (np.diff(octaves) > _GULF) & (counts.cumsum()[:-1] >= _FEWEST_BELOW)
        for least in 2.0 ** (octaves[1:][is_gulf] - 1.0):
            if 2 * least > _LEAST_POSITIVE:
                return np.asarray(abs(y) >= least)
    return np.zeros(y.shape, bool)


def _far_levels(y: np.ndarray) -> np.ndarray:
    """Returns the tight clusters of large numbers, which may have had logits added to them."""
    found, peeled = np.zeros(y.shape, bool), np.zeros(y.shape, bool)
    widest, rest = 0.0, y
    for _ in range(_MOST_LEVELS):
        level = max(rest.min(initial=0), rest.max(initial=0), key=abs)
        if -_LEAST_NEGATIVE < level < _LEAST_POSITIVE:
            break
        is_near = abs(y - level) <= abs(level) / _APART
        spread = np.ptp(y[is_near & ~peeled])
        widest = max(widest, spread if spread > _BFLOAT16_STEP * abs(level) else 0)
        peeled |= is_near
        if not (rest := y[~peeled]).size:
            break
        if abs(level) >= _APART * abs(rest).max() and widest <= 2 * np.ptp(rest):
            found = peeled.copy()
    return found


def _repeated_least(y: np.ndarray) -> np.ndarray:
    """Returns the least number if it recurs, and is further below the others than they spread."""
    if 1 < np.count_nonzero(is_fill := y == y.min(initial=0)) < y.size:
        fill, rest = y.min(), y[~is_fill]
        if rest.min() - fill > np.ptp(rest) > 0 and -fill > 2 * abs(rest).max():
            return np.asarray(is_fill)
    return np.zeros(y.shape, bool)
