"""Launches the kernels that take attention's heads apart, and the one that joins them.

ttnn takes the queries, the keys and the values side by side in one tensor. So three projections of
one array become one wide matmul, and a rotary embedding or a norm of each head comes afterwards.
"""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tessella.chips._description import PAGE
from tessella.compiler.passes._projections import Projections
from tessella.compiler.plan._ir import Alias, Control, Host, Launch, Plan, Step
from tessella.core._meaning import Meaning, Permuted, Reordered, Viewed
from tessella.core._stored import Array
from tessella.ops.attention._op import Attention
from tessella.ops.heads._meaning import Apart
from tessella.ops.heads._op import Heads
from tessella.ops.norm._op import Norm
from tessella.ops.rope._op import Rope
from tessella.ops.transpose._op import Transpose

Order = tuple[int, ...]


def with_head_launches(plan: Plan) -> Plan:
    """Returns the plan in which attention's arrays are stored as a matrix for each head."""
    if not any(map(_has_heads, plan.launches())):
        return plan
    prelude = list(plan.prelude)
    loaded = {*plan.arguments, *(y for step in prelude for y in step.outputs)}
    rewritten = _rewritten(plan, prelude, loaded)
    return dataclasses.replace(rewritten, prelude=tuple(prelude))


def _has_heads(step: Step) -> bool:
    if not (isinstance(step, Launch) and isinstance(op := step.op, Attention)):
        return False
    return op.device.family == "tensix" and step.can_move and not (op.is_backward or op.is_empty)


def _rewritten(plan: Plan, prelude: list[Step], loaded: set[Array]) -> Plan:
    body = _Body(plan, Projections(plan, prelude, loaded))
    steps: list[Step] = []
    for step in plan.body:
        if isinstance(step, Control):
            bodies = tuple(_rewritten(each, prelude, loaded) for each in step.bodies)
            steps.append(dataclasses.replace(step, bodies=bodies))
        else:
            steps += body.around(step) if isinstance(step, Launch) and _has_heads(step) else [step]
    gone = body.projections.gone
    made = {y for step in steps if step not in gone for y in step.outputs}
    lost = {y for step in gone for y in step.outputs} - made
    kept = (s for s in steps if s not in gone and not _views_any(s, lost))
    return dataclasses.replace(plan, body=tuple(kept))


def _views_any(step: Step, arrays: set[Array]) -> bool:
    return isinstance(step, Alias) and step.inputs[0].stored in arrays


class _Operand(NamedTuple):
    """The queries, the keys or the values, on their way to attention."""

    source: Array
    """The array in which a token's heads are side by side."""
    shape: tuple[int, int, int, int]
    """Its sequences, tokens, heads and width."""
    later: tuple[Launch, ...]
    """The launches on each head that are put off until the heads are apart, in order."""


