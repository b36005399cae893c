"""Steers what XLA's CPU backend fuses, and what it shares between threads.

Waking a thread takes as long as a pass over some 100,000 elements, and XLA does not weigh that.
"""

from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def _hidden_zero() -> jax.Array:
    hidden: jax.Array = lax.optimization_barrier(np.int32(0))
    return hidden


def hidden_one() -> jax.Array:
    """A factor that LLVM cannot see from a branch or a loop, if it is made outside them.

    In `total + a * b * one`, the FMA takes the exact `* one`, so `a * b` still rounds on its own.
    That is two instructions fewer than a seal.
    """
    return (1 - _hidden_zero()).astype(np.float32)


def apart(compute: Callable[[], jax.Array], like: jax.Array) -> jax.Array:
    """`compute()`, in a branch that is always taken, so that nothing fuses into it or out of it.

    The bits rest on that: a user's product next to it would contract into an FMA.

    Args:
        like: has the result's type, and is never computed.
    """
    result: jax.Array = lax.switch(_hidden_zero(), [compute, lambda: jnp.zeros_like(like)])
    return result


def visible_work() -> jax.Array:
    """JAX runs a program of under 1000 operations in the caller, and counts none in an FFI call."""
    return lax.iota(np.int32, 2048) * _hidden_zero()


def most_varying(arrays: Iterable[jax.Array]) -> jax.Array:
    """In a `shard_map`, the one whose type a value computed from them all has."""
    return max(arrays, key=lambda array: len(jax.typeof(array).manual_axis_type.varying))


def on_one_thread(
    update: Callable[[jax.Array], jax.Array], array: jax.Array, axis: int, size: int
) -> jax.Array:
    """Updates the first `size` along `axis`, which is longer. XLA never splits work in place."""
    start = _hidden_zero()
    part = lax.dynamic_slice_in_dim(array, start, size, axis, allow_negative_indices=False)
    return lax.dynamic_update_slice_in_dim(
        array, update(part), start, axis, allow_negative_indices=False
    )


def on_all_threads(counter: jax.Array) -> jax.Array:
    """A loop's counter. JAX 0.12 runs a loop on one thread unless it holds, say, a sort."""
    last = jnp.full_like(counter, jnp.iinfo(counter.dtype).max)
    return lax.sort(jnp.stack([counter, last]))[0]
