"""The JAX programs that an executor compiles: a step over the paged cache, and a sampler."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from tessella._frozen import Frozen
from tessella.chips._systems import System
from tessella.errors import _ArgumentError
from tessella.llm._attention import Places
from tessella.llm._kernels import COLUMNS, ROWS, DecoderKernels
from tessella.llm._layout import Weight, weight_layout
from tessella.llm._model import Model
from tessella.llm._step import gathered, on_a_mesh, step
from tessella.llm.architectures._description import Architecture
from tessella.llm.port._deployment import Deployment
from tessella.llm.port._kernels import on_the_chip
from tessella.llm.serving._sampling import sample, settings_of
from tessella.planning import compute_padded_vocab_size


class StepArithmetic(Frozen):
    """What a step's values depend on."""

    deployment: Deployment
    """On the chips that JAX has a device for."""
    values: str
    ops: ModuleType
    mesh: Mesh | None

    @classmethod
    def of(
        cls, deployment: Deployment, values: str, ops: Any, mesh: Mesh | None
    ) -> "StepArithmetic":
        system = System(deployment.system.chip, mesh.size if mesh else 1)
        own = dataclasses.replace(deployment, system=system, name="", dram_readers=1)
        return cls(own, values, ops, mesh)

    def run(
        self, fn: Callable[..., Any], model: Model, pools: Any, tokens: Any, places: Any
    ) -> Any:
        """`fn` is like `step`."""
        deployment, shapes = self.deployment, self.deployment.shapes
        layout = _layout(shapes, deployment.system.chips)
        if self.values == "chip":
            context = places.table.shape[1] * pools[0].shape[3]
            fn = on_the_chip(fn, deployment, layout, context, is_decode=tokens.shape[1] == 1)
        else:
            fn = functools.partial(
                fn, DecoderKernels(shapes, deployment.formats, self.ops, deployment.mesh)
            )
        fn = on_a_mesh(fn, self.mesh, layout, shares_users=False) if self.mesh else fn
        return fn(model._weights, pools, tokens, places)


@functools.partial(jax.jit, static_argnames="arithmetic", donate_argnames="pools")
def last_logits(
    model: Model, pools: Any, inputs: tuple[Any, Places], arithmetic: StepArithmetic
) -> Any:
    """Of each row's last real token, and the pools."""

    def whole(kernels: DecoderKernels, *given: Any) -> Any:
        logits, pools = step(kernels, *given)
        return gathered(kernels, logits), pools

    logits, pools = arithmetic.run(whole, model, pools, *inputs)
    return logits[:, 0].astype(np.float32), pools


def compile_sampler(model: Model, variant: str, rows: int) -> Any:
    logits = jax.ShapeDtypeStruct((rows, model._weights["head"].shape[-1]), np.float32)
    inputs = logits, np.zeros(rows, np.int32), settings_of([], rows)
    return _sample.lower(variant, model._architecture.vocabulary, *inputs).compile()


_sample = jax.jit(sample, static_argnums=(0, 1))


def within(mesh: Mesh | None) -> Any:
    """A context in which the caller's own `jax.set_mesh` does not apply."""
    return contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh)


def split_over(model: Model, mesh: Mesh, values: str) -> tuple[Model, Mesh]:
    """Each chip gets some heads, a part of the MLP, and whole pages of the vocabulary."""
    shapes, line = model._architecture, Mesh(mesh.devices.reshape(-1, 1), (ROWS, COLUMNS))
    sizes = [("key-value heads", shapes.kv_heads), *(("MLP", x.hidden) for x in shapes.layers)]
    sizes += [("width", shapes.width)] * (values == "chip")
    for name, size in (each for each in sizes if each[1] % line.size):
        raise _ArgumentError(
            f"the model's {name}, {size}, cannot be split over {line.size} chips; use a "
            "mesh whose size divides that"
        )

    def placed(array: Any, weight: Weight) -> jax.Array:
        if weight.name == "head":
            array = np.pad(array, [(0, 0), (0, weight.shape[-1] - array.shape[-1])])
        elif weight.name == "qkv":
            array = _by_chip(np.asarray(array), shapes, line.size)
        return jax.device_put(array, NamedSharding(line, weight.spec))  # type: ignore[no-any-return]

    weights = jax.tree.map(placed, model._weights, _layout(shapes, line.size))
    return dataclasses.replace(model, _weights=weights), line


def _layout(shapes: Architecture, chips: int) -> Any:
    return weight_layout(shapes, compute_padded_vocab_size(shapes.vocabulary, chips), chips)


def _by_chip(qkv: np.ndarray, shapes: Architecture, chips: int) -> np.ndarray:
    """Each chip's queries, keys and values, side by side."""
    ends = np.cumsum([shapes.heads, shapes.kv_heads]) * shapes.head_size
    parts = [each.reshape(*qkv.shape[:-1], chips, -1) for each in np.split(qkv, ends, -1)]
    return np.concatenate(parts, -1).reshape(qkv.shape)
