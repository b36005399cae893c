"""Proves that a value is a softmax, by the rules of exponentials and logarithms.

Each value is read as a sum of atoms with coefficients, or as the exponential of such a sum. Summing
exp(logits + shift) along a row gives exp(shift + LogSum(logits)), so a shift cancels whatever it
is. A value is a softmax if it comes to exp(logits - LogSum(logits)) and nothing else.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tessella._frozen import Frozen
from tessella.core.graph._graph import GraphNode, Value
from tessella.core.graph._spread import Other
from tessella.core.graph._strides import Strides

HIDDEN = -1e3
"""A score that is this far down has no weight."""
_ROUNDING = 1e-6

Terms = frozenset[tuple[Hashable, float]]
"""Atoms with their coefficients. A `Value` among them is some statistic of each row."""
_ROOT, _ONE = "root", "one"


class _Masking(Frozen):
    """An atom that another array makes. Two are equal if they do the same to each element."""

    node: GraphNode = dataclasses.field(compare=False)
    scores: Value = dataclasses.field(compare=False)
    other: Other


class _Bias(_Masking):
    """The other array itself."""


class _Hiding(_Masking):
    """This atom is 0 where the mask has the value `keeps`, and minus infinity elsewhere."""

    keeps: bool


class _Filled(_Masking):
    """This atom is `kept` where the mask has the value `keeps`, and `fill` elsewhere."""

    keeps: bool
    kept: Terms
    fill: float | Other


class _LogSum(Frozen):
    """The logarithm of a row's sum of the exponentials of these terms."""

    logits: Terms


class Form(Frozen):
    terms: Terms
    is_exponential: bool = False

    def varying(self) -> Terms:
        """Returns the terms that may differ along a row."""
        return frozenset(t for t in self.terms if t[0] == _ROOT or isinstance(t[0], _Masking))

    def plus(self, terms: Iterable[tuple[Hashable, float]]) -> Form:
        sums = collections.defaultdict(float, self.terms)
        for atom, coefficient in terms:
            sums[atom] = 1.0 if isinstance(atom, _Hiding) else sums[atom] + coefficient
        return Form(frozenset(term for term in sums.items() if term[1]), self.is_exponential)

    def times(self, number: float) -> Form | None:
        """Returns it with every coefficient scaled, unless that would show what is hidden."""
        hides = any(isinstance(atom, _Hiding) for atom, _ in self.terms)
        if not number or not math.isfinite(number) or (hides and number < 0):
            return None
        return Form(frozenset(), self.is_exponential).plus((a, c * number) for a, c in self.terms)


class Exponentials:
    """The `Algebra` of a softmax."""

    root = Form(frozenset([(_ROOT, 1.0)]))

    def reduced(self, node: GraphNode, form: Form, terms: int) -> Form | None:
        if node.params["by"] in ("max", "min"):
            return _statistic(node)
        if node.params["by"] != "sum" or not form.is_exponential:
            return None
        logits = form.varying()
        return Form(form.terms - logits, True).plus([(_LogSum(logits), 1.0)])

    def applied(self, node: GraphNode, operands: Sequence[Any]) -> Form | None:
        varies = any(x.varying() for x in operands if isinstance(x, Form))
        if others := [x for x in operands if isinstance(x, Other)]:
            is_placed = varies and all(each.strides for each in others)
            return _masked(node, operands) if is_placed else None
        return _arithmetic(node, operands) or (None if varies else _statistic(node))


def _statistic(node: GraphNode) -> Form:
    return Form(frozenset([(node.outputs[0], 1.0)]))


def _arithmetic(node: GraphNode, operands: Sequence[Any]) -> Form | None:
    forms = [x for x in operands if isinstance(x, Form)]
    if len(kinds := {each.is_exponential for each in forms}) > 1:
        return None
    return (_of_exponentials if kinds.pop() else _of_sums)(node, operands)


def _of_sums(node: GraphNode, operands: Sequence[Any]) -> Form | None:
    applied: list[Any] = [node.name, *operands]
    match applied:
        case "add" | "sub", a, b:
            a, b = _as_sum(a), _as_sum(b)
            b = b and b.times(1 if node.name == "add" else -1)
            return a.plus(b.terms) if a and b else None
        case ("mul", Form() as x, float(number)) | ("mul", float(number), Form() as x):
            return x.times(number)
        case "div", Form() as x, float(number) if number:
            return x.times(1 / number)
        case "negate", Form() as x:
            return x.times(-1)
        case "exp" | "exp2", Form() as x:
            exponent = x.times(1 if node.name == "exp" else math.log(2))
            return exponent and Form(exponent.terms, is_exponential=True)
    return None