class _Body:
    def __init__(self, plan: Plan, projections: Projections) -> None:
        self.projections = projections
        self._makers = {y: step for step in plan.body for y in step.outputs}
        work = (step for step in plan.body if not isinstance(step, Alias))
        read = (*(x for step in work for x in step.reads()), *plan.results)
        self._readers = collections.Counter(x.stored for x in read)
        self._only_returned = {y.stored for y in plan.results if self._readers[y.stored] == 1}
        self._steps: list[Step] = []

    def around(self, attention: Launch) -> list[Step]:
        """Returns the launch, between the steps that bring its arrays to its order and back."""
        meaning, self._steps, self._attention = attention.meaning, [], attention
        inputs, (result,) = list(attention.inputs), attention.outputs
        is_reordered = isinstance(meaning, Reordered)
        orders = list(meaning.operands) if is_reordered else [()] * len(inputs)  # type: ignore[attr-defined]
        made: Order = meaning.results[0] if is_reordered else ()  # type: ignore[attr-defined]
        wanted = attention.orders or (*orders, made)
        moves = [_move(orders[i], wanted[i], len(inputs[i].shape)) for i in range(3)]
        inputs[:3], orders[:3] = self._by_heads(inputs[:3], moves), wanted[:3]
        back = _move(wanted[-1], made, len(result.shape))
        own = _permuted(result, _move(made, wanted[-1], len(result.shape)))
        outputs = (result if back == tuple(sorted(back)) else own,)
        op: Any = attention.op
        self._steps.append(
            dataclasses.replace(
                attention,
                op=dataclasses.replace(op, splits=(), joins=False, sequences=1),
                meaning=Reordered(meaning.core, tuple(orders), (wanted[-1],)),
                inputs=tuple(inputs),
                outputs=outputs,
            )
        )
        if outputs[0] is own:
            self._join(own, back, result)
        return self._steps

    # Before attention

    def _by_heads(self, arrays: Sequence[Array], moves: Sequence[Order]) -> list[Array]:
        op: Any = self._attention.op
        found, apart = list(arrays), dict[int, _Operand]()
        for place, (x, move) in enumerate(zip(arrays, moves, strict=True)):
            is_projected = any(op.splits[place : place + 1])
            is_stored_so = not is_projected and x.stored not in self._makers
            if shape := None if is_stored_so else _side_by_side(x.shape, move, is_projected):
                apart[place] = self._traced(x, shape)
            elif move != tuple(sorted(move)):
                is_free = is_stored_so or not _moves_elements(x.shape, move)
                found[place] = self._transposed(x, move, is_free=is_free)
        for place, heads in self._apart(apart).items():
            for launch in apart[place].later:
                heads = self._on_heads(launch, heads)
            wanted = tuple(arrays[place].shape[axis] for axis in moves[place])
            found[place] = self._view(heads, wanted, arrays[place].dtype)
        return found

    def _traced(self, x: Array, shape: tuple[int, int, int, int]) -> _Operand:
        """Goes back over the launches that work on each head alone."""
        later: list[Launch] = []
        while (launch := self._on_each_head(x, shape)) is not None:
            later, x = [launch, *later], launch.inputs[0]
        return _Operand(x, shape, tuple(later))

    def _on_each_head(self, x: Array, shape: Sequence[int]) -> Launch | None:
        launch = self._makers.get(x.stored)
        if not (isinstance(launch, Launch) and isinstance(launch.op, Rope | Norm)):
            return None
        is_plain = not isinstance(launch.meaning, Reordered) or _is_written_by_heads(launch)
        is_alone = (
            self._readers[x.stored] == 1 and len(launch.outputs) == 1 and not x.stored.is_placed
        )
        shapes = {each.shape[-3:] for each in (launch.inputs[0], *launch.outputs)}
        others_are_smaller = all(each.size < x.size for each in launch.inputs[1:])
        is_by_heads = (
            shapes == {tuple(shape[1:])} and x.size == x.stored.size and others_are_smaller
        )
        is_same = self.projections.is_plain_view(x)
        can_wait = launch.can_move and is_plain and is_alone and is_by_heads and is_same
        return launch if can_wait else None

    def _apart(self, operands: dict[int, _Operand]) -> dict[int, Array]:
        """Takes as many as it can apart in one launch: all three, or else each alone."""
        sources = [each.source for each in operands.values()]
        shapes = [each.shape for each in operands.values()]
        are_alike = len({(*shape[:2], shape[3]) for shape in shapes}) == 1
        are_whole = len(operands) == 3 and not operands[0].shape[3] % PAGE
        if are_whole and are_alike and shapes[1] == shapes[2]:
            joined = self.projections.joined(sources, self._attention, self._steps)
            if joined:
                return dict(zip(operands, self._created(joined, operands.values()), strict=True))
        return {place: self._created(x.source, [x])[0] for place, x in operands.items()}

    def _created(self, joined: Array, operands: Any) -> list[Array]:
        shapes = [(b, heads, t, width) for b, t, heads, width in (x.shape for x in operands)]
        outputs = [_new(joined, shape) for shape in shapes]
        tensors = [y.tensor((b * h, t, w)) for y, (b, h, t, w) in zip(outputs, shapes, strict=True)]
        rows = shapes[0][0] * shapes[0][2]
        source = joined.tensor((1, rows, joined.size // rows))
        op = self._heads("create_heads", shapes[0][0]).relocated([source], tensors)
        self._launch(op, Apart(tuple(shapes)), joined, outputs)
        return outputs

    def _on_heads(self, launch: Launch, heads: Array) -> Array:
        """Adds the launch again, for an operand whose heads are apart."""
        x, (y,), meaning = launch.inputs[0], launch.outputs, launch.meaning
        order = _heads_and_tokens_swapped(len(y.shape))
        if isinstance(meaning, Reordered):  # back in the model's own order
            meaning = Reordered(meaning.inner, ((), *meaning.operands[1:]), ((),))
        else:
            meaning = Reordered(meaning, (order, *[()] * len(launch.inputs[1:])), (order,))
        given, made = self._view(heads, _permuted(x, order).shape, x.dtype), _permuted(y, order)
        first, *others = launch.op.operands
        first, result = (
            dataclasses.replace(t, shape=made.shape) for t in (first, *launch.op.results)
        )
        self._steps.append(
            dataclasses.replace(
                launch,
                op=launch.op.relocated([first, *others], [result]),
                meaning=meaning,
                inputs=(given, *launch.inputs[1:]),
                outputs=(made,),
            )
        )
        self.projections.gone.add(launch)
        return made

    # After it

    def _join(self, x: Array, move: Order, result: Array) -> None:
        """The result's memory is its own, since other steps view it."""
        inverse = tuple(map(move.index, range(len(move))))
        attention: Any = self._attention.op
        shape = _side_by_side(result.shape, inverse, attention.joins)
        if not (attention.joins or _moves_elements(x.shape, move)):
            self._in_place_of(result, move)
        elif result in self._only_returned and not result.is_placed:  # the caller takes it so
            arrays: Any = {"inputs": (x,), "outputs": (result,), "site": self._attention.site}
            self._steps.append(Host(meaning=Permuted("transpose", (move,)), **arrays))
        elif shape:
            batch, tokens, heads, width = shape
            tensor = x.tensor((batch * heads, tokens, width))
            op = self._heads("concat_heads", batch).relocated([tensor], [tensor])
            self._launch(op, Permuted(op.name, (move,)), x, [result])
        else:
            self._launch(self._transpose(x, move), Permuted("transpose", (move,)), x, [result])

    def _in_place_of(self, result: Array, move: Order) -> None:
        """Has attention write the result itself, since only axes of size 1 are elsewhere."""
        launch: Any = self._steps.pop()
        own = launch.meaning.results[0] or tuple(range(len(move)))
        meaning = dataclasses.replace(launch.meaning, results=(tuple(own[axis] for axis in move),))
        self._steps.append(dataclasses.replace(launch, meaning=meaning, outputs=(result,)))

    # Steps

    def _transposed(self, x: Array, move: Order, *, is_free: bool) -> Array:
        """What the caller holds, such as a cache, is taken to be stored by heads already."""
        meaning, y = Permuted("transpose", (move,)), _permuted(x, move)
        if not is_free:
            self._launch(self._transpose(x, move), meaning, x, [y])
            return y
        y = x.viewed(dataclasses.replace(x, shape=y.shape), tuple(x.extent[axis] for axis in move))
        self._steps.append(
            Alias(meaning=meaning, inputs=(x,), outputs=(y,), site=self._attention.site)
        )
        return y

    def _view(self, x: Array, shape: tuple[int, ...], dtype: str) -> Array:
        if (shape, dtype) == (x.shape, x.dtype):
            return x
        y = Array(shape=shape, dtype=dtype, base=x.stored)
        site = self._attention.site
        self._steps.append(
            Alias(meaning=Viewed(shape, dtype), inputs=(x,), outputs=(y,), site=site)
        )
        return y

    def _heads(self, name: str, sequences: int) -> Heads:
        op: Any = self._attention.op
        fields = {"operands": (), "result": op.result, "left_open": op.left_open}
        heads: Heads = op.launching(Heads, name=name, sequences=sequences, **fields)
        return heads.pinned()

    def _transpose(self, x: Array, move: Order) -> Transpose:
        op: Any = self._attention.op
        arrays = {"operands": (x.tensor(x.shape),), "result": _permuted(x, move).tensor()}
        fields = {"name": "transpose", "permutation": move, "left_open": op.left_open}
        transpose: Transpose = op.launching(Transpose, **fields, **arrays)
        return transpose.pinned()

    def _launch(
        self, op: Heads | Transpose, meaning: Meaning, x: Array, ys: Sequence[Array]
    ) -> None:
        self._steps.append(self._attention.beside(op, meaning, [x], ys))


def _heads_and_tokens_swapped(rank: int) -> Order:
    return *range(rank - 3), rank - 2, rank - 3, rank - 1


def _is_written_by_heads(launch: Launch) -> bool:
    """Returns whether the model has its heads apart already, and shares its tables among them."""
    meaning: Any = launch.meaning
    swapped = _heads_and_tokens_swapped(len(launch.outputs[0].shape))
    others = zip(launch.inputs[1:], meaning.operands[1:], strict=True)
    are_shared = all(x.extent[-2] == 1 for x, order in others if order)
    return meaning.operands[0] == meaning.results[0] == swapped and are_shared


def _move(source: Order, target: Order, rank: int) -> Order:
    """Returns the permutation that takes an array from one order to another."""
    return tuple(map((source or tuple(range(rank))).index, target or range(rank)))


def _moves_elements(shape: Sequence[int], move: Order) -> bool:
    axes = [axis for axis in move if shape[axis] > 1]
    return axes != sorted(axes)


def _side_by_side(
    shape: Sequence[int], move: Order, is_projected: bool
) -> tuple[int, int, int, int] | None:
    """Returns the sequences, tokens, heads and width, if the move only takes heads apart.

    One token's heads are in order already, but a projection has them in one row.
    """
    *others, tokens, width = move
    is_rest_in_order = not _moves_elements(shape, (*others, width))
    if not (is_rest_in_order and math.prod(shape[width + 1 :]) == 1):
        return None
    if not (is_projected or _moves_elements(shape, move)):
        return None
    heads = math.prod(shape[axis] for axis in others if axis > tokens)
    return math.prod(shape[:tokens]), shape[tokens], heads, shape[width]


def _new(like: Array, shape: tuple[int, ...]) -> Array:
    return Array(shape=shape, dtype=like.dtype, narrowed_to=like.format, matrix=shape)


def _permuted(like: Array, move: Order) -> Array:
    return _new(like, tuple(like.shape[axis] for axis in move))
