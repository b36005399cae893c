"""Gives each attention and each softmax the one additive mask that ttnn takes, whole and in DRAM.

What rests on weights and constants alone is made in the prelude. The rest is launched, once for all
the layers that share it. A softmax along another axis than the last is put between two transposes.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tessella.chips._description import whole_pages
from tessella.chips._formats import BLOCK_FLOATS
from tessella.compiler.plan._ir import Alias, Control, Host, Launch, Plan, Step
from tessella.core._meaning import Fused, Meaning, Ordinary, Permuted, Reordered
from tessella.core._stock import StockOp
from tessella.core._stored import Array
from tessella.core._tags import TTSIM
from tessella.core._tensor import Tensor
from tessella.core.graph._algebra import narrow_shape
from tessella.core.graph._graph import Graph, GraphNode, Value
from tessella.core.graph._lowered import graph_values
from tessella.core.graph._strides import Strides
from tessella.ops.attention import _reading as attention
from tessella.ops.attention._masks import Band, structure
from tessella.ops.attention._op import Attention
from tessella.ops.mask._op import Mask
from tessella.ops.mask._values import Effect, MaskStep, Worked, folded, stepped
from tessella.ops.softmax import _reading as softmax
from tessella.ops.softmax._op import Softmax
from tessella.ops.softmax._terms import Term
from tessella.ops.transpose._op import Transpose

Shape = tuple[int, ...]


def with_masks(plan: Plan) -> Plan:
    """Returns the plan whose attentions and softmaxes have the meanings that ttnn can call."""
    if not any(map(_is_ours, plan.launches())):
        return plan
    maker = _Maker(plan)
    return _with_wide_masks(dataclasses.replace(maker.body(plan), prelude=tuple(maker.prelude)))


def _with_wide_masks(plan: Plan) -> Plan:
    """An argument that only masks read is uploaded as bfloat16, whatever the policy's format."""
    masks, others = set[Array](), set[Array]()
    for launch in plan.launches():
        (masks if isinstance(launch.op, Mask) else others).update(x.stored for x in launch.inputs)
    given = (x for x in plan.arguments if x in masks - others and not x.is_placed)
    changes = {x: {"narrowed_to": "bfloat16"} for x in given if x.format in BLOCK_FLOATS}
    return plan.with_arrays(changes).fitted() if changes else plan


def _is_ours(step: Step) -> bool:
    if not (isinstance(step, Launch) and isinstance(op := step.op, Attention | Softmax)):
        return False
    return step.can_move and not (op.is_backward or op.is_empty or op.tiles)


class _Part(NamedTuple):
    """An array, with the four axes in which it broadcasts to the scores."""

    array: Array
    shape: Shape


class _Source(NamedTuple):
    """What one term is made of."""

    term: Term
    extent: Shape
    strides: Strides
    """Which element of that extent meets each score, in the kernel's order."""
    place: int | None
    """Its place among the launch's inputs. None if it is worked out from loaded ones."""

    def shape_in(self, scores: Shape) -> Shape | None:
        """Returns None unless it either varies or repeats along all of each axis."""
        axes = self.strides.by_axis(scores)
        kinds = [{bool(step) for _, step in axis.runs} for axis in axes or ()]
        if axes is None or any(len(each) > 1 for each in kinds):
            return None
        return tuple(size if True in kind else 1 for size, kind in zip(scores, kinds, strict=True))


