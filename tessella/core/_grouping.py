"""Lets kernels take over their followers, by the one rule that both stages of the compiler use."""

from collections.abc import Callable, Iterator, Mapping

from tessella.core._patterns import groupings
from tessella.core.exact._grouped import Bias, ScaledWeights, bias_places, scaling_places
from tessella.core.graph._graph import Graph, GraphNode, Subject, Value
from tessella.core.graph._groups import Group
from tessella.core.graph._rewriting import Rewriter, like


def groups_in(found: Subject, takes_a_kernel: Callable[[GraphNode], bool]) -> Iterator[Group]:
    """Yields them in order. Of two that overlap, the one that starts first is taken."""
    taken: set[GraphNode] = set()
    for node in found.named(*groupings):
        if node not in taken and takes_a_kernel(node):
            group = groupings[node.name](node, found)
            if group and taken.isdisjoint(group.nodes):
                taken.update(group.nodes)
                yield group


def with_groups(graph: Graph, groups: list[Group], *, is_lowered: bool) -> Graph:
    """Returns the graph with one node for each group, and with the views that it needs."""
    return _Grouper(graph, groups, is_lowered).graph(graph)


class _Grouper(Rewriter):
    def __init__(self, graph: Graph, groups: list[Group], is_lowered: bool) -> None:
        super().__init__(enters_bodies=is_lowered)
        self._groups = {node: group for group in groups for node in group.nodes}
        self._arguments = set(graph.arguments)

    def visit(self, node: GraphNode) -> None:
        if node not in self._groups:
            self.keep(node)
        elif node is (group := self._groups[node]).nodes[-1]:
            self._write(group)

    def _write(self, group: Group) -> None:
        first, count = group.nodes[0], len(group.before)
        operands = [self._operand(group, place) for place in range(count)]
        rows = [self.read(each) for each in group.inputs[count:]]
        if places := scaling_places(group.rows):
            scaled = ScaledWeights(tuple(group.rows[i] for i in places))
            given = [operands[1], *(rows[i] for i in places)]
            operands[1] = self._folded(first, scaled, given, operands[1].shape)
        if added := bias_places(group.rows):
            bias = Bias(group.rows[added.start :], group.shape[-1])
            operands.append(self._folded(first, bias, rows[added.start :], (1, bias.channels)))
        result = like(group.result, shape=group.shape, order=_order_of(group))
        self.add(first, name=group.name, params=group.params, inputs=operands, outputs=[result])
        self.values[group.result] = self.view(first, result, group.after)

    def _operand(self, group: Group, place: int) -> Value:
        old, start = group.inputs[place], len(self.nodes)
        operand = self.view(group.nodes[0], self.read(old), group.before[place])
        if place in group.prepared and old in self._arguments and self.enters_bodies:
            for view in self.nodes[start:]:
                view.params = {**view.params, "on_host": True}
        return operand

    def _folded(
        self,
        beside: GraphNode,
        meaning: ScaledWeights | Bias,
        given: list[Value],
        shape: tuple[int, ...],
    ) -> Value:
        is_weight = any(x.is_weight for x in given)
        result = like(given[0], shape=shape, is_weight=is_weight, scalar=None)
        result.is_constant &= not is_weight
        no_params: Mapping[str, object] = {}
        fields = {"inputs": given, "outputs": [result], "params": no_params, "bound": None}
        self.add(beside, name=meaning.name, meaning=meaning, **fields)
        return result


def _order_of(group: Group) -> tuple[int, ...]:
    """Returns the axis of the model's array that each of the kernel's is, if they are permuted."""
    if not (group.after and group.after[0].is_permutation):
        return ()
    order = tuple(map(group.after[0].sizes.index, range(len(group.shape))))
    return () if order == tuple(sorted(order)) else order
