"""What the chip does with a step's logits. It is traced for its cycles alone."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tessella import planning
from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.core._stock import Choice
from tessella.core._tensor import Tensor
from tessella.llm._prefill_plan import power_of_two
from tessella.llm._step import gathered
from tessella.llm.port._kernels import Port
from tessella.llm.port._placing import launched
from tessella.ops.copy._op import Copy
from tessella.ops.sampling._op import Ranking

_WIDEST_SORT = 32768


def sampled(port: Port, logits: jax.Array, variant: str | None) -> Any:
    """Galaxy's port has no argmax, and takes the top k for a greedy token too."""
    with jax.named_scope("sampling"):
        if variant is None:
            return _in_rows(port, logits)
        if variant == "argmax" and not port.deployment.system.is_galaxy:
            return _argmax(port, _in_rows(port, gathered(port, logits)))
        best, ids = (gathered(port, each) for each in _top_k(port, logits[:, 0]))
        return jax.nn.softmax(best), ids


def _argmax(port: Port, rows: jax.Array) -> Any:
    """The kernel alone. A plan would take the logits out of their pages a second time."""
    count = rows.size // rows.shape[-1]
    x, places = Tensor((count, rows.shape[-1]), rows.dtype.name), Tensor((count, 1), "int32")
    op = Ranking.open(port.chip, name="argmax", operands=(x,), result=places)
    return launched(op, lambda x: jax.lax.argmax(x, x.ndim - 1, np.int32), rows)  # also under x64


def _in_rows(port: Port, logits: jax.Array) -> Any:
    """The host and the argmax read rows, and not pages."""
    placing = port.placing
    if not placing.is_tensix:
        return logits
    cores = min(port.chip.num_tiles, ceil_div(logits.shape[-1], PAGE))  # each takes some columns
    shape = cores * ceil_div(len(logits), PAGE) * PAGE, ceil_div(logits.shape[-1], cores)
    x = Tensor(shape, logits.dtype.name)
    op = Copy(name="untilize", operands=(x,), result=x, device=port.chip)
    logits = placing.put(logits, placing.interleaved(logits.shape))
    return launched(dataclasses.replace(op, left_open=(Choice.MEMORY,)), lambda x: x, logits)


def _top_k(port: Port, logits: jax.Array) -> list[jax.Array]:
    """Of each part that one sort can take. The ids travel as the values do."""
    parts = ceil_div(logits.shape[-1], _WIDEST_SORT) if port.placing.is_tensix else 1
    width = ceil_div(logits.shape[-1], parts)
    if port.placing.is_tensix:
        pads = planning.should_pad_sampling_logits_to_power_of_2(port.deployment.name, width, 1)
        width = power_of_two(width) if pads else width
        padding = (0, max(PAGE - len(logits), 0)), (0, parts * width - logits.shape[-1])
        logits = jnp.pad(logits, padding, constant_values=-np.inf) if np.any(padding) else logits
    found = [jax.lax.top_k(each, PAGE) for each in jnp.split(logits, parts, -1)]
    return [jnp.concatenate(each, -1).astype(logits.dtype) for each in zip(*found, strict=True)]