class _Maker:
    _launch: Launch

    def __init__(self, plan: Plan) -> None:
        self.prelude = list(plan.prelude)
        self._loaded = {x for x in plan.arguments if x.is_weight}
        self._loaded.update(y for step in plan.prelude for y in step.outputs)
        steps = (step for body in plan.nested() for step in body.steps)
        self._makers = {y: step for step in steps for y in step.outputs}
        self._steps: list[Step] = []
        self._made: dict[Hashable, Array] = {}

    def body(self, plan: Plan) -> Plan:
        around, self._steps, known = self._steps, [], set(self._made)
        for step in plan.body:
            if isinstance(step, Control):
                bodies = tuple(map(self.body, step.bodies))
                self._steps.append(dataclasses.replace(step, bodies=bodies))
            elif isinstance(step, Launch) and _is_ours(step):
                self._launch, op = step, step.op
                made = self._attention(op) if isinstance(op, Attention) else self._softmax(op)
                self._steps += made or [step]
            else:
                self._steps.append(step)
        self._made = {k: y for k, y in self._made.items() if k in known or y in self._loaded}
        steps, self._steps = self._steps, around
        return dataclasses.replace(plan, body=tuple(steps))

    # The two kernels

    def _attention(self, op: Attention) -> list[Step] | None:
        launch = self._launch
        keys_and_masks = launch.inputs[1], *launch.inputs[3:]
        if op.needs_mask and all(x.stored.is_placed for x in keys_and_masks):
            return None  # ttnn reads a caller's own mask as it lies, and has a band for its cache
        if isinstance(reading := attention.reading_of(launch.meaning.core, op), str):
            return None
        _, rows, keys, _ = op.shape
        terms = reading.masking.terms if op.mask else []
        if (sources := self._sources(terms, reading.body, reading.scores, reading.order)) is None:
            return None
        users, inputs = 1, launch.inputs[:3]
        if op.needs_mask:
            if not (shapes := list(_attention_shapes(op, sources))):
                return None
            scores, users = shapes[0], shapes[0][0]
            parts = [self._part(each, reading.body, scores) for each in sources]
            effects = [each.term.effect for each in sources]
            if not op.mask:
                effects, parts = [Effect(-np.inf, keeps=True)], [self._band(op.band, scores)]
            whole: Shape = (1, 1, whole_pages(rows), whole_pages(keys))
            whole = (*scores[:3], whole[3]) if op.is_decode else whole
            mask = self._mask(list(zip(effects, parts, strict=True)), scores, whole)
            op = dataclasses.replace(
                op.with_mask(),
                users=users,
                scales_mask=reading.scale != 1,
                clears_rows=bool(op.mask) and reading.masking.zeroes_hidden_rows,
            )
            op, inputs = _with_last(op, 3, mask), (*inputs, mask)
        own = attention.OfMatrices(
            launch.meaning.core,
            reading.scale,
            reading.masking.zeroes_hidden_rows,
            reading.axes,
            users,
            op.band,
        )
        meaning: Meaning = own
        if isinstance(old := launch.meaning, Reordered):
            meaning = Reordered(own, (*old.operands[:3], ())[: len(inputs)], old.results)
        orders = (*(*launch.orders[:3], ())[: len(inputs)], launch.orders[-1])
        return [dataclasses.replace(self._like(op, meaning, inputs, own.recipe), orders=orders)]

    def _softmax(self, op: Any) -> list[Step] | None:
        launch, old = self._launch, self._launch.meaning
        if not (reading := softmax.reading_of(old.core, op.device)):
            return None
        x, (y,), root, masking = (
            launch.inputs[0],
            launch.outputs,
            reading.body.arguments[0],
            reading.masking,
        )
        stored = (isinstance(old, Reordered) and old.operands[0]) or tuple(range(len(root.shape)))
        made = (isinstance(old, Reordered) and old.results[0]) or tuple(range(len(root.shape)))
        order = (*(axis for axis in stored if axis != reading.axis), reading.axis)
        if (sources := self._sources(masking.terms, reading.body, root, order)) is None:
            return None
        *leading, width = (root.shape[axis] for axis in order)
        masks: list[Array] = []
        scores: Shape = (1, 1, math.prod(leading), width)
        if sources or masking.scale != 1:
            if not (shapes := list(_softmax_shapes(leading, width, sources))):
                return None
            scores = shapes[0]
            terms = [(each.term.effect, self._part(each, reading.body, scores)) for each in sources]
            is_row = all(part.shape[1:3] == (1, 1) for _, part in terms)
            whole = (scores[0], 1, 1) if is_row else (*scores[:2], whole_pages(scores[2]))
            masks.append(self._mask(terms, scores, (*whole, whole_pages(width))))
        own = softmax.OfRows(old.core, masking.scale, masking.zeroes_hidden_rows, scores)
        op = dataclasses.replace(op, operands=op.operands[:1], is_scaled=bool(masks))
        if masks:
            op = _with_last(op, 1, masks[0])
            op = dataclasses.replace(op, clears_rows=masking.zeroes_hidden_rows)
        before, after = tuple(map(stored.index, order)), tuple(map(order.index, made))
        given = x if order == stored else _permuted(x, before, x.format)
        written = "bfloat16" if y.format in BLOCK_FLOATS else y.format
        result = y if order == made else _permuted(y, tuple(map(made.index, order)), written)
        kernel = self._like(op, own, (given, *masks), own.recipe)
        steps: list[Step] = [dataclasses.replace(kernel, outputs=(result,))]
        if given is not x:
            steps.insert(0, self._transposing(x, before, given))
        return steps if result is y else [*steps, self._transposing(result, after, y)]

    def _like(self, op: StockOp, meaning: Meaning, inputs: Sequence[Array], recipe: Any) -> Launch:
        places = tuple(range(len(inputs)))
        changes: dict[str, Any] = {
            "op": op,
            "meaning": meaning,
            "recipe": recipe,
            "operands": places,
        }
        return dataclasses.replace(self._launch, inputs=tuple(inputs), **changes)

    def _transposing(self, x: Array, move: Shape, y: Array) -> Launch:
        arrays = {"operands": (x.tensor(x.shape),), "result": y.tensor()}
        op = self._op(Transpose, name="transpose", permutation=move, **arrays)
        return self._launch.beside(op, Permuted("transpose", (move,)), [x], [y])

    def _op(self, cls: type[StockOp], **fields: Any) -> StockOp:
        op = cls.open(self._launch.op.device, **fields)
        return op.within(self._launch.settings).pinned().known_as(TTSIM)

    # Terms

    def _sources(
        self, terms: Sequence[Term], body: Graph, root: Value, order: Shape
    ) -> list[_Source] | None:
        """Returns None if one is more than a view of an array that exists only at run time."""
        sources, inputs = [], self._launch.inputs
        for term in terms:
            value, place = term.source, None
            extent, stored = narrow_shape(value), tuple(range(len(value.shape)))
            if not all(inputs[i].is_loaded for i in _making(value, body)[1]):
                if value not in body.arguments:
                    return None
                place = body.arguments.index(value)
            if value in body.arguments:
                i = body.arguments.index(value)
                if inputs[i].shape == self._stored_shape(i, value):
                    stored = self._stored_order(i) or stored
                    extent = tuple(
                        inputs[i].extent[stored.index(axis)] for axis in range(len(stored))
                    )
                elif place is not None and (inputs[i].is_broadcast or self._stored_order(i)):
                    return None
            lying = _lying(extent, value.shape, stored if place is not None else sorted(stored))
            if not (own := term.strides(lying)) or (axes := own.by_axis(root.shape)) is None:
                return None
            strides = Strides.of(run for axis in order for run in axes[axis].runs)
            is_in_order = _varying(strides) == Strides.whole(math.prod(extent))
            if place is not None and not is_in_order:
                return None
            sources.append(_Source(term, extent, strides, place))
        return sources

    def _stored_order(self, place: int) -> Shape:
        meaning = self._launch.meaning
        return meaning.operands[place] if isinstance(meaning, Reordered) else ()

    def _stored_shape(self, place: int, value: Value) -> Shape:
        return tuple(value.shape[axis] for axis in self._stored_order(place)) or value.shape

    def _part(self, source: _Source, body: Graph, scores: Shape) -> _Part:
        shape, inputs = source.shape_in(scores) or scores, self._launch.inputs
        if source.place is not None:
            return _Part(inputs[source.place], shape)
        nodes, places = _making(value := source.term.source, body)
        arguments, orders = (
            [body.arguments[i] for i in places],
            list(map(self._stored_order, places)),
        )

        def make(*given: jax.Array) -> jax.Array:
            own = (
                x.transpose(np.argsort(o)) if o else x for x, o in zip(given, orders, strict=True)
            )
            shaped = (x.reshape(each.shape) for x, each in zip(own, arguments, strict=True))
            (x,) = graph_values(Graph(arguments, nodes, [value]), *shaped)
            narrow = jnp.asarray(x)[tuple(map(slice, source.extent))]
            return stepped("", 0, _varying(source.strides).arranged(narrow, shape), is_exact=True)

        key = (
            structure([value, *arguments]) if nodes else None,
            source.strides,
            source.extent,
            *orders,
        )
        return self._worked(key, make, [inputs[i] for i in places], shape)

    def _band(self, band: Band | None, scores: Shape) -> _Part:
        def make() -> jax.Array:
            rows, keys = jnp.indices(scores[2:], sparse=True)
            return jnp.asarray(band.visible(rows, keys) if band else 1, np.float32)[None, None]

        return self._worked(band, make, [], (1, 1, *scores[2:]))

    # The mask

    def _mask(self, terms: Sequence[tuple[Effect, _Part]], scores: Shape, whole: Shape) -> Array:
        """Returns one that is at least as large as `whole`, with its keys' padding hidden."""
        keys, unpadded = scores[3], tuple(map(min, whole, scores))

        def zeros() -> _Part:
            return self._worked("zeros", lambda: jnp.zeros(unpadded, np.float32), [], unpadded)

        def padding() -> jax.Array:
            row = jnp.where(jnp.arange(whole[3]) < keys, np.float32(0), np.float32(-np.inf))
            return jnp.broadcast_to(row, whole)

        mask = folded(terms, zeros, self._step)
        is_given = any(mask is part for _, part in terms) and not mask.array.is_loaded
        if is_given or mask.shape != np.broadcast_shapes((*mask.shape[:2], 1, 1), whole):
            base = self._worked(("padding", keys), padding, [], whole)
            mask = self._step("mask_spread", 0, mask, base)
        return mask.array

    def _step(self, name: str, number: float, *parts: _Part) -> _Part:
        inputs, shapes = [x for x, _ in parts], tuple(shape for _, shape in parts)
        first = (*shapes[0][:2], 1, 1) if name == "mask_spread" else shapes[0]
        shape, is_exact = np.broadcast_shapes(first, *shapes[1:]), not self._launch.settled
        meaning = MaskStep(name, number, shapes, tuple(x.extent for x in inputs), is_exact)
        key = name, number, shapes, is_exact
        return _Part(self._add(key, meaning, inputs, shape), shape)

    def _worked(
        self, key: Hashable, make: Callable[..., jax.Array], inputs: Sequence[Array], shape: Shape
    ) -> _Part:
        return _Part(self._add(key, Worked("mask", make), inputs, shape), shape)

    def _add(self, key: Hashable, meaning: Meaning, inputs: Sequence[Array], shape: Shape) -> Array:
        """Returns the result of a step, which is added unless an equal one has been."""
        key = key, shape, *map(self._identity, inputs)
        if key in self._made:
            return self._made[key]
        is_loaded = all(x.is_loaded for x in inputs)
        is_weight = is_loaded and any(x.is_weight for x in inputs)
        self._made[key] = y = Array(
            shape=shape,
            dtype="float32",
            narrowed_to="bfloat16",
            matrix=shape,
            is_weight=is_weight,
            is_constant=is_loaded and not is_weight,
        )
        if isinstance(meaning, MaskStep) and not is_loaded:
            pairs = zip(inputs, meaning.shapes, strict=True)
            operands = tuple(
                Tensor(own, "bfloat16") if x.is_loaded else x.tensor(own) for x, own in pairs
            )
            op = self._op(Mask, name=meaning.name, operands=operands, result=y.tensor())
            self._steps.append(self._launch.beside(op, meaning, inputs, [y]))
            return y
        step = Host(meaning=meaning, inputs=tuple(inputs), outputs=(y,), site=self._launch.site)
        if self._loaded.issuperset(inputs):
            self.prelude.append(step)
            self._loaded.add(y)
        else:  # a loop picks one layer's weights
            self._steps.append(step)
        return y

    def _identity(self, x: Array) -> Hashable:
        """Returns a key that is equal for the views and constants that each layer makes anew."""

        @functools.cache
        def visit(x: Array) -> Hashable:
            step = self._makers.get(x)
            if not (isinstance(step, Alias | Host) and isinstance(step.meaning, Ordinary | Fused)):
                return x
            if x.scalar is not None:
                return x.scalar, x.shape, x.dtype
            if isinstance(step.meaning, Fused) or step.meaning.name == "constant":
                return x
            how = step.meaning.name, str(step.meaning.attributes()), step.outputs.index(x)
            return *how, x.shape, x.dtype, *map(visit, step.inputs)

        return visit(x)


