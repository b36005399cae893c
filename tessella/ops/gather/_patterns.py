"""Finds lookups, and selects the kernel of a gather, a scatter or an update."""

import math
from collections.abc import Iterator, Mapping, Sequence

from tessella.chips._description import PAGE
from tessella.core._op import Op
from tessella.core._patterns import NodeRequest, Selection, description, fusion, grouping, selection
from tessella.core._stored import Array
from tessella.core._tensor import Tensor
from tessella.core.graph._algebra import VIEWS, arrays, behind, cone, subject
from tessella.core.graph._formulas import formula
from tessella.core.graph._graph import Graph, GraphNode, Match, Subject, Value
from tessella.core.graph._groups import Group, permuted, reshaped
from tessella.core.graph._vocabulary import ELEMENTWISE
from tessella.ops.copy._op import Copy
from tessella.ops.elementwise._op import Elementwise
from tessella.ops.gather._op import Gather
from tessella.ops.upsample._patterns import upsampling_gathers

_ON_INDICES = (*VIEWS, *ELEMENTWISE, "reduce")
_BY_JAXS_NAME = {"scatter-add": "sum", "scatter-sub": "sub", "scatter-mul": "prod"}
_COMBINING = {"sum": "add", "sub": "sub", "prod": "mul", "min": "minimum", "max": "maximum"}


def _rows(moved: Value | Array, indices: Value | Array) -> tuple[int, int]:
    count = max(math.prod(indices.shape[:-1]), 1)
    return count, moved.size // count


@selection("gather")
def _gather(request: NodeRequest) -> Selection:
    (table, indices), (result,) = request.inputs, request.outputs
    rows = _rows(result, indices)
    tensors = {"operands": (table.tensor(rows),), "result": result.tensor(rows)}
    return Selection(Gather.open(request.device, name="gather", **tensors))


@grouping("rev")
def _flip(node: GraphNode, found: Subject) -> Group | None:
    """ttnn has no flip, so whole rows are looked up in reverse. An axis that stays goes last."""
    (x,), axes = node.inputs, tuple(node.params["dimensions"])
    if found.device.family != "tensix" or "float" not in x.dtype or not x.size:
        return None
    rank = len(x.shape)
    if kept := [axis for axis in range(rank) if axis not in axes]:
        last = rank - 1 if rank - 1 in kept else max(kept, key=x.shape.__getitem__)
        order = (*(axis for axis in range(rank) if axis != last), last)
        before, after = permuted(order), permuted(list(map(order.index, range(rank))))
        axes = tuple(map(order.index, axes))
    else:
        before, after = reshaped((*x.shape, 1)), reshaped(x.shape)
    return Group(
        nodes=(node,),
        name="flip",
        params={"dimensions": axes},
        inputs=(x,),
        before=((before,),),
        shape=before.shape_after(x.shape),
        after=(after,),
    )


@selection("flip")
def _flipped(request: NodeRequest) -> Selection:
    (x,), (y,) = request.inputs, request.outputs
    rows = math.prod(x.shape[:-1]), x.shape[-1]
    tensors = {"operands": (x.tensor(rows),), "result": y.tensor(rows)}
    return Selection(Gather.open(request.device, name="gather", **tensors))


@selection("dynamic_update_slice")
def _update_slice(request: NodeRequest) -> Selection:
    return _update(request, 1, request.inputs[1].shape)


