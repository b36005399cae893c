"""Finds each rotary embedding."""

from collections.abc import Iterator, Mapping

from tessella.core._body import Body
from tessella.core._op import Op
from tessella.core._patterns import arithmetic, description, fusion
from tessella.core._tensor import Tensor
from tessella.core.exact._binding import Unfused
from tessella.core.exact._chip import Recipe
from tessella.core.graph._algebra import behind
from tessella.core.graph._formulas import formula
from tessella.core.graph._graph import Graph, Match, Subject
from tessella.ops.rope._matches import rotations
from tessella.ops.rope._op import Rope


@fusion
def _rotations(found: Subject) -> Iterator[Match]:
    for each in rotations(found):
        inner, shape = list(each.inner), each.x.shape
        table = behind(each.tables[0], inner)
        if len(shape) > 1 and shape[-1] == 2:  # it is seen as pairs
            shape = (*shape[:-2], 2 * shape[-2])
        price = Rope.open(
            found.device,
            name="rope",
            operands=(Tensor(shape, each.x.dtype), Tensor(table.shape, table.dtype)),
            result=Tensor(shape, each.last.outputs[0].dtype),
            pairs_neighbours=each.pairs_neighbours,
        )
        yield Match(each.last, [each.x, table], inner, price)


@arithmetic(Rope.kind)
def _recipe(op: Op, body: Body) -> Recipe:
    return Unfused(body)


@description(Rope.kind)
def _described(op: Op, body: Graph) -> Mapping[str, object]:
    """The formula says which table is the sine, and in which direction it turns."""
    is_plain = isinstance(op, Rope) and not op.is_backward and op.can_move
    return {"is": formula(body.results[0], body)} if is_plain else {}
