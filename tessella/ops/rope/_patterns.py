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
from tessella.ops.rope._tables import rows_shape
from tessella.ops.rope._values import MatchedRope


@fusion
def _rotations(found: Subject) -> Iterator[Match]:
    for each in rotations(found):
        inner, rotation = list(each.inner), each.rotation
        tables = list(dict.fromkeys(behind(table, inner) for table in each.tables))
        shape = rows_shape(each.x.shape, rotation.width)
        price = Rope.open(
            found.device,
            name="rope",
            operands=(Tensor(shape, each.x.dtype), *(Tensor(t.shape, t.dtype) for t in tables)),
            result=Tensor(shape, each.last.outputs[0].dtype),
            pairs_neighbours=rotation.writes_neighbours,
            regroups=rotation.reads_neighbours != rotation.writes_neighbours,
        )
        yield Match(each.last, [each.x, *tables], inner, price)


@arithmetic(Rope.kind)
def _recipe(op: Op, body: Body) -> Recipe:
    is_known = isinstance(op, Rope) and op.is_ttnns
    return MatchedRope(body) if is_known else Unfused(body)


@description(Rope.kind)
def _described(op: Op, body: Graph) -> Mapping[str, object]:
    """The formula says which table is the sine, and in which direction it turns."""
    is_plain = isinstance(op, Rope) and not op.is_backward and op.can_move
    return {"is": formula(body.results[0], body)} if is_plain else {}
