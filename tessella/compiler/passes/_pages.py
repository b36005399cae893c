"""Brings each array to the shape, the layout and the format in which a ttnn call needs it.

ttnn pads each matrix to whole pages, so [8, 197, 768] and [1576, 768] are different tensors, and
going from one to the other takes launches. Most kernels work on rows however they are grouped. So
the arrays that such kernels join are grouped alike, in the way that the others ask for most.

What a call needs in another form is converted once, by launches that are priced like any other.
The host uploads an argument in each form that is asked for.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tessella.chips._formats import BLOCK, BLOCK_FLOATS
from tessella.compiler.plan._ir import (
    Alias,
    Branch,
    Control,
    Host,
    Launch,
    Loop,
    Plan,
    Step,
    changing,
)
from tessella.core._meaning import Ordinary, Stored, Viewed
from tessella.core._op import Op
from tessella.core._stock import StockOp
from tessella.core._stored import Array
from tessella.core._tags import MODELLED, TTSIM
from tessella.core._tensor import Tensor
from tessella.core._ttnn_calls import ANY_SHAPE, Call, NoCallError, Operand, Pages, Result, Shape
from tessella.core.exact._as_written import cast_to
from tessella.ops.copy._op import Copy
from tessella.ops.elementwise._op import Elementwise
from tessella.ops.rows._op import RowOp
from tessella.ops.transpose._op import Transpose


def with_pages(plan: Plan) -> Plan:
    """Returns the plan in which each launch finds its arrays as ttnn takes them."""
    return _Paging(plan).plan()


class _Form(NamedTuple):
    """How an array is stored."""

    pages: Pages
    is_tiled: bool
    format: str


class _Needs(NamedTuple):
    """What a launch's calls ask of the arrays on the chip, and what they give."""

    operands: Sequence[Operand]
    results: Sequence[Result]


