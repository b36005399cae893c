"""Proves that a value is a softmax, by the rules of exponentials and logarithms.

Each value is read as a sum of atoms with coefficients, or as the exponential of such a sum. Summing
exp(logits + shift) along a row gives exp(shift + LogSum(logits)), so a shift cancels whatever it
is. A value is a softmax if it comes to exp(logits - LogSum(logits)) and nothing else.

It may then be set to 0 in the rows whose logits are all minus infinity, as PyTorch's is.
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
_TRUTH_IF_HIDDEN = {"EQ": True, "NE": False, "LE": True, "GT": False}
_TRUTH_IF_HIDDEN_REVERSED = {"EQ": True, "NE": False, "GE": True, "LT": False}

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


class _Largest(Frozen):
    """A row's maximum of these terms."""

    value: Value
    of: Terms


class _Hidden(Frozen):
    """Booleans that have the value `truth` just where these terms come to minus infinity."""

    terms: Terms
    truth: bool


class _Empty(_Hidden):
    """The same for rows in which they do so throughout."""


class _Refilled(Frozen):
    """This atom is `kept`, but some number in the rows that are empty, so that they give no NaN."""

    kept: Terms
    empty: _Empty


class _Guarded(Frozen):
    """This is `form`, but 0 in the rows that are empty. No arithmetic may follow it."""

    form: Form
    empty: _Empty


class Form(Frozen):
    terms: Terms
    is_exponential: bool = False

    def varying(self) -> Terms:
        """Returns the terms that may differ along a row."""
        return frozenset(
            t for t in self.terms if t[0] == _ROOT or isinstance(t[0], _Masking | _Refilled)
        )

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

    def reduced(self, node: GraphNode, form: Hashable, terms: int) -> Hashable | None:
        if type(form) is _Hidden and node.params["by"] == ("and" if form.truth else "or"):
            return _Empty(form.terms, form.truth)
        if not isinstance(form, Form):
            return None
        has_no_floor = all(start.scalar == -math.inf for start in node.inputs[1:])
        if node.params["by"] == "max" and has_no_floor and not form.is_exponential:
            return Form(frozenset([(_Largest(node.outputs[0], form.terms), 1.0)]))
        if node.params["by"] in ("max", "min"):
            return _statistic(node)
        if node.params["by"] != "sum" or not form.is_exponential:
            return None
        logits = form.varying()
        return Form(form.terms - logits, True).plus([(_LogSum(logits), 1.0)])

    def applied(self, node: GraphNode, operands: Sequence[Any]) -> Hashable | None:
        varies = any(map(_varies, operands))
        if step := _guarding(node, operands):
            return step
        if any(isinstance(x, _Hidden | _Guarded) for x in operands):
            is_of_rows = not varies and not any(isinstance(x, Other) for x in operands)
            return _statistic(node) if is_of_rows else None
        if others := [x for x in operands if isinstance(x, Other)]:
            is_placed = varies and all(each.strides for each in others)
            return _masked(node, operands) if is_placed else None
        return _arithmetic(node, operands) or (None if varies else _statistic(node))


def _statistic(node: GraphNode) -> Form:
    return Form(frozenset([(node.outputs[0], 1.0)]))


def _varies(x: Any) -> bool:
    """Returns whether an operand's form may differ along a row."""
    return bool(x.varying()) if isinstance(x, Form) else type(x) in (_Hidden, _Guarded)


def _compared(x: Form, truth: bool | None) -> _Hidden | None:
    """Returns a comparison with minus infinity that has that value there, and the other above."""
    if truth is None or x.is_exponential:
        return None
    match list(x.terms):
        case [(_Largest(of=terms), 1.0)]:
            return _Empty(terms, truth)
    return _Hidden(x.terms, truth) if x.varying() else None


