"""The baseline: one launch for each operation of a kernel."""

import dataclasses

from tessella.kernels._job import Job, Result, as_operand
from tessella.kernels._layout import Operand
from tessella.numerics._expression import Node, ancestry, operand


def unfuse(job: Job) -> list[Job]:
    """Intermediates go through DRAM on Tensix. An IPU has none, and leaves them on the tile."""
    nodes = ancestry(result.node for result in job.results)
    # Rounding is part of storing a value, not a launch of its own.
    merged = {node.arguments[0] for node in nodes if node.operation == "round"}
    steps = [n for n in nodes if n.operation not in ("input", "constant") and n not in merged]
    last_use = {a: i for i, step in enumerate(steps) for a in _stored_arguments(step)}

    stored = {node: node for node in nodes if node.operation in ("input", "constant")}
    temporaries: dict[Node, Operand] = {}
    jobs = []
    for i, step in enumerate(steps):
        node = _reading(stored, step)
        outputs = [result.operand for result in job.results if result.node is step]
        if step in last_use:
            exact = next((output for output in outputs if output.dtype == step.dtype), None)
            stored[step] = operand(exact.name if exact else f"step {i}", step.extent, step.dtype)
            if exact is None:
                temporaries[step] = as_operand(stored[step])
                outputs.append(temporaries[step])
        live = [temporary for n, temporary in temporaries.items() if last_use[n] >= i]
        on_tile = {temporary.name for temporary in live if job.device.family == "ipu"}
        results = tuple(Result(output, node) for output in outputs)
        jobs.append(
            Job(job.layout, job.device, results, (*job.live, *live), job.resident | on_tile)
        )
    return jobs


def _stored_arguments(step: Node) -> tuple[Node, ...]:
    return step.arguments[0].arguments if step.operation == "round" else step.arguments


def _reading(stored: dict[Node, Node], step: Node) -> Node:
    """`step`, with its arguments read from memory."""
    arguments = tuple(stored.get(a) or _reading(stored, a) for a in step.arguments)
    return dataclasses.replace(step, arguments=arguments)
