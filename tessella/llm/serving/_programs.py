"""The JAX programs that an executor compiles: a step over the paged cache, and a sampler."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tessella.errors import _ArgumentError
from tessella.llm._attention import attend_in_pages
from tessella.llm._model import Model, hidden_states, logits_of
from tessella.llm.serving._sampling import sample, settings_of
from tessella.planning import compute_padded_vocab_size

_AXIS = "chips"
_SPLIT_AXES = {"qkv": 2, "gate": 2, "up": 2, "out": 1, "down": 1}
_SPLIT_AXES |= {"qkv bias": 1, "gate bias": 1, "up bias": 1}
POOL_SPEC = PartitionSpec(None, None, _AXIS)


def step_inputs(
    size: int,
    length: int,
    width: int,
    rows: Sequence[tuple[Sequence[int], int, Sequence[int]]] = (),
) -> tuple[np.ndarray, ...]:
    """Pads each row's new tokens, first position and blocks to a program's fixed shapes."""
    tokens, table = np.zeros((size, length), np.int32), np.full((size, width), -1, np.int32)
    starts, ends = np.zeros((2, size), np.int32)
    for i, (ids, start, blocks) in enumerate(rows):
        tokens[i, : len(ids)], table[i, : len(blocks)] = ids, blocks
        starts[i], ends[i] = start, start + len(ids)
    return tokens, starts, ends, table


@functools.partial(jax.jit, static_argnames=("stored", "ops", "mesh"), donate_argnames="pools")
def step(
    model: Model, pools: Any, inputs: Any, *, stored: str, ops: ModuleType, mesh: Mesh | None
) -> Any:
    """The logits of each row's last real token, and the pools."""

    def on_a_chip(model: Model, pools: Any, inputs: Any) -> Any:
        tokens, starts, ends, table = inputs
        positions = starts[:, None] + np.arange(tokens.shape[1], dtype=np.int32)[None]
        attend = attend_in_pages(table, positions, ends, stored)
        add_chips = (lambda x: jax.lax.psum(x, _AXIS)) if mesh else (lambda x: x)
        y, pools = hidden_states(model, tokens, positions, attend, pools, ops, add_chips)
        logits = logits_of(model, y[np.arange(len(y)), jnp.maximum(ends - starts - 1, 0)])
        return jax.lax.all_gather(logits, _AXIS, axis=1, tiled=True) if mesh else logits, pools

    if mesh is None:
        return on_a_chip(model, pools, inputs)
    whole = PartitionSpec()
    return jax.shard_map(
        on_a_chip,
        mesh=mesh,
        in_specs=(_specs(model), POOL_SPEC, whole),
        out_specs=(whole, POOL_SPEC),
        check_vma=False,
    )(model, pools, inputs)


def compile_sampler(model: Model, variant: str, rows: int) -> Any:
    logits = jax.ShapeDtypeStruct((rows, model._weights["head"].shape[-1]), np.float32)
    inputs = logits, np.zeros(rows, np.int32), settings_of([], rows)
    return _sample.lower(variant, model._architecture.vocabulary, *inputs).compile()


_sample = jax.jit(sample, static_argnums=(0, 1))


def within(mesh: Mesh | None) -> Any:
    """A context in which the caller's own `jax.set_mesh` does not apply."""
    return contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh)


def split_over(model: Model, mesh: Mesh) -> tuple[Model, Mesh]:
    """Each chip gets some heads, a part of the MLP, and whole pages of the vocabulary."""
    shapes, line = model._architecture, Mesh(mesh.devices.ravel(), (_AXIS,))
    if shapes.kv_heads % line.size or shapes.hidden % line.size:
        raise _ArgumentError(
            f"{shapes.kv_heads} key-value heads and an MLP of {shapes.hidden} cannot be split over "
            f"{line.size} chips; use a mesh whose size divides both"
        )
    head = model._weights["head"]
    padding = compute_padded_vocab_size(shapes.vocabulary, line.size) - head.shape[-1]
    weights = model._weights | {"head": np.pad(head, [(0, 0), (0, padding)])}
    model = dataclasses.replace(model, _weights=weights)
    return jax.device_put(
        model, jax.tree.map(lambda s: NamedSharding(line, s), _specs(model))
    ), line


def _specs(model: Model) -> Model:
    specs = jax.tree.map(lambda _: PartitionSpec(), model._weights)
    for name in specs["layers"].keys() & _SPLIT_AXES.keys():
        specs["layers"][name] = PartitionSpec(*[None] * _SPLIT_AXES[name], _AXIS)
    return dataclasses.replace(model, _weights=specs | {"head": PartitionSpec(None, _AXIS)})