def _of_exponentials(node: GraphNode, operands: Sequence[Any]) -> Form | None:
    applied: list[Any] = [node.name, *operands]
    match applied:
        case "mul" | "div", a, b:
            a, b = _as_exponential(a), _as_exponential(b)
            b = b and b.times(1 if node.name == "mul" else -1)
            return a.plus(b.terms) if a and b else None
        case "integer_pow", Form() as x:
            return x.times(node.params["y"])
        case "power", Form() as x, float(number):
            return x.times(number)
        case "abs", Form() as x:
            return x
        case "log", Form() as x:
            return Form(x.terms)
    return None


def _as_sum(x: Form | float) -> Form | None:
    if isinstance(x, Form):
        return x
    return Form(frozenset()).plus([(_ONE, x)]) if math.isfinite(x) else None


def _as_exponential(x: Form | float) -> Form | None:
    if isinstance(x, Form):
        return x
    return Form(frozenset(), True).plus([(_ONE, math.log(x))]) if 0 < x < math.inf else None


def _masked(node: GraphNode, operands: Sequence[Any]) -> Form | None:
    places = [i for i, x in enumerate(operands) if isinstance(x, Form)]
    form: Form = operands[places[0]]
    scores = node.inputs[places[0]]
    if node.name == "add" and not form.is_exponential:
        return form.plus([(_Bias(node, scores, operands[1 - places[0]]), 1.0)])
    if node.name != "select" or len(operands) != 3 or places not in ([1], [2]):
        return None
    mask, keeps, fill = operands[0], places == [1], operands[3 - places[0]]
    if fill == (0 if form.is_exponential else -math.inf):
        return form.plus([(_Hiding(node, scores, mask, keeps), 1.0)])
    if form.is_exponential:
        return None
    return Form(frozenset([(_Filled(node, scores, mask, keeps, form.terms, fill), 1.0)]))


class Mask(NamedTuple):
    """A node that selects scores, or adds to them."""

    node: GraphNode
    scores: Value
    """The operand that it is applied to."""
    gain: float | None
    """What its result is multiplied by on the way to the exponential. None if it hides outright."""


class Proof(NamedTuple):
    masks: list[Mask]
    slope: float
    """What the root is multiplied by on its way to the exponential."""
    is_plain: bool
    """Whether its masks only hide outright, before the sum."""


def proved(form: Form, row: Strides, size: int) -> Proof | None:
    """Returns what the softmax of so many elements is taken of, or None if the form is none.

    It may then be set to 0 in whole rows, and where its own masks have left it no weight.
    """
    sums = [atom for atom, coefficient in form.terms if isinstance(atom, _LogSum)]
    if not form.is_exponential or len(sums) != 1:
        return None
    logits = sums[0].logits
    rest = form.plus([(sums[0], 1.0), *((a, -c) for a, c in logits if not isinstance(a, _Hiding))])
    hidings = {atom for atom, _ in rest.terms if isinstance(atom, _Hiding)}
    is_exact = all(a in hidings or (a == _ONE and abs(c) < _ROUNDING) for a, c in rest.terms)
    if not is_exact or not logits <= form.terms or not (slope := _slope(logits)):
        return None
    masks = list(_masks(logits, 1.0))
    zeroings = [atom for atom in hidings if (atom, 1.0) not in logits]
    without_weight = {(atom.other, atom.keeps) for atom, gain in masks if _hides(atom, gain)}
    for atom in zeroings:
        if (atom.other, atom.keeps) not in without_weight:
            if _varies_along(row, atom.other, size):
                return None
            masks.append((atom, 1.0))
    is_plain = not zeroings and all(isinstance(atom, _Hiding) for atom, _ in masks)
    return Proof(
        [Mask(a.node, a.scores, None if isinstance(a, _Hiding) else gain) for a, gain in masks],
        slope,
        is_plain,
    )


def _slope(terms: Terms) -> float:
    filled = (c * _slope(atom.kept) for atom, c in terms if isinstance(atom, _Filled))
    return dict(terms).get(_ROOT, 0) + sum(filled)


def _masks(terms: Terms, gain: float) -> Iterator[tuple[Any, float]]:
    for atom, coefficient in terms:
        if isinstance(atom, _Masking):
            yield atom, gain * coefficient
        if isinstance(atom, _Filled):
            yield from _masks(atom.kept, gain * coefficient)


def _hides(atom: Any, gain: float) -> bool:
    return isinstance(atom, _Filled) and isinstance(atom.fill, float) and atom.fill * gain <= HIDDEN


def _varies_along(row: Strides, mask: Other, size: int) -> bool:
    ((length, stride),) = row.runs or [(1, 1)]
    parts = mask.strides and mask.strides.by_axis((size // (length * stride), length, stride))
    return not parts or any(step for _, step in parts[1].runs)
