"""Brings any `dot_general` to [batch, M, K] by [batch, K, N], and selects its kernel."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from tessella._integers import ceil_div
from tessella.core._body import Body
from tessella.core._op import Op
from tessella.core._patterns import NodeRequest, Selection, arithmetic, fusion, grouping, selection
from tessella.core._stock import Choice
from tessella.core._tensor import Tensor
from tessella.core.exact._chip import Recipe
from tessella.core.graph._algebra import behind
from tessella.core.graph._casts import followers
from tessella.core.graph._graph import GraphNode, Match, Subject, Value
from tessella.core.graph._groups import Group, View, Views, permuted, reshaped
from tessella.core.graph._passes import matrix_sizes, product_sizes
from tessella.core.graph._vocabulary import RESHAPES
from tessella.ops.elementwise._op import Elementwise
from tessella.ops.matmul._epilogue import Epilogue
from tessella.ops.matmul._op import Matmul
from tessella.ops.matmul._ragged import Ragged
from tessella.ops.matmul._values import MatrixProduct, Termwise
from tessella.ops.reduce._op import Reduce

_Axes = tuple[Sequence[int], Sequence[int]]
"""The axes of one operand that are contracted, and those that are the batch."""


@grouping("dot_general")
def _grouped(node: GraphNode, found: Subject) -> Group | None:
    """Weights go on the right. Without a sum, or with one result each, it is no matmul."""
    (a, b), (_, m, k, n) = node.inputs, matrix_sizes(node)
    if not all(x.size for x in node.inputs):
        return None
    if k == 1 or m == n == 1:
        return _termwise(node)
    is_swapped = a.is_weight and not b.is_weight
    if not (a.is_weight or b.is_weight) and (turned := _turned(node, found)):
        return turned.longest(found)
    return _product(node, is_swapped=is_swapped).longest(found)


def _sides(node: GraphNode) -> list[tuple[Value, _Axes]]:
    contracted, batched = node.params["dimension_numbers"]
    return [(x, (contracted[side], batched[side])) for side, x in enumerate(node.inputs)]


def _free(x: Value, axes: _Axes) -> list[int]:
    return [axis for axis in range(len(x.shape)) if axis not in (*axes[0], *axes[1])]


def _as_left(x: Value, axes: _Axes) -> View:
    return permuted((*axes[1], *_free(x, axes), *axes[0]))


def _as_right(x: Value, axes: _Axes) -> View:
    return permuted((*axes[1], *axes[0], *_free(x, axes)))


def _termwise(node: GraphNode) -> Group:
    """Returns an outer product or some dot products, with both operands' axes in one order."""
    sides = _sides(node)
    terms, batch = (len(each) for each in sides[0][1])
    ranks = [len(x.shape) for x in node.inputs]
    numbers = tuple(tuple(range(rank - terms, rank)) for rank in ranks), (tuple(range(batch)),) * 2
    return Group(
        nodes=(node,),
        name="dot_general",
        params={"dimension_numbers": numbers},
        inputs=tuple(node.inputs),
        before=tuple((_as_left(*side),) for side in sides),
        shape=node.outputs[0].shape,
    )


def _product(node: GraphNode, *, is_swapped: bool) -> Epilogue:
    """If the operands are swapped, the kernel makes the result's transpose."""
    (batch, m, k, n), (left, right) = matrix_sizes(node), _sides(node)
    if is_swapped:
        (left, right), (m, n) = (right, left), (n, m)
    matrix, broadcasts = right[0], list[GraphNode]()
    before: list[Views] = [
        (_as_left(*left), reshaped((batch, m, k))),
        (_as_right(*right), reshaped((batch, k, n))),
    ]
    after = (reshaped(node.outputs[0].shape),)
    shape, unit = (batch, m, n), _unit_batch(*right)
    # A batch that shares its matrix is more rows, however that is spelled.
    if batch > 1 and (shared := _shared_matrix(matrix, unit, broadcasts)):
        matrix, shape = shared, (1, batch * m, n)
        before = [
            (_as_left(*left), reshaped((1, batch * m, k))),
            (reshaped(unit), _as_right(*right), reshaped((1, k, n))),
        ]
    group = Group(
        nodes=(node,),
        leading=tuple(broadcasts) if matrix is not right[0] else (),
        name="matmul",
        params={"activation": None},
        inputs=(left[0], matrix),
        before=tuple(before),
        shape=shape,
        after=(reshaped((batch, m, n)), permuted((0, 2, 1)), *after) if is_swapped else after,
    )
    return Epilogue(group, m if is_swapped else 1, is_batched=shape[0] > 1)


def _unit_batch(x: Value, axes: _Axes) -> tuple[int, ...]:
    return tuple(1 if axis in axes[1] else size for axis, size in enumerate(x.shape))


