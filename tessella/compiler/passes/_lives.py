"""Says which values of a body are still needed when a node would change their memory in place."""

import math

from tessella.compiler.passes._views import SAME_VALUES
from tessella.core.graph._graph import Graph, GraphNode, Value

_WHOLE_VIEWS = ("reshape", "cast", "broadcast_in_dim", *SAME_VALUES)
_SLICES = ("slice", "dynamic_slice")
_UPDATES = ("dynamic_update_slice", "scatter")


class Lives:
    """Places count the body's nodes. A view of a whole array stands for that array."""

    def __init__(self, body: Graph) -> None:
        own = (*body.arguments, *(y for node in body.nodes for y in node.outputs))
        self._last = dict.fromkeys(own, -1)
        self._places = {node: place for place, node in enumerate(body.nodes)}
        self._updates: dict[Value, list[int]] = {}
        for place, node in enumerate(body.nodes):
            self._last.update({_whole(x): place for x in node.reads() if _whole(x) in self._last})
            targets = node.inputs if node.name == "while" else node.inputs[:1]
            for x in targets if node.name in (*_UPDATES, "while") else ():
                self._updates.setdefault(_whole(x), []).append(place)
        returned = (_whole(x) for x in body.results)
        self._last.update({x: len(body.nodes) for x in returned if x in self._last})

    def outlasts(self, value: Value, place: int) -> bool:
        """Returns whether it is read after that place. One from outside the body always is."""
        return self._last.get(_whole(value), math.inf) > place

    def is_overwritten(self, node: GraphNode) -> bool:
        """Returns whether the node takes a slice, which is read after its array has changed."""
        updates = self._updates.get(_whole(node.inputs[0]), ()) if node.name in _SLICES else ()
        later = (place for place in updates if place > self._places[node])
        return any(self.outlasts(node.outputs[0], place) for place in later)


def _whole(value: Value) -> Value:
    while (node := value.producer) and node.name in _WHOLE_VIEWS:
        value = node.inputs[node.outputs.index(value)]
    return value
