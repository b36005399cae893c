"""Finds the arithmetic of random draws and of angles, which means nothing once it is rounded.

A port draws with a kernel of its own, and looks sines up in a table. So those nodes keep XLA's
values, wherever the loops, branches and calls around them begin and end.
"""

from collections.abc import Sequence

from tessella.core.exact._held import Held
from tessella.core.graph._flow import Flow
from tessella.core.graph._graph import Graph, GraphNode, Value
from tessella.core.graph._passes import matrix_sizes
from tessella.core.graph._vocabulary import COPIES, ELEMENTWISE, RESHAPES, SAME

_TERMWISE = frozenset(
    (
        *(*ELEMENTWISE, *RESHAPES, *SAME, *COPIES, "bitcast_convert_type", "integer_pow"),
        *("pvary", "gather", "cumsum", "elementwise", "located"),
    )
)


class TooFine:
    """Holds the values that are drawn and those that are angles, in the graph and its bodies."""

    def __init__(self, graph: Graph, given: Sequence[Held], wanted: Sequence[Held]) -> None:
        """`given` describes the graph's arguments, and `wanted` its results, if any are angles."""
        nodes = [node for body in graph.nested() for node in body.nodes]
        draws = [x for node in filter(_draws, nodes) for x in node.outputs]
        draws += (x for x, held in zip(graph.arguments, given, strict=True) if held.is_drawn)
        angles = [x for node in filter(_turns, nodes) for x in node.inputs]
        angles += (x for x, held in zip(graph.results, wanted, strict=False) if held.is_angle)
        self.drawn, self.angles = set[Value](), set[Value]()
        if draws or angles:
            flow = Flow(graph)
            self.drawn = _drawn(graph, flow, draws)
            others = (x for x, held in zip(graph.results, wanted, strict=False) if held.is_angle)
            self.angles = _angles(graph, flow, angles, set(graph.results) - set(others))

    def __contains__(self, node: GraphNode) -> bool:
        is_fine = (x in self.drawn or x in self.angles for x in node.outputs)
        return _turns(node) or (_is_termwise(node) and all(is_fine))


def _drawn(graph: Graph, flow: Flow, draws: list[Value]) -> set[Value]:
    """Returns what is made of draws, and of no other array than constants."""
    others = (x for x in _sources(graph, flow) if x not in draws)

    def spreads(node: GraphNode) -> bool:
        return _is_termwise(node) and node.outputs[0].size != 1

    return flow.after(draws, _is_termwise) - flow.after(others, spreads)


def _angles(graph: Graph, flow: Flow, angles: list[Value], results: set[Value]) -> set[Value]:
    """Returns what leads to a sine, and either to nothing else or only from positions."""

    def passes(node: GraphNode) -> bool:
        return _is_termwise(node) and not _turns(node)

    read = (x for node in flow.nodes if not _is_termwise(node) for x in node.inputs)
    data = (x for x in _sources(graph, flow) if "float" in x.dtype and not x.is_weight)
    shared = flow.before([*results, *read], passes) & flow.after(data, _is_termwise)
    return flow.before(angles, passes) - shared


def _sources(graph: Graph, flow: Flow) -> list[Value]:
    """Returns the arrays that termwise arithmetic starts from, but for constants."""
    made = (x for node in flow.nodes if not _is_termwise(node) for x in node.outputs)
    arrays = (*graph.arguments, *graph.constants, *made)
    return [x for x in arrays if x.size != 1 and not x.is_constant]


def _draws(node: GraphNode) -> bool:
    return _name(node) in ("random", "random_bits")


def _turns(node: GraphNode) -> bool:
    """Returns whether it takes a sine, as a complex exponential does too."""
    is_complex = node.name == "exp" and "complex" in node.outputs[0].dtype
    return is_complex or node.name in ("sine", "cosine")


def _is_termwise(node: GraphNode) -> bool:
    if node.name == "dot_general":
        return matrix_sizes(node)[2] == 1
    return (node.name in _TERMWISE or _name(node) == "cumsum") and not _draws(node)


def _name(node: GraphNode) -> str | None:
    """Returns the name of its kernel if it has been bound to one, and else its own."""
    return getattr(getattr(node.params.get("op"), "price", node), "name", None)
