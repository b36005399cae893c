"""Traces a step from shapes, on an abstract mesh."""

import warnings
from typing import Any

import jax

import tessella as ts
from tessella._frozen import Frozen
from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.errors import ClockError, TileMemoryError
from tessella.llm._decoder import hidden_states
from tessella.llm._kernels import COLUMNS, ROWS
from tessella.llm._step import on_a_mesh, step, step_inputs
from tessella.llm.port._deployment import Deployment
from tessella.llm.port._kernels import Port, on_the_chip
from tessella.llm.port._sampling import sampled
from tessella.profiling._report import Report


class StepShapes(Frozen):
    """`users` rows of `length` tokens, the last of which sees `context` keys."""

    deployment: Deployment
    users: int
    length: int
    context: int
    variant: str | None = None
    """The device's sampling, or None if the logits go to the host."""
    has_head: bool = True


def report_of(priced: StepShapes) -> Report:
    deployment, is_decode = priced.deployment, priced.length == 1
    shapes, formats = deployment.shapes, deployment.formats
    layout = deployment.layout(spreads_residual=deployment.spreads_prefill and not is_decode)
    groups = deployment.user_groups if is_decode else 1
    users, blocks = ceil_div(priced.users, groups) * groups, ceil_div(priced.context, PAGE)
    held = users // groups * deployment.mesh[1] * blocks
    pool = len(shapes.layers), held, shapes.kv_heads, PAGE, shapes.head_size
    pools = (jax.ShapeDtypeStruct(pool, formats.cache_dtype),) * 2
    weights = jax.tree.map(lambda each: each.abstract(formats), layout)

    def run(port: Port, weights: Any, pools: Any, tokens: Any, places: Any) -> Any:
        if not priced.has_head:
            return hidden_states(port, weights, tokens, places, pools)
        logits, pools = step(port, weights, pools, tokens, places)
        return sampled(port, logits, priced.variant), pools

    mesh = jax.sharding.AbstractMesh(
        deployment.mesh, (ROWS, COLUMNS), (jax.sharding.AxisType.Auto,) * 2
    )
    fn = on_the_chip(run, deployment, layout, priced.context, is_decode=is_decode)
    fn = on_a_mesh(fn, mesh, layout, shares_users=groups > 1)
    inputs = step_inputs(users, priced.length, blocks)
    with jax.sharding.use_abstract_mesh(mesh), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the program does not fit")  # the report says so
        try:
            return ts.profile(fn, deployment.system.chip)(weights, pools, *inputs)
        except ClockError as error:
            is_too_large = isinstance(error.__context__, TileMemoryError)
            raise (error.__context__ if is_too_large else None) or error from None
