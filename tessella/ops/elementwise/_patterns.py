"""Finds the chains that are one elementwise kernel, and selects that of any elementwise node."""

import itertools
import math
from collections.abc import Iterator, Mapping

from tessella.core._body import Body
from tessella.core._op import Op
from tessella.core._patterns import (
    NodeRequest,
    Selection,
    arithmetic,
    description,
    fusion,
    grouping,
    selection,
)
from tessella.core._tags import Included
from tessella.core._tensor import Tensor
from tessella.core.exact._chip import Recipe
from tessella.core.graph._algebra import arrays, behind
from tessella.core.graph._formulas import formula
from tessella.core.graph._graph import Graph, GraphNode, Match, Subject
from tessella.core.graph._groups import Group
from tessella.core.graph._passes import kernel_of
from tessella.core.graph._vocabulary import ELEMENTWISE
from tessella.ops.elementwise._matches import activations, dropouts
from tessella.ops.elementwise._op import Elementwise
from tessella.ops.elementwise._values import (
    BINARY,
    IN_FLOAT32,
    TTNN_NAMES,
    UNARY,
    Tabulated,
    elementwise,
    scaled_add,
)

_WITH_RECIPES = (
    *(*BINARY, "add_any", "square", "integer_pow", "cast"),
    *("exp", "sqrt", "tanh", "sigmoid"),
)
_KEYS = ("random_seed", "random_split", "random_fold_in")


@fusion
def _chains(found: Subject) -> Iterator[Match]:
    for chain in itertools.chain(activations(found), dropouts(found)):
        result, *operands = (Tensor(x.shape, x.dtype) for x in (*chain.last.outputs, *chain.inputs))
        fields = {"name": chain.name, "activation": chain.activation, "operands": tuple(operands)}
        price = Elementwise.open(found.device, result=result, **fields)
        yield Match(chain.last, chain.inputs, chain.inner, price)
    for node in found.named("random_bits"):
        made = Tensor(node.outputs[0].shape, node.outputs[0].dtype)
        price = Elementwise.open(found.device, name="random", operands=(), result=made)
        yield Match(node, [], [], price)
    # The host works out keys.
    yield from (Match(node, [], [], Included()) for node in found.named(*_KEYS))


@grouping("add")
def _with_relu(add: GraphNode, found: Subject) -> Group | None:
    """The packer takes the ReLU of a sum."""
    after = found.only_reader(add.outputs[0])
    if after is None or not isinstance(op := kernel_of(after), Elementwise):
        return None
    # Exports from before tag format 8 have a kernel for each, and were priced as one.
    is_one_kernel = after.bound is add.bound or not (add.bound and add.bound.kernel)
    if op.name != "relu" or not (op.can_move and is_one_kernel):
        return None
    if after.outputs[0].dtype != add.outputs[0].dtype or after.settings != add.settings:
        return None
    return Group(
        nodes=(add, after),
        name="add",
        params={"activation": "relu"},
        inputs=tuple(add.inputs),
        before=((), ()),
        shape=add.outputs[0].shape,
    )


@grouping("mul")
def _scaled_add(product: GraphNode, found: Subject) -> Group | None:
    """a + s * b is one vertex on an IPU."""
    (y,), add = product.outputs, found.only_reader(product.outputs[0])
    if found.device.family != "ipu" or add is None or add.name != "add":
        return None
    factors = [x for x in arrays(product) if behind(x, []).size > 1]
    if len(factors) != 1 or add.inputs.count(y) != 1 or add.bound is not product.bound:
        return None
    (scale,), (term,) = (
        [x for x in n.inputs if x not in (y, *factors)] or factors for n in (product, add)
    )
    if scale in factors or math.prod(y.shape) != add.outputs[0].size:
        return None
    return Group(
        nodes=(product, add),
        name="scaled_add",
        params={},
        inputs=(term, *factors, scale),
        before=((), (), ()),
        shape=add.outputs[0].shape,
    )


@selection(*ELEMENTWISE, "integer_pow", "scaled_add")
def _elementwise(request: NodeRequest) -> Selection:
    """It works on arrays as they are stored, whatever shape they are seen in."""
    (result,), shape = request.outputs, request.outputs[0].extent
    inputs = request.inputs[:2] if request.name == "scaled_add" else request.inputs
    whole = [x for x in inputs if math.prod(x.extent) > 1]
    if whole and all(x.extent == shape for x in whole):
        shape = whole[0].stored_shape()
        operands = tuple(x.tensor(shape if x in whole else None) for x in inputs)
    else:
        operands = tuple(x.tensor() for x in inputs)
    op = Elementwise.open(
        request.device,
        name="mul"
        if request.name == "integer_pow"
        else ELEMENTWISE.get(request.name, request.name),
        operands=operands,
        result=result.tensor(shape),
        activation=request.params.get("activation"),
    )
    if not (inputs and "float" in inputs[0].dtype):
        return Selection(op)
    if request.name == "scaled_add":
        return Selection(op, scaled_add)
    if (name := TTNN_NAMES.get(request.name, request.name)) in IN_FLOAT32:
        return Selection(op, Tabulated(name))
    is_known = request.name in _WITH_RECIPES and request.params.get("y", 2) == 2
    return Selection(op, elementwise if is_known else None)


@arithmetic(Elementwise.kind)
def _recipe(op: Op, body: Body) -> Recipe | None:
    if len(body.closed.in_avals) != len(op.operands):
        return None
    if op.name in IN_FLOAT32:
        return Tabulated(op.name)
    return elementwise if op.name in (*UNARY, "mul") else None


@description(Elementwise.kind)
def _described(op: Op, body: Graph) -> Mapping[str, object]:
    """An activation is known by its name. A dropout has a rate and a scale."""
    if op.name == "dropout":
        return {"is": formula(body.results[0], body)}
    return {"activation": op.activation} if isinstance(op, Elementwise) and op.activation else {}
