"""Finds each running sum, product or extreme."""

from collections.abc import Iterator, Mapping

from tessella.core._op import Op
from tessella.core._patterns import description, fusion
from tessella.core._tensor import Tensor
from tessella.core.graph._graph import Graph, Match, Subject
from tessella.ops.scan._op import Scan, ttnn_has


@fusion
def _scans(found: Subject) -> Iterator[Match]:
    for node in found.named("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"):
        (x,), length = node.inputs, node.inputs[0].shape[node.params["axis"]]
        is_as_it_lies = ttnn_has(found.device, node.name)
        rows = Tensor(x.shape if is_as_it_lies else (x.size // max(length, 1), length), x.dtype)
        price = Scan.open(found.device, name=node.name, operands=(rows,), result=rows)
        yield Match(node, [x], [], price)


@description(Scan.kind)
def _described(op: Op, body: Graph) -> Mapping[str, object]:
    """StableHLO has a scan as a window, whose padding says its axis and its direction."""
    windows = (node.params for node in body.nodes if node.name == "reduce_window")
    return next(({"padding": params["padding"]} for params in windows), {})