def _shared_matrix(x: Value, unit: tuple[int, ...], broadcasts: list[GraphNode]) -> Value | None:
    """Returns the array that x is a broadcast of along the axes that are 1 in that shape."""
    source = behind(x, broadcasts, ("broadcast_in_dim",))
    places = list(range(len(source.shape)))
    for node in reversed(broadcasts):
        places = [node.params["broadcast_dimensions"][place] for place in places]
    kept = [place for place, size in zip(places, source.shape, strict=True) if size > 1]
    is_shared = kept == [axis for axis, size in enumerate(unit) if size > 1]
    return source if is_shared and source.size == math.prod(unit) else None


def _turned(node: GraphNode, found: Subject) -> Epilogue | None:
    """Swaps two activations whose product is then transposed, unless that transposes more."""
    (left, right), (_, m, _, _) = _sides(node), matrix_sizes(node)
    if _transposes(right, left) > _transposes(left, right) + 1:
        return None
    chain = _product(node, is_swapped=True)
    for after, y in followers(node, found):
        grown = chain.with_node(after, y, found) if after.name in (*RESHAPES, "cast") else None
        if grown is None:
            return None
        chain, order = grown, after.params.get("permutation", ())
        if order and order[-1] != len(order) - 1:
            return chain if after.outputs[0].shape[-1] == m else None
    return None


def _transposes(left: tuple[Value, _Axes], right: tuple[Value, _Axes]) -> int:
    """Returns how many of these a product would have to give another last axis."""
    views = ((left[0], _as_left(*left)), (right[0], _as_right(*right)))
    return sum(view.sizes[-1] != len(x.shape) - 1 for x, view in views)


@selection("matmul")
def _matmul(request: NodeRequest) -> Selection:
    operands = tuple(x.tensor(x.shape) for x in request.inputs)
    (result,), activation = request.outputs, request.params["activation"]
    op = Matmul.open(
        request.device,
        name="matmul",
        operands=operands,
        result=result.tensor(),
        activation=activation,
    )
    if not all("float" in x.dtype for x in request.inputs):
        return Selection(op)
    op = dataclasses.replace(op, left_open=(*op.left_open, Choice.KERNEL))
    return Selection(op, MatrixProduct())


@selection("dot_general")
def _multiply(request: NodeRequest) -> Selection:
    """An outer product is a multiply, and dot products add a sum. On tiles, both are matmuls."""
    (a, b), (result,), numbers = (
        request.inputs,
        request.outputs,
        request.params["dimension_numbers"],
    )
    batch, m, k, n = product_sizes(numbers, a.shape, b.shape)
    recipe = Termwise(numbers) if "float" in a.dtype and "float" in b.dtype else None
    if a.stored.tiles or b.stored.tiles or not (a.size and b.size):
        operands = a.tensor((batch, m, k)), b.tensor((batch, k, n))
        arrays = {"operands": operands, "result": result.tensor((batch, m, n))}
        return Selection(Matmul.open(request.device, name="matmul", **arrays), recipe)
    if k == 1:
        shapes = zip((a, b), [(batch, m, 1), (batch, 1, n)], strict=True)
        factors = tuple(x.tensor(x.shape if x.size == result.size else own) for x, own in shapes)
        op = Elementwise.open(request.device, name="mul", operands=factors, result=result.tensor())
        return Selection(op, recipe)
    shape = (batch, k) if batch > 1 else a.stored_shape()
    fields = {"operands": (a.tensor(shape), b.tensor(shape)), "result": result.tensor()}
    axes = tuple(range(int(batch > 1), len(shape)))
    return Selection(Reduce.open(request.device, name="reduce", axes=axes, **fields), recipe)


@fusion
def _ragged_dots(found: Subject) -> Iterator[Match]:
    """The rows of a `ragged_dot` are taken to be dealt evenly to its matrices."""
    for node in found.named("ragged_dot", "ragged_dot_general"):
        (a, b, _), (result,) = node.inputs[:3], node.outputs
        if len(a.shape) == len(result.shape) == 2 and len(b.shape) == 3 and result.size:
            (rows, k), n = a.shape, result.shape[1]
            groups = min(b.shape[0], rows)
            m = ceil_div(rows, groups)
            operands = Tensor((groups, m, k), a.dtype), Tensor((groups, k, n), b.dtype)
            made = Tensor((groups, m, n), result.dtype)
            price = Matmul.open(found.device, name="ragged_dot", operands=operands, result=made)
            yield Match(node, [a, b], [], price)


@arithmetic(Matmul.kind)
def _recipe(op: Op, body: Body) -> Recipe | None:
    return Ragged() if op.name == "ragged_dot" and Ragged.fits(body) else None
