"""Writes a value of a fused kernel's body as a formula, for a printed plan."""

from collections.abc import Mapping

import numpy as np

from tessella.core.graph._algebra import VIEWS, narrow_shape
from tessella.core.graph._graph import Graph, Value

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|"}
_SIGNS |= {"LT": "<", "LE": "<=", "GT": ">", "GE": ">=", "EQ": "==", "NE": "!="}
_DEEPEST = 8


def formula(value: Value, body: Graph, names: Mapping[Value, str] | None = None) -> str:
    """Returns the formula. The kernel's operands are $0, $1 and so on, and a view is its shape."""
    known = {x: f"${place}" for place, x in enumerate(body.arguments)} | dict(names or {})

    def written(x: Value, depth: int) -> str:
        if x in known or (node := x.producer) is None:
            return known.get(x, "...")
        if x.scalar is not None:
            return number(x.scalar)
        if node.name in VIEWS:
            source, extent = node.inputs[0], without_leading_ones(narrow_shape(x))
            while source not in known and source.producer and source.producer.name in VIEWS:
                source = source.producer.inputs[0]
            is_reshaped = source in body.arguments and extent != without_leading_ones(source.shape)
            return written(source, depth) + (str(list(extent)) if is_reshaped else "")
        if depth == _DEEPEST:
            return "..."
        operands = [written(each, depth + 1) for each in node.inputs]
        if sign := _SIGNS.get(node.params.get("direction", node.name)):
            text = f" {sign} ".join(operands)
            return f"({text})" if depth else text
        if node.name == "slice":
            ends = zip(node.params["start_indices"], node.params["limit_indices"], strict=True)
            cuts = [
                f"{a}:{b}"
                for (a, b), n in zip(ends, node.inputs[0].shape, strict=True)
                if b - a < n
            ]
            return f"{operands[0]}[..., {', '.join(cuts)}]"
        if node.name == "iota":
            operands = [str(node.params["dimension"] - len(x.shape))]
        return f"{node.name}({', '.join(operands)})"

    return written(value, 0)


def number(value: float) -> str:
    """Returns a number with as many digits as tell two float32 numbers apart."""
    return str(int(value)) if abs(value) < 2**53 and value == int(value) else str(np.float32(value))


def without_leading_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return without_leading_ones(shape[1:]) if shape[:1] == (1,) else shape
