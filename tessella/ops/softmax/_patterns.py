"""Finds each softmax."""

import dataclasses
from collections.abc import Iterator, Mapping

from tessella.core._body import Body
from tessella.core._op import Op
from tessella.core._patterns import arithmetic, description, fusion
from tessella.core._tensor import Tensor
from tessella.core.exact._binding import Unfused
from tessella.core.exact._chip import Recipe
from tessella.core.graph._algebra import subject
from tessella.core.graph._formulas import formula, number
from tessella.core.graph._graph import Graph, Match, Subject
from tessella.core.graph._vocabulary import RETURNED
from tessella.ops.softmax._algebra import HIDDEN, Mask
from tessella.ops.softmax._buffers import defeats_older_ttnn
from tessella.ops.softmax._matches import FoundSoftmax, exponentials, softmaxes
from tessella.ops.softmax._op import Softmax
from tessella.ops.softmax._terms import as_scale
from tessella.ops.softmax._values import MatchedSoftmax, plain_softmax


def _all_in(found: Subject) -> Iterator[FoundSoftmax]:
    return (each for exp in exponentials(found) for each in softmaxes(found, exp))


@fusion
def _softmaxes(found: Subject) -> Iterator[Match]:
    for each in _all_in(found):
        x, axis, masks, (y,) = each.x, each.axis, each.others, each.last.outputs
        # A transpose has a price, unless it is within a call that has to be taken whole.
        is_the_call = each.last.name == RETURNED and any(
            x.origin is v for v in each.last.origin.invars
        )
        if not (each.is_laid_out_as_x(y) or is_the_call) or any(map(_fills, each.proof.masks)):
            continue
        shape = (*x.shape[:axis], *x.shape[axis + 1 :], x.shape[axis])
        operands = (Tensor(shape, x.dtype), *(Tensor(m.shape, "bfloat16") for m in masks))
        result = Tensor(shape, y.dtype)
        price = Softmax.open(found.device, name="softmax", operands=operands, result=result)
        price = dataclasses.replace(price, is_scaled=as_scale(each.proof.slope) != 1)
        if not _is_too_long_to_mask(price):
            yield Match(each.last, [x, *masks], each.inner, price)


def _is_too_long_to_mask(op: Softmax) -> bool:
    """ttnn keeps a mask's whole row in L1. Beyond that, scales and masks are ops of their own."""
    if not op.has_mask or op.device.family != "tensix":
        return False
    rows = dataclasses.replace(op.result, dtype="bfloat16")
    return defeats_older_ttnn(op.relocated([rows, *op.operands[1:]], [rows]))


def _fills(mask: Mask) -> bool:
    """Returns whether it is a select that leaves some weight, which no added mask can do."""
    if mask.node.name != "select" or mask.gain is None:
        return False
    fill = mask.node.inputs[2 if mask.node.inputs[1] is mask.scores else 1].scalar
    return fill is None or fill * mask.gain > HIDDEN


@arithmetic(Softmax.kind)
def _recipe(op: Op, body: Body) -> Recipe:
    return MatchedSoftmax(body) if op.name == "softmax" and plain_softmax(body) else Unfused(body)


def described_softmax(op: Op, body: Graph) -> tuple[FoundSoftmax, dict[str, object]] | None:
    """Returns the largest softmax in the body, with its scale and what its masks do."""
    found = subject(body.nodes, body.results, op.device, is_lowered=True)
    core = max(_all_in(found), key=lambda each: len(each.inner), default=None)
    if core is None or op.name.endswith("_backward"):
        return None
    masks = []
    for mask in core.proof.masks:
        text = formula(mask.node.outputs[0], body, {mask.scores: "s"})
        masks.append(text if mask.gain in (None, 1) else f"({text}) * {number(mask.gain or 0)}")
    return core, {"scale": core.proof.slope, "masks": tuple(masks)}


@description(Softmax.kind)
def _described(op: Op, body: Graph) -> Mapping[str, object]:
    if not (described := described_softmax(op, body)):
        return {}
    core, attributes = described
    return {"axis": core.axis, **attributes}
