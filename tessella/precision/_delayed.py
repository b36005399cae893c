"""Delayed scaling, as state with a pure init and update."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tessella.errors import _ArgumentError
from tessella.numerics._quantize import scale_for
from tessella.precision import _amaxes
from tessella.precision._config import ROLES, MixedPrecisionConfig, checked_config
from tessella.precision._state import DelayedState


class Scaling(NamedTuple):
    """Of one matmul. In its gradient, each `scale` is the amax, summed over the state's uses."""

    input: DelayedState
    weight: DelayedState
    gradient: DelayedState


def init_scaling(config: MixedPrecisionConfig) -> Scaling | None:
    """The state of one matmul. None, an empty pytree, unless the recipe's scaling is delayed."""
    if not checked_config(config)._is_delayed:
        return None
    length = config.fp8_amax_history_len
    return Scaling(*(DelayedState(jnp.ones((), "f"), jnp.zeros(length, "f")) for _ in ROLES))


def update_scaling(
    config: MixedPrecisionConfig, scaling: Any, amaxes: Any, *, skip: Any = False
) -> Any:
    """The state for the next step.

    Args:
        scaling: any pytree of `Scaling`s. Axes in front, as for a `scan` over layers, are kept.
        amaxes: the loss's gradient with respect to `scaling`. A number for each role will do. Of
            several uses, as over microbatches, the largest amax counts.
        skip: keeps the state as it is. Pass `LossScaleState.skipped`, since under "max" one
            infinity would freeze a scale for a whole window.
    """
    checked_config(config)

    def of_matmul(state: Any, seen: Any) -> Scaling:
        if not isinstance(state, Scaling):
            raise _ArgumentError(
                f"scaling holds {type(state).__name__}; build it with init_scaling"
            )
        states = (_updated(config, *each) for each in zip(ROLES, state, seen, strict=True))
        kept: Scaling = jax.tree.map(lambda *both: jnp.where(skip, *both), state, Scaling(*states))
        return kept

    return jax.tree.map(of_matmul, scaling, amaxes, is_leaf=lambda x: isinstance(x, Scaling))


def _updated(
    config: MixedPrecisionConfig, role: str, state: DelayedState, seen: Any
) -> DelayedState:
    quantizer, length = config.quantizer(role), state.amax_history.shape[-1]
    if not (quantizer and config._is_delayed) or length != config.fp8_amax_history_len:
        raise _ArgumentError(
            f"the state has a history of {length}, and the recipe is {config.fp8_recipe} with "
            f"{config.fp8_amax_history_len}; use the config that it was made with"
        )
    if isinstance(seen, DelayedState):
        total, sketch = (jnp.asarray(each, jnp.float32) for each in seen)
        amax = _amaxes.largest(total, sketch, seen._room)
    else:
        amax = jnp.asarray(seen, jnp.float32)
    history = state.amax_history.at[..., 0].set(abs(amax))
    bits = history.view(jnp.int32)  # which keep a denormal
    largest = jnp.where(jnp.isnan(history), 0, bits).max(-1).view(jnp.float32)
    chosen = largest if config.fp8_amax_compute_algo == "max" else history[..., 0]
    scale = scale_for(chosen, quantizer.dtype, state.scale, margin=config.fp8_margin)
    rolled = jnp.roll(history, -1, -1).at[..., 0].set(0)
    is_unused = bits[..., 0] == 0  # as an expert that no token chose, which keeps its window
    return state._holding(
        jnp.where(is_unused, state.scale, scale),
        jnp.where(is_unused[..., None], state.amax_history, rolled),
    )