class _Paging:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._given = plan, plan.given
        self._views = {
            y: step for body in plan.nested() for step in body.body for y in step.outputs if y.base
        }
        generated = (each for each in plan.launches() if _is_generated(each))
        self._unplaced = {y for each in generated for y in each.outputs if not y.home}
        """What stays as its kernel makes it, although the caller has not said how it must lie."""
        self._needs = {each: needs for each in plan.launches() if (needs := self._needs_of(each))}
        others = (each for each in plan.launches() if each.can_move and each not in self._needs)
        self._uncalled = {y for each in others for y in each.outputs if not y.is_placed}
        """What kernels make that have no call. They group its rows as its first reader does."""
        self._rows = _grouped_rows(self._needs)
        self._forms: dict[Array, _Form] = {}
        self._wanted: dict[Array, str] = {}
        """The format that an array's readers expect, where it is stored in another."""
        self._is_rounded: dict[Array, bool] = {}
        """Those that are due a cast to the plan's format, and whether the chip's values have it."""
        self._steps: list[Step] = []
        self._converted: dict[tuple[object, ...], Array] = {}
        self._successors: dict[Array, Array] = {}
        """For an array that was converted before a step changed it in place, that conversion."""
        self._rebased: dict[Array, Array] = {}

    def plan(self) -> Plan:
        plan = self._body(self._plan)
        changes = {x: _fields(x, form) for x, form in self._forms.items()}
        change = changing(changes)
        return plan.with_each(change).fitted()

    def _body(self, plan: Plan, carried: Sequence[Array] = ()) -> Plan:
        """`carried` is the arrays that its results become, if it is a loop's or a branch's."""
        around = self._steps, self._converted
        self._steps, self._converted = [], dict(self._converted)
        beside = next(plan.launches(), None) or next(self._plan.launches(), None)
        for given in plan.body:
            step = self._following_updates(given)
            if isinstance(step, Launch) and isinstance(given, Launch) and given in self._needs:
                beside = step
                self._launch(step, self._needs[given])
            elif isinstance(step, Launch | Control) and beside:
                self._other(step, step if isinstance(step, Launch) else beside)
            else:
                self._steps.append(step)
        updated = itertools.zip_longest(map(self._updated, plan.results), carried)
        results = [self._returned(y, plan, beside, x) if beside else y for y, x in updated]
        steps, (self._steps, self._converted) = self._steps, around
        return dataclasses.replace(plan, body=tuple(steps), results=tuple(results))

    def _is_placed(self, x: Array) -> bool:
        return x.stored.is_placed and x.stored not in self._unplaced

    def _needs_of(self, launch: Launch) -> _Needs | None:
        """Returns None if the launch has no call, or if its caller has said how its arrays lie."""
        if launch.op.is_empty or any(y.base for y in launch.outputs):
            return None
        arrays = (x for x in (*launch.inputs, *launch.outputs) if not x.is_weight)
        is_open = launch.can_move and not any(map(self._is_placed, arrays))
        calls = _calls_of(launch) if is_open or _is_generated(launch) else ()
        parts = {part for call in calls for part in call.parts() if isinstance(part, Operand)}
        on_chip = (each for each in parts if not launch.inputs[each.place].is_loaded)
        results = [result for call in calls for result in call.results]
        return _Needs(sorted(on_chip, key=lambda each: each.place), results) if calls else None

    # Steps

    def _other(self, step: Launch | Control, beside: Launch) -> None:
        """A kernel that has no call takes pages in any shape. A loop carries one matrix."""
        is_flat = isinstance(step, Control)
        carried = step.bodies[1].arguments if isinstance(step, Loop) else ()
        pairs = itertools.zip_longest(step.inputs, carried)
        inputs = tuple(self._in_pages(x, beside, own, is_flat=is_flat) for x, own in pairs)
        changed = {y.base for y in step.outputs}
        for x, converted in zip(step.inputs, inputs, strict=True):
            if x.stored in changed and converted.stored is not x.stored:
                self._successors[x.stored] = converted.stored
        if isinstance(step, Control):
            onward = step.outputs if isinstance(step, Branch) else ()
            ends = [(), carried] if carried else [onward] * len(step.bodies)
            bodies = map(self._body, step.bodies, ends)
            step = dataclasses.replace(step, bodies=tuple(bodies))
        elif isinstance(op := step.op, Copy) and op.name == "reshape":
            is_of_pages = op.device.family == "tensix" and not op.is_empty
            step = dataclasses.replace(step, op=dataclasses.replace(op, is_of_pages=is_of_pages))
        outputs = tuple(map(self._updated, step.outputs))
        self._steps.append(dataclasses.replace(step, inputs=inputs, outputs=outputs))
        if stale := {y.base for y in outputs if y.base}:
            self._converted = {
                key: y
                for key, y in self._converted.items()
                if not (isinstance(key[0], Array) and key[0].stored in stale)
            }

    def _following_updates(self, step: Step) -> Step:
        """Returns the step with each view in the memory that updates in place have changed."""
        if not any(x.base in self._successors for x in (*step.inputs, *step.outputs)):
            return step
        inputs, outputs = (tuple(map(self._updated, each)) for each in (step.inputs, step.outputs))
        step = dataclasses.replace(step, inputs=inputs, outputs=outputs)
        self._views |= {y: step for y in outputs if y.base}
        return step

    def _updated(self, x: Array) -> Array:
        if x.base not in self._successors:
            return x
        if x not in self._rebased:
            moved = dataclasses.replace(x, base=self._successors[x.stored])
            self._rebased[x] = self._updated(moved)
        return self._rebased[x]

    def _in_pages(self, x: Array, beside: Launch, carried: Array | None, *, is_flat: bool) -> Array:
        """What a generated kernel has made takes the format of the array that carries it on."""
        held = self._forms.get(x.stored)
        if held is None or x.stored in self._plan.arguments:
            return x
        pages = Pages(_width(x.extent), 0) if is_flat and not _is_a_part(x) else held.pages
        name = carried.format if carried and x.stored in self._unplaced else self._wanted_format(x)
        form = _Form(pages, True, name)
        return x if form == held else self._as(x, form, beside)

    def _returned(self, y: Array, plan: Plan, beside: Launch, carried: Array | None) -> Array:
        """The host reads any layout, but a result must be rounded, and be all of a tensor."""
        if plan is not self._plan:
            return self._in_pages(y, beside, carried, is_flat=True)
        if y.stored not in self._forms or y.stored in plan.arguments:
            return y
        y = self._whole(y, beside)
        held = self._forms[y.stored]
        is_due = y.stored in self._is_rounded
        return self._as(y, held._replace(format=y.format), beside) if is_due else y

    def _launch(self, launch: Launch, needs: _Needs) -> None:
        op, inputs = launch.op, list(launch.inputs)
        planned = [self._wanted_format(inputs[each.place]) for each in needs.operands]
        formats = self._formats(launch, needs, planned)
        width, rows = self._common_pages(launch, needs)

        def form(shape: Shape, size: int, is_tiled: bool, name: str) -> _Form:
            if shape[0] < 0:
                shape = Pages(width if shape == ANY_SHAPE else shape[-1], rows).shape(size)
            pages = Pages.of(shape, is_tiled=is_tiled)
            return _Form(pages, is_tiled, name if is_tiled else _by_rows(name))

        for operand, name in zip(needs.operands, formats, strict=False):
            x = launch.inputs[operand.place]
            size = operand.size_of(x)
            x = self._spread(x, launch) if size > math.prod(x.extent) else x
            inputs[operand.place] = self._as(
                x, form(operand.shape, size, operand.is_tiled, name), launch
            )
        for y, result in zip(launch.outputs, needs.results, strict=True):
            name = formats[-1] if formats[-1] and _is_float(y.format) else y.format
            self._forms[y] = written = form(
                result.shape, math.prod(y.extent), result.is_tiled, name
            )
            if _only_moves(op):
                if not (result.keeps_blocks and set(planned) <= {y.format}):
                    self._wanted[y] = written.format
            elif written.format != y.format:
                self._is_rounded[y] = bool(launch.bound)
            elif y.format in BLOCK_FLOATS and not _keeps_blocks(
                written.pages.width, _width(y.extent)
            ):
                self._wanted[y] = "bfloat16"  # which keeps its values in any other blocks
        moved = dataclasses.replace(launch, inputs=tuple(inputs))
        self._steps.append(dataclasses.replace(moved, op=self._seen(moved, needs)))

    def _formats(self, launch: Launch, needs: _Needs, planned: Sequence[str]) -> list[str]:
        """Returns the format of each operand and last that of the results, or "" for their own."""
        op, stated = launch.op, [each.dtype for each in needs.operands]
        if not launch.can_move:
            tensors = dict(zip(launch.operands, op.operands, strict=True))
            return [*(tensors[each.place].dtype for each in needs.operands), ""]
        if _only_moves(op):
            floats = list(filter(_is_float, planned))
            common = max(floats, key=_bytes, default="")
            if common in BLOCK_FLOATS and not all(each.keeps_blocks for each in needs.results):
                common = "bfloat16"
            own = [common if _is_float(name) else name for name in planned]
            table = "bfloat16" if any(stated) and launch.inputs[0].stored in self._forms else ""
            return [*(a or b for a, b in zip(stated, own, strict=True)), table or common]
        places = [each.place for each in needs.operands]
        working = (
            _with_formats(launch, dict(zip(places, planned, strict=True))).working_format or ""
        )
        takes_one = isinstance(op, Elementwise)
        formats = [
            working
            if working and (place == launch.operands[0] or takes_one) and "int" not in name
            else name
            for place, name in zip(places, planned, strict=True)
        ]
        return [*(a or b for a, b in zip(stated, formats, strict=True)), working]

    def _common_pages(self, launch: Launch, needs: _Needs) -> Pages:
        """Returns how the arrays lie whose shape the call leaves open."""
        given = [launch.inputs[each.place] for each in needs.operands if each.shape == ANY_SHAPE]
        held = (self._forms.get(x.stored) for x in given if not (_is_a_part(x) or x.is_broadcast))
        made = launch.outputs[0]
        width = next(
            (form.pages.width for form in held if form), _width(made.matrix or made.extent)
        )
        is_by_blocks = made.format in BLOCK_FLOATS
        if (is_by_blocks and not _keeps_blocks(width, _width(made.extent))) or math.prod(
            made.extent
        ) % width:
            width = _width(made.extent)
        open_ones = _open_arrays(launch, needs)
        return Pages(width, next((self._rows[x] for x in open_ones if x in self._rows), 0))

    def _seen(self, launch: Launch, needs: _Needs) -> Op:
        """An op that takes any shape sees its arrays as they are stored."""
        op = launch.op
        if isinstance(op, Copy | Transpose) and not all(x.is_tiled for x in needs.operands):
            op = dataclasses.replace(op, by_rows=True)
        loaded = [i for i, x in enumerate(launch.read) if x.is_weight or x.is_constant]
        if isinstance(op, Elementwise) and needs.results[0].shape == ANY_SHAPE:
            pages = self._forms[launch.outputs[0]].pages
            shape, size = (op.result.size // pages.width, pages.width), op.result.size

            def stored(x: Tensor) -> Tensor:
                is_other = x.size == size == math.prod(shape) and _width(x.shape) != pages.width
                return dataclasses.replace(x, shape=shape) if is_other else x

            op = op.relocated(list(map(stored, op.operands)), list(map(stored, op.results)))
        if isinstance(op, Elementwise) and op.writes_its_operands_format:
            name = self._forms[launch.outputs[0]].format
            widened = {launch.operands[i]: name for i in loaded if _is_float(name)}
            op = _with_formats(dataclasses.replace(launch, op=op), widened)
        settled = launch.settled
        is_as_settled = settled is None or settled.working_format == (
            op.working_format and self._forms[launch.outputs[0]].format
        )
        if settled and op.name == "mul":  # its operands' formats decide which unit multiplies
            given = (self._forms.get(x.stored) for x in launch.read)
            pairs = zip(given, settled.operands, strict=False)
            is_as_settled &= all(form.format == x.dtype for form, x in pairs if form)
        return op if is_as_settled or op.best_bits != TTSIM else op.known_as(MODELLED)

    # Conversions

    def _wanted_format(self, x: Array) -> str:
        """A view whose rows cut a block float's blocks keeps its values only as bfloat16."""
        name = self._wanted.get(x.stored, x.format)
        is_recut = not _keeps_blocks(_width(x.stored.extent), _width(x.extent))
        is_made = x.stored in self._is_rounded
        return "bfloat16" if name in BLOCK_FLOATS and is_recut and is_made else name

    def _as(self, x: Array, form: _Form, beside: Launch) -> Array:
        """Returns an array with the elements of x that is stored in that form."""
        if x.stored in self._given and not x.stored.is_placed:
            # The host rounds it to the plan's format, also for a call that works in a wider one.
            is_wider = _is_float(x.format) and _bytes(form.format) > _bytes(x.format)
            is_widened = is_wider and form.is_tiled and beside.can_move
            x = self._uploaded(x, form._replace(format=x.format) if is_widened else form, beside)
        own = self._form_of(x)
        differs_in_rows = own._replace(pages=Pages(own.pages.width, form.pages.rows)) == form
        if x.stored in self._uncalled and differs_in_rows and not _is_a_part(x):
            self._forms.setdefault(x.stored, form)
        if (key := _key(x, form)) not in self._converted:
            self._converted[key] = self._convert(self._whole(x, beside), form, beside)
        return self._converted[key]

    def _uploaded(self, x: Array, form: _Form, beside: Launch) -> Array:
        """Returns an argument in that form: itself if that is its first, or else another upload."""
        if not _is_a_part(x) and self._forms.setdefault(x.stored, form) == form:
            return x
        if (key := _key(x, form)) not in self._converted:
            self._converted[key] = y = self._new(x, form)
            self._steps.append(Host(meaning=Stored(), inputs=(x,), outputs=(y,), site=beside.site))
        return self._converted[key]

    def _form_of(self, x: Array) -> _Form:
        """What no call has made is one matrix, in the shape that its kernel gave it."""
        stored = x.stored
        own = _Form(Pages(_width(stored.matrix or stored.extent), 0), stored.is_tiled, x.format)
        return self._forms.get(stored, own)

    def _convert(self, x: Array, form: _Form, beside: Launch) -> Array:
        held = self._form_of(x)
        if _is_a_part(x) or self._is_placed(x):  # its caller has said how it lies
            return x
        changes_kind = _is_float(held.format) != _is_float(form.format) and held.format != "bool"
        if x.stored in self._is_rounded:
            x = self._step(x, held._replace(format=x.format), "cast", beside)
        elif held.is_tiled and changes_kind:
            x = self._step(x, held._replace(format=form.format), "cast", beside)
        held = self._form_of(x)
        needs_cast = _by_rows(held.format) != _by_rows(form.format)
        if needs_cast and not form.is_tiled:  # only pages can be cast
            x = self._convert(x, _Form(held.pages, True, form.format), beside)
            held = self._form_of(x)
        if (held.pages, held.is_tiled) != (form.pages, form.is_tiled):
            rows = _Form(Pages(held.pages.width, 0), False, _by_rows(held.format))
            x = self._step(x, rows, "untilize", beside) if held.is_tiled else x
            x = self._step(x, rows._replace(pages=Pages(form.pages.width, 0)), "reshape", beside)
            if form.is_tiled:
                name = rows.format if needs_cast else form.format
                x = self._step(x, form._replace(format=name), "tilize", beside)
        return self._step(x, form, "cast", beside)

    def _step(self, x: Array, form: _Form, name: str, beside: Launch) -> Array:
        """Launches one conversion, unless x has that form."""
        held, size = self._form_of(x), math.prod(x.extent)
        if held == form or (name == "cast" and {held.format, form.format} == {"bool", "bfloat16"}):
            return x
        y = self._new(x, form)
        tiled = held if name == "untilize" else form
        shapes = [
            each.pages.shape(size)
            for each in ((held, form) if name == "reshape" else (tiled, tiled))
        ]
        source, made = Tensor(shapes[0], held.format), Tensor(shapes[1], form.format)
        cls = Elementwise if name == "cast" else Copy
        op = cls.open(beside.op.device, name=name, operands=(source,), result=made)
        rounds = name == "cast" and self._is_rounded.get(x.stored)
        op = op.within(beside.settings).pinned().known_as(TTSIM)
        self._steps.append(beside.beside(op, Stored(cast_to(op) if rounds else None), [x], [y]))
        return y

    def _new(self, like: Array, form: _Form) -> Array:
        own: dict[str, Any] = {"narrow_shape": like.narrow_shape, "matrix": like.extent}
        y = Array(shape=like.shape, dtype=like.dtype, order=like.order, **own)
        self._forms[y], self._wanted[y] = form, form.format
        return y

    def _spread(self, x: Array, beside: Launch) -> Array:
        """Returns an array that has each element of a broadcast."""
        key = x, "spread"
        if key not in self._converted:
            y = Array(
                shape=x.shape, dtype=x.dtype, order=x.order, narrowed_to=self._wanted_format(x)
            )
            self._converted[key] = self._copied(x, y, Stored(), beside)
        return self._converted[key]

    def _whole(self, x: Array, beside: Launch) -> Array:
        """Returns x as all of a tensor. For ttnn, a slice of what a launch has made is a copy."""
        view = self._views.get(x)
        if not (_is_a_part(x) and isinstance(view, Alias) and x.stored in self._forms):
            return x
        if view.meaning.name == "dynamic_slice" or x.stored in self._plan.arguments:
            return x
        if (key := (x, "whole")) not in self._converted:
            source = self._whole(view.inputs[view.outputs.index(x)], beside)
            if isinstance(view.meaning, Ordinary) and view.meaning.name == "slice":
                y = Array(shape=x.shape, dtype=x.dtype, narrowed_to=self._wanted_format(source))
                self._copied(source, y, view.meaning, beside)
            else:
                y = dataclasses.replace(x, base=source.stored)
                self._steps.append(dataclasses.replace(view, inputs=(source,), outputs=(y,)))
            self._converted[key] = y
        return self._converted[key]

    def _copied(
        self, x: Array, y: Array, meaning: Ordinary | Stored | Viewed, beside: Launch
    ) -> Array:
        tensor = y.tensor()
        op = Copy.open(beside.op.device, name="copy", operands=(tensor,), result=tensor)
        launch = beside.beside(
            op.within(beside.settings).pinned().known_as(TTSIM), meaning, [x], [y]
        )
        self._launch(launch, self._needs_of(launch) or _Needs((), ()))
        return y


def _calls_of(launch: Launch) -> Sequence[Call]:
    try:
        return launch.calls(has_keywords=False)
    except NoCallError:
        return ()


def _is_generated(launch: Launch) -> bool:
    """Returns whether it is a generated kernel whose formats and pages the plan cannot change."""
    is_fixed = not launch.can_move and isinstance(launch.op, RowOp) and not launch.op.is_empty
    return is_fixed and any(call.generated for call in _calls_of(launch))


def _open_arrays(launch: Launch, needs: _Needs) -> Iterator[Array]:
    """Yields the stored arrays whose rows the call takes in any grouping."""
    yield from (
        y for y, each in zip(launch.outputs, needs.results, strict=True) if each.shape[0] < 0
    )
    yield from (launch.inputs[each.place].stored for each in needs.operands if each.shape[0] < 0)


def _grouped_rows(launches: dict[Launch, _Needs]) -> dict[Array, int]:
    """Returns the rows of each matrix, for the arrays whose calls leave that open."""
    leaders: dict[Array, Array] = {}

    def leader(x: Array) -> Array:
        while (above := leaders.setdefault(x, x)) is not x:
            leaders[x] = x = leaders[above]
        return x

    asked: list[tuple[Array, Shape]] = []
    for launch, needs in launches.items():
        for x, y in itertools.pairwise(_open_arrays(launch, needs)):
            leaders[leader(x)] = leader(y)
        given = ((launch.inputs[each.place].stored, each) for each in needs.operands)
        asked += [(x, each.shape) for x, each in given if each.is_tiled]
        made = zip(launch.outputs, needs.results, strict=True)
        asked += [(y, each.shape) for y, each in made if each.is_tiled]
    # Much padding costs more than the conversions that it saves only where a matmul has it.
    multiplied = {leader(each.outputs[0]) for each in launches if each.op.has_weights}
    votes = collections.defaultdict[Array, collections.Counter[int]](collections.Counter)
    for x, shape in asked:
        rows = Pages.of(shape).rows
        if shape[0] >= 0 and (Pages.is_worth_padding(rows) or leader(x) not in multiplied):
            votes[leader(x)][rows] += math.prod(shape)
    return {x: votes[leader(x)].most_common(1)[0][0] for x in list(leaders) if leader(x) in votes}


def _fields(x: Array, form: _Form) -> dict[str, Any]:
    size = math.prod(x.extent)
    is_as_seen = x.matrix and math.prod(x.matrix) == size and _width(x.matrix) == form.pages.width
    return {
        "matrix": x.matrix if is_as_seen else form.pages.shape(size),
        "matrix_rows": form.pages.rows,
        "is_tiled": form.is_tiled,
        "narrowed_to": x.narrowed_to if form.format == x.format else form.format,
    }


def _with_formats(launch: Launch, formats: dict[int, str]) -> Op:
    """Returns the op with other formats for the inputs at some places."""
    op, places = launch.op, (*launch.operands, *[-1] * len(launch.op.operands))
    pairs = zip(op.operands, places, strict=False)
    return op.relocated(
        [dataclasses.replace(x, dtype=formats.get(place, x.dtype)) for x, place in pairs],
        op.results,
    )


def _only_moves(op: Op) -> bool:
    return isinstance(op, StockOp) and op.keeps_format and not op.rounds and op.kind != "pool"


def _key(x: Array, form: _Form) -> tuple[object, ...]:
    """Returns what is equal for two readers that can share one conversion."""
    return x.stored, x.shape, x.extent, x.dtype, _is_a_part(x) and x, form


def _keeps_blocks(before: int, after: int) -> bool:
    """Returns whether rows of the two widths have the same blocks."""
    return before == after or not (before % BLOCK or after % BLOCK)


def _is_a_part(x: Array) -> bool:
    return math.prod(x.extent) < math.prod(x.stored.extent)


def _by_rows(name: str) -> str:
    """Block floats exist only in pages, and booleans are stored as bfloat16."""
    return "bfloat16" if name in (*BLOCK_FLOATS, "bool") else name


def _is_float(name: str) -> bool:
    return "float" in name


def _bytes(name: str) -> int:
    return Tensor((), name).page_bytes


def _width(shape: Shape) -> int:
    return math.prod(shape[-1:])
