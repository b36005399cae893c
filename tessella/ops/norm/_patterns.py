"""Puts the fused norms into a function, with a gate and adaLN's scale and shift."""

from collections.abc import Iterator, Mapping

from tessella.core._op import Op
from tessella.core._patterns import description, fusion, substitution
from tessella.core.graph._graph import Graph, Match, Subject
from tessella.ops.norm._matches import norms_in
from tessella.ops.norm._modulation import modulated
from tessella.ops.norm._op import Norm

substitution(norms_in)


@fusion
def _modulated_norms(found: Subject) -> Iterator[Match]:
    for node in found.nodes:
        op = node.params.get("op")
        if not isinstance(op, Norm) or op.formats or op.interpret:
            continue
        if op.mode == "forward" and op.can_move and op.strategy != "ttnn":
            yield from modulated(node, op, found)


@description(Norm.kind)
def _described(op: Op, body: Graph) -> Mapping[str, object]:
    return op.attributes() if isinstance(op, Norm) else {}
