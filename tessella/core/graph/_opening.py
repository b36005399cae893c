"""Shows the matchers the inside of small functions that a jaxpr calls, such as `jax.nn.relu`.

Such a call has a derivative rule of its own or is rematerialised, so it is not inlined. A match
takes it whole or not at all, and keeps its equation.
"""

from collections.abc import Iterator

from tessella.core._scope import settings_of
from tessella.core.graph._graph import Graph, GraphNode, Match, Value
from tessella.core.graph._vocabulary import ELEMENTWISE, RESHAPES, RETURNED, SAME

_TERMWISE_OR_REDUCING = {*ELEMENTWISE, *RESHAPES, *SAME, "integer_pow", "reduce", "pvary"}


class Opened:
    """A graph's nodes, with the inside of each small call before the call, which is `RETURNED`."""

    def __init__(self, graph: Graph) -> None:
        self.callers: dict[GraphNode, GraphNode] = {}
        """The graph's own node for each that came out of a call."""
        self.nodes: list[GraphNode] = []
        self._inside: set[Value] = set()
        for node in graph.nodes:
            if _is_small_call(node):
                self._inside.update(x for body in node.regions[0].nested() for x in body.constants)
                self.callers |= dict.fromkeys(inside := list(_opened(node)), node)
                self._inside.update(x for each in inside for x in each.outputs)
                self.nodes += inside
            self.nodes.append(node)

    def takes_whole_calls(self, match: Match) -> bool:
        """Returns whether the match starts and ends outside all calls."""
        return self._inside.isdisjoint((*match.inputs, *match.shown, *match.last.outputs))


def _is_small_call(node: GraphNode) -> bool:
    if node.name != "call" or len(node.regions) != 1 or len(node.outputs) != 1:
        return False
    (body,) = node.regions
    if settings_of(node.params.get("name", "")) or len(body.arguments) != len(node.inputs):
        return False
    return all(each.name in _TERMWISE_OR_REDUCING or _is_small_call(each) for each in body.nodes)


def _opened(call: GraphNode) -> Iterator[GraphNode]:
    (body,) = call.regions
    given = dict(zip(body.arguments, call.inputs, strict=True))
    for node in body.nodes:
        node.inputs = [given.get(x, x) for x in node.inputs]
        if node.name == "call":
            yield from _opened(node)
        yield node
    call.name, call.inputs, call.regions = RETURNED, [given.get(x, x) for x in body.results], []