@selection("scatter", *_BY_JAXS_NAME)
def _scatter(request: NodeRequest) -> Selection:
    """One window is an update of a slice, and whole matrices move as pages. Others move by rows."""
    (target, indices, updates), (result,) = request.inputs[:3], request.outputs[:1]
    by = _BY_JAXS_NAME.get(request.name) or request.params["by"]
    window, is_blank = _window(request), target.is_broadcast
    if by == "set" and math.prod(window) == updates.size:
        return _update(request, 2, window)
    if (
        len(target.shape) > 3
        and updates.size * max(target.shape[1:-1]) == target.size
        and by == "set"
    ):
        return _update_cache(request, 2, updates.shape)
    are_matrices = len(window) > 2 and window[-2:] == target.shape[-2:] and window[-2] >= PAGE
    if are_matrices and (by == "set" or by in _COMBINING):
        return _update_pages(request, 2, (updates.size // window[-1], window[-1]), by)
    rows = _rows(updates, indices)
    op = Gather.open(
        request.device,
        name="scatter",
        operands=(updates.tensor(rows),),
        result=result.tensor(rows),
        in_place=not is_blank,
        table=target.shape if is_blank else (),
    )
    return Selection(op, operands=(2,), updates=None if is_blank else 0)


def _window(request: NodeRequest) -> tuple[int, ...]:
    """Returns the shape of the part of its target that a scatter changes for one index."""
    (target, _, updates), numbers = request.inputs[:3], request.params["dimension_numbers"]
    sizes, single = (updates.shape[axis] for axis in numbers[0]), (*numbers[1], *numbers[3])
    return tuple(1 if axis in single else next(sizes) for axis in range(len(target.shape)))


def _update(request: NodeRequest, place: int, shape: Sequence[int]) -> Selection:
    """Returns a cache's update, if it changes only a few tokens of each sequence, or a copy."""
    whole = request.inputs[0].shape
    cut = [axis for axis, (old, new) in enumerate(zip(whole, shape, strict=True)) if old != new]
    if len(whole) > 2 and cut and 0 < cut[-1] < len(whole) - 1 and shape[cut[-1]] < PAGE:
        return _update_cache(request, place, shape)
    return _update_pages(request, place, shape, "set")


def _update_pages(request: NodeRequest, place: int, shape: Sequence[int], by: str) -> Selection:
    x, part = request.inputs[place], request.outputs[0].tensor(tuple(shape))
    update = x.tensor(None if x.is_broadcast else tuple(shape))
    fields = {"result": part, "in_place": True}
    if by == "set":
        copy = Copy.open(request.device, name="copy", operands=(update,), **fields)
        return Selection(copy, operands=(place,), updates=0)
    op = Elementwise.open(request.device, name=_COMBINING[by], operands=(part, update), **fields)
    return Selection(op, operands=(0, place), updates=0)


def _update_cache(request: NodeRequest, place: int, shape: Sequence[int]) -> Selection:
    rows = math.prod(shape[:-1]), shape[-1]
    op = Gather.open(
        request.device,
        name="update_cache",
        operands=(request.inputs[place].tensor(rows),),
        result=request.inputs[0].tensor(rows),
        in_place=True,
        sequences=shape[max(len(shape) - 4, 0)],
    )
    return Selection(op, operands=(place,), updates=0)


@fusion
def _lookups(found: Subject) -> Iterator[Match]:
    """Yields each lookup, with what JAX does about indices that are negative or out of range."""
    others = upsampling_gathers(found)
    for node in (n for n in found.named("gather") if "op" not in n.params and n not in others):
        (table, indices), (result,) = node.inputs, node.outputs
        axes = node.params["dimension_numbers"][2]
        ids = _source(indices, table.shape[axes[0]] if axes else 0)
        if found.device.family == "tensix" and _is_computed(ids):
            ids = _unviewed(indices)  # only the host can wrap indices for nothing
        derived, after = _derived(ids, found), found.only_reader(result)
        last = after if after and after.name == "select" and after.inputs[0] in derived else node
        rows = _rows(result, indices)
        tensors = {"operands": (Tensor(rows, table.dtype),), "result": Tensor(rows, result.dtype)}
        price = Gather.open(found.device, name="gather", table=table.shape, **tensors)
        yield Match(last, [table], cone(last, [ids], {*derived, result}), price)
        yield Match(node, [table], [], price)


def _is_computed(ids: Value) -> bool:
    """Returns whether a launch makes the indices."""
    given = behind(ids, [], (*VIEWS, "slice"))
    return bool(given.producer) and given.size > 1 and not (ids.is_constant or ids.is_weight)


def counts_from_the_end(body: Graph) -> bool:
    """Returns whether a fused lookup adds the number of rows to a negative index."""
    (node,) = (each for each in body.nodes if each.name == "gather")
    made = behind(node.inputs[1], [], VIEWS).producer
    return made in body.nodes and made is not None and made.name == "select"


def _source(indices: Value, rows: int) -> Value:
    """Returns the indices as they were before JAX added the number of rows to negative ones."""
    source = _unviewed(indices)
    if (node := source.producer) and node.name == "select":
        test, wrapped, ids = (_unviewed(each) for each in node.inputs)
        steps = [(x.producer, name) for x, name in ((test, "compare"), (wrapped, "add"))]
        if all(n and n.name == name and _unviewed(n.inputs[0]) is ids for n, name in steps):
            is_negative = test.producer and test.producer.params["direction"] == "LT"
            if is_negative and test.producer and test.producer.inputs[1].scalar == 0:
                return (
                    ids
                    if wrapped.producer and wrapped.producer.inputs[1].scalar == rows
                    else source
                )
    return source


def _unviewed(x: Value) -> Value:
    """Returns the array that has the same integers in the same order."""
    while (node := x.producer) and node.name in VIEWS and node.name != "transpose":
        if node.inputs[0].size != x.size or "int" not in node.inputs[0].dtype:
            break
        x = node.inputs[0]
    return x


def _derived(ids: Value, found: Subject) -> set[Value]:
    known, pending = {ids}, list(found.readers[ids])
    while pending:
        node = pending.pop()
        if not node or node.name not in _ON_INDICES or "float" in node.outputs[0].dtype:
            continue
        if (
            all(x in known or behind(x, []).size == 1 for x in arrays(node))
            and node.outputs[0] not in known
        ):
            known.update(node.outputs)
            pending += found.readers[node.outputs[0]]
    return known


@description(Gather.kind)
def _described(op: Op, body: Graph) -> Mapping[str, object]:
    """Says along which axes a lookup goes, and what it does to its indices first."""
    subject(body.nodes, body.results, op.device, is_lowered=True)  # which works out the scalars
    node = next((each for each in body.nodes if each.name == "gather"), None)
    if node is None or op.name != "gather":
        return {}
    fills = [x.inputs[2] for x in body.nodes if x.name == "select" and node.outputs[0] in x.inputs]
    return {
        "axes": node.params["dimension_numbers"][2],
        "slice_sizes": node.params["slice_sizes"],
        "indices": formula(node.inputs[1], body),
        "out_of_range": formula(fills[0], body) if fills else "clip",
    }