def _guarding(node: GraphNode, operands: Sequence[Any]) -> Hashable | None:
    """Returns the form of a step of a guard for empty rows, or None if the node is no such step."""
    applied: list[Any] = [node.name, *operands]
    match applied:
        case "compare", Form() as x, float(bound) if bound == -math.inf:
            return _compared(x, _TRUTH_IF_HIDDEN.get(node.params["direction"]))
        case "compare", float(bound), Form() as x if bound == -math.inf:
            return _compared(x, _TRUTH_IF_HIDDEN_REVERSED.get(node.params["direction"]))
        case "not", _Hidden() as hidden:
            return dataclasses.replace(hidden, truth=not hidden.truth)
        case "select", _Empty(truth=True) as empty, float(fill), Form() as x:
            return _in_empty_rows(x, fill, empty)
        case "select", _Empty(truth=False) as empty, Form() as x, float(fill):
            return _in_empty_rows(x, fill, empty)
    return None


def _in_empty_rows(x: Form, fill: float, empty: _Empty) -> Form | _Guarded | None:
    if not x.varying():
        return None
    if x.is_exponential:
        return _Guarded(x, empty) if fill == 0 else None
    return Form(frozenset([(_Refilled(x.terms, empty), 1.0)]))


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


def proved(form: Hashable, row: Strides, size: int) -> Proof | None:
    """Returns what the softmax of so many elements is taken of, or None if the form is none.

    It may then be set to 0 in whole rows, and where its own masks have left it no weight.
    """
    guard = None
    if isinstance(form, _Guarded):
        guard, form = form.empty, form.form
    if not isinstance(form, Form):
        return None
    sums = [atom for atom, coefficient in form.terms if isinstance(atom, _LogSum)]
    if not form.is_exponential or len(sums) != 1:
        return None
    logits = sums[0].logits
    rest = form.plus([(sums[0], 1.0), *((a, -c) for a, c in logits if not isinstance(a, _Hiding))])
    hidings = {atom for atom, _ in rest.terms if isinstance(atom, _Hiding)}
    is_exact = all(a in hidings or (a == _ONE and abs(c) < _ROUNDING) for a, c in rest.terms)
    if not is_exact or not logits <= form.terms:
        return None
    match list(logits):
        case [(_Refilled(kept, empty), gain)] if guard and guard.terms == empty.terms and gain > 0:
            logits = Form(frozenset()).plus((a, c * gain) for a, c in kept).varying()
    if _is_refilled(logits) or not (slope := _slope(logits)):
        return None
    if guard and not _is_positive_multiple(logits, guard.terms):
        return None
    masks = list(_masks(logits, 1.0))
    zeroings = [atom for atom in hidings if (atom, 1.0) not in logits]
    without_weight = {(atom.other, atom.keeps) for atom, gain in masks if _hides(atom, gain)}
    for atom in zeroings:
        if (atom.other, atom.keeps) not in without_weight:
            if _varies_along(row, atom.other, size):
                return None
            masks.append((atom, 1.0))
    is_plain = not (zeroings or guard) and all(isinstance(atom, _Hiding) for atom, _ in masks)
    return Proof(
        [Mask(a.node, a.scores, None if isinstance(a, _Hiding) else gain) for a, gain in masks],
        slope,
        is_plain,
    )


def _is_refilled(terms: Terms) -> bool:
    return any(
        isinstance(atom, _Refilled) or (isinstance(atom, _Filled) and _is_refilled(atom.kept))
        for atom, _ in terms
    )


def _is_positive_multiple(logits: Terms, tested: Terms) -> bool:
    """Returns whether the logits are so but for a constant, and so are hidden where those are."""
    own, other = dict(logits), {atom: c for atom, c in tested if atom != _ONE}
    if own.keys() != other.keys():
        return False
    first, *rest = (c / other[atom] for atom, c in own.items() if not isinstance(atom, _Hiding))
    return first > 0 and all(math.isclose(each, first, rel_tol=_ROUNDING) for each in rest)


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
