"""The state of delayed scaling, as a pytree.

A gradient has the shape of its state, and a short history has too few floats to carry the largest
of many amaxes. Such a state has a further leaf, its *room*, which only its gradient uses.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from tessella.core._arrays import ARRAY_TYPES

_LONG_HISTORY = 1024
"""From this length on, as in the presets, a history needs no room."""
_ROOM = 4096
_KEYS = jax.tree_util.GetAttrKey("scale"), jax.tree_util.GetAttrKey("amax_history")


class _Fields(NamedTuple):
    scale: jax.Array
    amax_history: jax.Array


class _ShortHistory(NamedTuple):
    """It is one child, so that a prefix such as `DelayedState(P(), P())` fits any state."""

    history: Any
    room: Any


jax.export.register_namedtuple_serialization(_ShortHistory, serialized_name="tessella.ShortHistory")


class DelayedState(_Fields):
    """The state of one tensor. The newest amax is last, and the first place is free for the next.

    With a history of under 1024 it has a third, private leaf, so combine its gradients with
    `jax.tree.map`, and not field by field.
    """

    _history: Any
    """The second child: `amax_history` itself, or a `_ShortHistory`."""

    def __new__(cls, scale: jax.Array, amax_history: jax.Array) -> Self:
        return cls._of_children(scale, _with_room(amax_history))

    @classmethod
    def _make(cls, iterable: Iterable[Any]) -> Self:  # type: ignore[override]
        return cls(*iterable)

    def _replace(self, /, **fields: Any) -> Self:
        scale, history = _Fields(*self)._replace(**fields)
        make = self._holding if history is self.amax_history else type(self)
        return make(scale, history)

    @classmethod
    def _of_children(cls, scale: Any, history: Any) -> Self:
        values = history.history if isinstance(history, _ShortHistory) else history
        state = tuple.__new__(cls, (scale, values))
        state._history = history
        return state

    @property
    def _room(self) -> Any:
        return self._history.room if isinstance(self._history, _ShortHistory) else None

    def _holding(self, scale: Any, history: Any) -> Self:
        """Returns a state with these fields, and with this one's room."""
        if isinstance(self._history, _ShortHistory):
            history = self._history._replace(history=history)
        return self._of_children(scale, history)


jax.tree_util.register_pytree_with_keys(
    DelayedState,
    lambda state: (tuple(zip(_KEYS, (state.scale, state._history), strict=True)), None),
    lambda _, children: DelayedState._of_children(*children),
)


def _with_room(history: Any) -> Any:
    is_array = isinstance(history, ARRAY_TYPES) and history.ndim > 0
    if not is_array or history.shape[-1] >= _LONG_HISTORY:
        return history
    shape = (*history.shape[:-1], _ROOM)
    if isinstance(history, jax.ShapeDtypeStruct):
        return _ShortHistory(history, history.update(shape=shape))
    # Made from the history, it is sharded as that is, and varies over the same mesh axes.
    zeros = jnp.zeros_like(history, jnp.float32).sum(-1, keepdims=True)
    return _ShortHistory(history, jnp.broadcast_to(zeros, shape))


def _is_state(node: Any) -> bool:
    return isinstance(node, DelayedState)


def without_rooms(tree: Any) -> Any:
    """Returns the tree with a plain named tuple for each `DelayedState`."""
    return jax.tree.map(lambda x: _Fields(*x) if _is_state(x) else x, tree, is_leaf=_is_state)


def with_rooms(tree: Any, like: Any) -> Any:
    """Undoes `without_rooms`. The result has the structure of `like`, and empty rooms."""

    def restored(node: Any, stored: Any) -> Any:
        return jax.tree.map(jnp.zeros_like, node)._holding(*stored) if _is_state(node) else stored

    return jax.tree.map(restored, like, tree, is_leaf=_is_state)
