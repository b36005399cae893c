"""The stored form of scaling state. Every later release must read each version whole."""

import base64
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tessella.core._arguments import opened
from tessella.errors import _ArgumentError
from tessella.precision._state import with_rooms, without_rooms

FORMAT, VERSION = "tessella.scaling", 1


def state_to_json(state: Any) -> str:
    """Any pytree of arrays, such as `Scaling`s and a `LossScaleState`, with every bit kept."""
    leaves = {path: _encoded(np.asarray(leaf)) for path, leaf in _by_path(state).items()}
    return json.dumps({"format": FORMAT, "version": VERSION, "leaves": leaves})


def state_from_json(text: str | bytes, like: Any) -> Any:
    """The state that `state_to_json` stored. `like` is a fresh one, which gives the structure."""
    leaves = opened(text, FORMAT, VERSION, "scaling state", "state_to_json").get("leaves")
    if not isinstance(leaves, dict):
        raise _ArgumentError("the scaling state is damaged: it has no leaves; save it again")
    wanted = _by_path(like)
    if odd := sorted(wanted.keys() ^ leaves.keys()):
        raise _ArgumentError(
            f"{odd[0]} is in only one of the stored state and `like`; build `like` with the model "
            "and the recipe that were saved"
        )
    arrays = [_decoded(path, leaves[path], jax.typeof(leaf)) for path, leaf in wanted.items()]
    return with_rooms(jax.tree.unflatten(jax.tree.structure(without_rooms(like)), arrays), like)


def _by_path(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(without_rooms(tree))
    return {jax.tree_util.keystr(path): leaf for path, leaf in leaves}


def _encoded(array: np.ndarray) -> dict[str, Any]:
    data = base64.b64encode(array.tobytes()).decode()
    return {"dtype": array.dtype.name, "shape": array.shape, "base64": data}


def _decoded(path: str, stored: Any, like: Any) -> jax.Array:
    try:
        data = base64.b64decode(stored["base64"], validate=True)
        array = np.frombuffer(data, jnp.dtype(stored["dtype"])).reshape(stored["shape"])
    except (ValueError, TypeError, KeyError) as error:
        raise _ArgumentError(f"{path} is damaged ({error!r}); save the state again") from None
    if (array.shape, array.dtype) != (like.shape, like.dtype):
        raise _ArgumentError(
            f"{path} was stored as {array.dtype} of shape {array.shape}, but `like` has "
            f"{like.dtype} of shape {like.shape}; use the recipe that was saved"
        )
    return jnp.asarray(array)
