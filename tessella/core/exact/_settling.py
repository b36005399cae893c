"""Settles one kernel of a jaxpr: its formats, its options and the order in which it works."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from tessella._frozen import Frozen
from tessella.chips._formats import BLOCK_FLOATS
from tessella.core._grouping import with_groups
from tessella.core._op import Op, PrimitiveOp
from tessella.core._patterns import NodeRequest, Selection, recipe_of, selections
from tessella.core._priced import Priced
from tessella.core._stored import Array
from tessella.core.exact._chip import Recipe
from tessella.core.exact._grouped import Grouped
from tessella.core.graph._graph import Graph, GraphNode, Value
from tessella.core.graph._groups import Group, permuted, shape_after
from tessella.core.graph._orders import ordered
from tessella.core.graph._permuting import Order, order_after


class Chosen(Frozen, eq=False):
    """The kernel for some nodes, before it has its formats."""

    group: Group
    op: Op
    recipe: Recipe | None
    operands: tuple[Value, ...]
    """The value that each of the op's operands is made from."""
    order: Order = ()


def working_orders(graph: Graph, groups: list[Group]) -> Mapping[int, Order]:
    """Returns the order in which each equation works, by its id, unless that is the model's own.

    That affects the bits of a sum, and of any block float.
    """
    may_differ = any(x.order for x in graph.arguments) or any(
        node.name in ("transpose", "dot_general", "conv_general_dilated") for node in graph.nodes
    )
    matters = any(
        node.name == "reduce" or node.scope.activations in BLOCK_FLOATS for node in graph.nodes
    )
    if not (may_differ and matters):
        return {}
    nodes = ordered(with_groups(graph, groups, is_lowered=False), is_lowered=False).nodes
    return {id(node.origin): node.order for node in nodes if node.order}


def chosen_for(group: Group, order: Order) -> Chosen | None:
    """Returns the group's kernel, or None if it keeps the values that it has."""
    node = group.nodes[0]
    own = node.params.get("op")
    if isinstance(own, Priced) and isinstance(own.price, Op):
        recipe = own.recipe or recipe_of(own.price, own.body.for_values())
        return Chosen(group, own.price, recipe, group.inputs, order)
    if isinstance(own, PrimitiveOp):
        sized = own.sized(*(var.aval for var in node.origin.invars))
        is_open = node.scope.activations or (node.scope.optimize and own.settles_layout)
        recipe = own.in_formats() if is_open else None
        moves = recipe and isinstance(sized, Op) and sized.can_move
        return (
            Chosen(group, sized, recipe, group.inputs, order)
            if moves and isinstance(sized, Op)
            else None
        )
    if own is not None or group.name not in selections:
        return None
    if order and group.name == "reduce":
        group = _reduced_in(group, order)
    selection = _selected(group)
    if selection is None:
        return None
    recipe = selection.recipe and Grouped(selection.recipe, group.before, group.rows, group.after)
    given = [*group.inputs[: len(group.before)], *filter(None, [group.bias])]
    places = selection.operands or range(len(selection.op.operands))
    return Chosen(group, selection.op, recipe, tuple(given[place] for place in places), order)


def _selected(group: Group) -> Selection | None:
    given = zip(group.inputs, group.before, strict=False)
    inputs = [Array(shape=shape_after(x.shape, views), dtype=x.dtype) for x, views in given]
    if group.bias:
        inputs.append(Array(shape=(1, group.shape[-1]), dtype=group.bias.dtype))
    result = Array(shape=group.shape, dtype=group.result.dtype)
    request = NodeRequest(
        group.name, group.params, tuple(inputs), (result,), group.nodes[0].scope.device
    )
    return selections[group.name](request)


def _reduced_in(group: Group, order: Order) -> Group:
    """Returns a reduction that takes its operand's axes in that order."""
    node: GraphNode = group.nodes[0]
    made = order_after(node, order, node.outputs[0])
    axes = tuple(sorted(order.index(axis) for axis in group.params["axes"]))
    return dataclasses.replace(
        group,
        params={**group.params, "axes": axes},
        before=((permuted(order),),),
        shape=permuted(made).shape_after(group.shape),
        after=(permuted([made.index(axis) for axis in range(len(made))]), *group.after),
    )


def order_for_bits(chosen: Chosen, op: Op) -> Order | None:
    """Returns the order in which the settled op works, if another would give other bits."""
    has_blocks = any(x.dtype in BLOCK_FLOATS for x in (*op.operands, *op.results))
    is_a_sum = chosen.group.name == "reduce" and chosen.group.params["by"] == "sum"
    return chosen.order if (has_blocks or is_a_sum) and not op.contracts else None
