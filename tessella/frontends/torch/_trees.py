"""Converts the containers of a module's inputs and results to JAX's pytrees, and back."""

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any


def plain(tree: Any) -> Any:
    """Returns it with a dict for each mapping or dataclass, and without Transformers' caches."""
    if isinstance(tree, Mapping):
        return {key: plain(value) for key, value in tree.items() if not is_cache(value)}
    if isinstance(tree, tuple | list):
        return _same_kind(tree, [None if is_cache(each) else plain(each) for each in tree])
    if _is_record(tree):
        return plain({field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)})
    return tree


def like(tree: Any, example: Any) -> Any:
    """Returns a plain tree in the example's classes, and with its order of keys.

    JAX sorts a dict's keys, and a module may go through them in order.
    """
    if isinstance(tree, dict) and (isinstance(example, Mapping) or _is_record(example)):
        own = example if isinstance(example, Mapping) else vars(example)
        keys = dict.fromkeys([*(key for key in own if key in tree), *tree])
        items = {key: like(tree[key], own.get(key)) for key in keys}
        if _is_record(example):
            return type(example)(**items)
        return type(example)(items) if hasattr(example, "data") else items  # as a BatchEncoding
    are_sequences = isinstance(tree, tuple | list) and isinstance(example, tuple | list)
    if are_sequences and len(tree) == len(example):
        return _same_kind(tree, list(map(like, tree, example)))
    return tree


def is_cache(value: Any) -> bool:
    caches = sys.modules.get("transformers.cache_utils")
    return caches is not None and isinstance(value, caches.Cache)


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _same_kind(sequence: Any, items: list[Any]) -> Any:
    if hasattr(sequence, "_fields"):
        return type(sequence)(*items)
    return items if isinstance(sequence, list) else tuple(items)