def _attention_shapes(op: Attention, sources: Sequence[_Source]) -> Iterator[Shape]:
    """Yields the ways to cut the heads into users, along which all masks broadcast."""
    heads, rows, keys, _ = op.shape
    for users in (n for n in range(1, op.k.shape[0] + 1) if not op.k.shape[0] % n):
        shape = (
            (users, 1, heads // users, keys)
            if op.is_decode
            else (users, heads // users, rows, keys)
        )
        fits = not op.is_decode or whole_pages(heads // users) == whole_pages(1)
        if fits and all(each.shape_in(shape) for each in sources):
            yield shape


def _softmax_shapes(
    leading: Sequence[int], width: int, sources: Sequence[_Source]
) -> Iterator[Shape]:
    """Yields the ways to see x in four axes along which all masks broadcast, as it is if it can."""
    *batch, rows = 1, *leading
    for cut in range(1, len(batch) + 2):
        shape = math.prod(batch[:cut]), math.prod(batch[cut:]), rows, width
        if all(each.shape_in(shape) for each in sources):
            yield shape


def _making(value: Value, body: Graph) -> tuple[list[GraphNode], list[int]]:
    """Returns the nodes that make the value, and the places of the arguments that they read."""
    needed, nodes = {value}, list[GraphNode]()
    for node in reversed(body.nodes):
        if needed.intersection(node.outputs):
            nodes.insert(0, node)
            needed.update(node.reads())
    return nodes, [place for place, x in enumerate(body.arguments) if x in needed]


def _lying(extent: Shape, shape: Shape, order: Sequence[int]) -> Strides:
    """Returns the strides of a broadcast of that extent, whose axes are stored in that order."""
    steps = {
        axis: math.prod(extent[i] for i in order[place + 1 :]) for place, axis in enumerate(order)
    }
    return Strides.of(
        (size, steps[axis] if extent[axis] > 1 else 0) for axis, size in enumerate(shape)
    )


def _varying(strides: Strides) -> Strides:
    return Strides.of(run for run in strides.runs if run[1])


def _with_last(op: Any, place: int, mask: Array) -> Any:
    """Returns the op with that mask as its last operand."""
    tensor = Tensor((math.prod(mask.shape[:-1]), mask.shape[-1]), "bfloat16")
    return op.relocated((*op.operands[:place], tensor), op.results)


def _permuted(like: Array, move: Shape, name: str) -> Array:
    shape = tuple(like.shape[axis] for axis in move)
    return Array(shape=shape, dtype=like.dtype, narrowed_to=name, matrix=shape)
