"""Has torch work out the ops that read neither an input nor a weight.

Positions, masks and tables then have torch's own values. That matters where a float is cut to an
integer, as T5's buckets are, and it shows which gathers are only slices.
"""

import collections
import hashlib
import operator
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from tessella.frontends.torch._arrays import narrowed, to_numpy

_MOST_ELEMENTS = 2**22
"""A larger constant, such as a long causal mask, is left to JAX, which need not store it."""


class Constant(NamedTuple):
    elements: np.ndarray
    """They have a length of 1 along each axis over which they do not change."""
    shape: tuple[int, ...]


def folded(
    nodes: Sequence[Any], given: Mapping[Any, Any], results: Collection[Any]
) -> dict[Any, Any]:
    """Returns a key for each constant node, with its tensor if anything else reads it."""
    tensors = {node: given[node].detach().cpu() for node in nodes if node in given}
    readers = collections.Counter([*(x for node in nodes for x in node.all_input_nodes), *results])
    for node in nodes:
        if node.op == "call_function" and _can_fold(node, tensors):
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), tensors.__getitem__)
            tensors[node] = node.target(*args, **kwargs)
            for x in node.all_input_nodes:
                readers[x] -= 1
                if not readers[x]:
                    tensors[x] = None
    return tensors


def _can_fold(node: Any, tensors: Collection[Any]) -> bool:
    if not all(x in tensors for x in node.all_input_nodes):
        return False
    if node.target is operator.getitem:
        return True
    if not isinstance(node.target, torch._ops.OpOverload):
        return False
    made = node.meta.get("val")
    sizes = [
        getattr(x, "numel", str)() for x in (made if isinstance(made, tuple | list) else [made])
    ]
    is_small = all(isinstance(size, int) and size <= _MOST_ELEMENTS for size in sizes)
    is_random = torch.Tag.nondeterministic_seeded in node.target.tags
    return is_small and not is_random and "empty" not in node.target.name()


class Constants:
    """Converts tensors. Equal ones share their elements, so that layers share a mask."""

    def __init__(self) -> None:
        self._stored: dict[Hashable, np.ndarray] = {}

    def of(self, tensor: torch.Tensor, what: str) -> Constant:
        elements = narrowed(to_numpy(_unbroadcast(tensor)), what)
        bits = elements[..., None].view(np.uint8)
        for axis in range(elements.ndim):
            first = (*[slice(None)] * axis, slice(1))
            if (bits == bits[first]).all():
                elements, bits = elements[first], bits[first]
        elements = elements.reshape(() if elements.size == 1 else elements.shape).copy()
        key = elements.dtype, elements.shape, hashlib.sha256(elements.tobytes()).digest()
        return Constant(self._stored.setdefault(key, elements), tuple(tensor.shape))


def _unbroadcast(tensor: torch.Tensor) -> torch.Tensor:
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
