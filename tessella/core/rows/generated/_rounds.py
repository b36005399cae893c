"""What the compute thread does in Dst for each pass: which page takes which slot, and the routines.

In float32, half of Dst has four slots, and the packer reads one half while the other is worked on.
A kernel that needs more takes all eight, and then waits for the packer.
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.core._ttnn_calls import NoCallError
from tessella.core.programs._building import Code
from tessella.core.programs._layout import Layout
from tessella.core.rows.generated._arithmetic import (
    Evaluation,
    Place,
    column_of,
    identifier,
    load,
    store,
)
from tessella.core.rows.generated._passes import Statistics, terms_of
from tessella.core.rows.generated._registers import PARTS, Outline, routine_of
from tessella.core.rows.generated._vectors import VectorUnitAlu
from tessella.numerics._expression import Extent, Node, ancestry
from tessella.sim import _program as ir
from tessella.sim._index import Index

HALF_OF_DST, WHOLE_DST = 4, 8
_PAGE = ir.PAGE_IN_COMPUTE

Spans = Mapping[Node, ir.Span]
Stores = Sequence[tuple[Node, ir.Span]]


class _Loading(NamedTuple):
    actions: list[ir.Action]
    places: dict[Node, Place]
    end: int
    """The first slot after them."""


class Rounds:
    """Makes the `Compute`s of one kernel. Its cores share their routines."""

    def __init__(self, layout: Layout, slots: int) -> None:
        self._layout, self._slots = layout, slots
        self._routines: dict[Hashable, ir.Routine] = {}
        self.slots_taken = 0

    @property
    def length(self) -> int:
        return sum(routine.length for routine in self._routines.values())

    def holding(self, statistics: Spans, sweep: Code) -> Code:
        """Leaves the statistics in each half of Dst for a whole sweep, and then clears it."""
        actions, halves = _loading(statistics, (), 0, 0).actions, WHOLE_DST // self._slots
        fill = ir.Compute(actions=(ir.Acquire(), *actions, self._pack(clears=False)))
        clear = ir.Compute(actions=(ir.Acquire(), self._pack()))
        return [*[fill] * halves, *sweep, *[clear] * halves]

    def sweep(
        self, loads: Spans, stores: Stores, elements: int, first: Index, held: Spans
    ) -> ir.Compute:
        """Stores whole pages, or one that has fewer `elements`. `first` counts pages of the row.

        `held` is those of the loads that are in Dst already.
        """
        roots, columns = [node for node, _ in stores], min(elements, PAGE)
        fixed, others = _loading(held, (), 0, 0), {n: loads[n] for n in loads if n not in held}
        loading = _loading(others, self._turned(roots, loads), fixed.end, _PAGE)
        loading.places.update(fixed.places)
        reused = {p.slot: n for n, p in loading.places.items() if n.extent == Extent.FULL}
        written = list(dict.fromkeys((node, span.buffer.dtype) for node, span in stores))
        free = [*reused, *range(loading.end, loading.end + len(written))]
        slots = dict(zip(written, free, strict=False))
        made = ((node, slot) for (node, _), slot in slots.items() if node not in loading.places)
        turns = [slot for node, slot in made if node.operation == "transpose"]

        def trace(alu: VectorUnitAlu, parts: Sequence[str]) -> None:
            values = Evaluation(alu, loading.places, parts)
            for (node, dtype), slot in slots.items():
                unturned = node.arguments[0] if slot in turns else node
                stored = values.cleared(values.stored(unturned, dtype), columns, 0)
                if slot in reused:  # it is read before it is overwritten
                    values.of(reused[slot])
                for part, vector in zip(parts, stored, strict=True):
                    store(alu, slot, part, vector)

        names = list(dict.fromkeys(span.buffer.name.removesuffix("_out") for _, span in stores))
        routine = self._routine(
            (
                _structure([n for n, _ in written], loading.places),
                *(d for _, d in written),
                *slots.values(),
                columns,
            ),
            f"make_{names[0]}{_ragged(columns)}",
            f"Makes a page of {', '.join(names)}. {_legend(loading.places)}",
            trace,
            max(loading.end, max(slots.values()) + 1),
            parameter_slots=_parameter_slots(loading.places),
        )
        packs = ((slots[n, s.buffer.dtype], s.buffer, s.start + _PAGE) for n, s in stores)
        actions = (
            ir.Acquire(),
            *loading.actions,
            routine,
            *map(ir.Turn, turns),
            self._pack(*packs, clears=not held),
        )
        return _compute(loads, stores, (), elements, first, actions)

    def start_sums(self, statistics: Statistics, earlier: Spans) -> ir.Compute:
        """Takes Dst, and holds it until `finish`. The sums come first, then the statistics."""
        sums = statistics.sums

        def trace(alu: VectorUnitAlu, parts: Sequence[str]) -> None:
            for slot, total in enumerate(sums):
                nothing = alu.lifted(-np.inf if total.operation == "row_max" else -0.0)
                held = alu.emit("{0}", nothing, instructions=0, name="nothing")
                for part in parts:
                    store(alu, slot, part, held)

        actions: list[ir.Action] = [ir.Acquire(), *_loading(earlier, (), len(sums), 0).actions]
        if sums:
            key = tuple(total.operation == "row_max" for total in sums)
            purpose = "Starts the sums of a row, which have a slot each."
            actions.append(self._routine(key, "start_sums", purpose, trace, len(sums)))
        return ir.Compute(actions=tuple(actions))

    def pages_at_once(self, sums: Sequence[Node], loads: Collection[Node], held: Spans) -> int:
        """Returns how many pages are added for one trip of the sums through the registers."""
        free = self._slots - len(sums) - _pages(held)
        steps = (node for node in ancestry(terms_of(sums), loads) if node not in loads)
        is_light = all(node.operation in ("add", "sub", "mul") for node in steps)
        paged = sum(node.extent != Extent.PER_ROW for node in loads)
        return max(1, free // max(paged, 1)) if is_light else 1

    def add_terms(
        self,
        sums: Sequence[Node],
        loads: Spans,
        held: Spans,
        elements: int,
        first: Index,
        step: int,
    ) -> ir.Compute:
        """Adds `step` pages at a time. `held` is the statistics that are in Dst."""
        terms, columns = terms_of(sums), min(elements, PAGE)
        step = 1 if elements % (step * PAGE) else step
        fixed = _loading(held, (), len(sums), 0)
        paged = {node: span for node, span in loads.items() if node.extent != Extent.PER_ROW}
        turned = self._turned(terms, loads)
        loadings = [_loading(paged, turned, fixed.end, _PAGE)]
        for page in range(1, step):
            loadings.append(_loading(paged, turned, loadings[-1].end, _PAGE + page))

        def trace(alu: VectorUnitAlu, parts: Sequence[str]) -> None:
            pages = [
                Evaluation(alu, fixed.places | each.places, parts, f"page + {i}")
                for i, each in enumerate(loadings)
            ]
            for slot, (total, term) in enumerate(zip(sums, terms, strict=True)):
                so_far = None
                for values in pages:
                    if total.operation == "row_max":
                        sealed = list(map(alu.sealed, values.clean(term)))
                        combine, more = alu.larger, values.cleared(sealed, columns, -np.inf)
                    else:
                        combine, more = alu.add, values.cleared(values.of(term), columns, 0)
                    so_far = so_far or [load(alu, slot, part, "so_far") for part in parts]
                    so_far = list(map(combine, so_far, more))
                for part, vector in zip(parts, so_far or (), strict=True):
                    store(alu, slot, part, vector)

        places = fixed.places | loadings[0].places
        legend = _legend(places) + " The other pages follow." * (step > 1)
        routine = self._routine(
            (_structure(sums, places), loadings[-1].end, columns, step),
            f"add_to_{identifier(sums[0])}{_ragged(columns)}{f'_{step}_pages' * (step > 1)}",
            f"Adds to the sums for {', '.join(map(identifier, sums))}. {legend}",
            trace,
            loadings[-1].end,
            parameter_slots=[slot for each in loadings for slot in _parameter_slots(each.places)],
        )
        actions = (*(action for each in loadings for action in each.actions), routine)
        return _compute(loads, (), sums, elements, first, actions, step)

    def finish(
        self, statistics: Statistics, loads: Spans, kept: Spans, results: Stores
    ) -> ir.Compute:
        """Works once for each row, and gives Dst up. `kept` has the earlier statistics too."""
        sums, keeps = statistics.sums, statistics.keeps
        fixed = _loading(kept or (loads if sums else {}), (), len(sums), 0)
        given = _loading({} if sums else loads, (), fixed.end, 0, are_shared=False)
        places = {n: place for n, place in fixed.places.items() if n not in keeps} | given.places

        def trace(alu: VectorUnitAlu, parts: Sequence[str]) -> None:
            values = Evaluation(alu, places, ["0"])
            for slot, total in enumerate(sums):
                lanes = [load(alu, slot, part, "lanes") for part in range(PARTS)]
                values.values[total] = [values.arithmetic.finish(total, lanes, self._layout.width)]
                values.values[total][0].step.name = identifier(total)
            for node in keeps:
                store(alu, *fixed.places[node], *values.clean(node))
            for slot, (node, span) in enumerate(results, given.end):
                (vector,) = values.stored(node, span.buffer.dtype)
                first = alu.where(column_of(alu, "0").test("=="), vector, 0)
                for part in range(PARTS):
                    store(alu, slot, part, 0 if part else first)

        names = [*map(identifier, keeps), *(span.buffer.name for _, span in results)]
        routine = self._routine(
            (
                _structure(
                    [*keeps, *(node for node, _ in results)],
                    {**places, **{t: Place(i) for i, t in enumerate(sums)}},
                ),
                tuple(fixed.places[node] for node in keeps),
                tuple(span.buffer.dtype for _, span in results),
                given.end,
                len(sums),
                self._layout.width,
            ),
            f"make_{names[-1].removesuffix('_out')}",
            f"Makes each row's {', '.join(names)}.",
            trace,
            given.end + len(results),
            has_parts=False,
        )
        packs = dict.fromkeys((fixed.places[n].slot, s.buffer, s.start) for n, s in kept.items())
        written = ((slot, span.buffer, 0) for slot, (_, span) in enumerate(results, given.end))
        actions = *given.actions, routine, self._pack(*packs, *written)
        return ir.Compute(tuple(loads.items()), (*kept.items(), *results), actions=actions)

    def fill(self, value: Node, page: ir.Buffer) -> ir.Compute:
        return self.sweep({}, [(value, ir.Span(page, 0, 1))], PAGE, 0, {})

    def _turned(self, roots: Sequence[Node], loads: Spans) -> list[Node]:
        """Returns the transposes of the inputs that are stored transposed."""
        transposes = (node for node in ancestry(roots, loads) if node.operation == "transpose")
        return [
            node
            for node in transposes
            if node.arguments[0].name in self._layout.transposed
            and node.arguments[0].operation == "input"
        ]

    def _pack(self, *pages: tuple[int, ir.Buffer, Index], clears: bool = True) -> ir.Pack:
        return ir.Pack(pages, self._slots == HALF_OF_DST, clears)

    def _routine(
        self,
        key: Hashable,
        name: str,
        purpose: str,
        trace: Callable[[VectorUnitAlu, Sequence[str]], None],
        slots: int,
        *,
        has_parts: bool = True,
        parameter_slots: Sequence[int] = (),
    ) -> ir.Routine:
        asked = name, purpose, key
        if asked not in self._routines:
            if name in (each.name for each in self._routines.values()):
                name = f"{name}_{len(self._routines)}"
            outline = Outline(name, purpose, trace, key, slots, has_parts, tuple(parameter_slots))
            is_wormhole = self._layout.device.architecture == "Wormhole"
            self._routines[asked], spills = routine_of(outline, is_wormhole=is_wormhole)
            self.slots_taken = max(self.slots_taken, slots + spills)
            if self.slots_taken > WHOLE_DST:
                raise NoCallError(
                    f"one of its passes needs {self.slots_taken} pages at once, and Dst holds "
                    f"{WHOLE_DST}; give it fewer arrays, or cut it into several kernels"
                )
        return self._routines[asked]


def _compute(
    loads: Spans,
    stores: Stores,
    sums: Sequence[Node],
    elements: int,
    first: Index,
    actions: Sequence[ir.Action],
    stride: int = 1,
) -> ir.Compute:
    return ir.Compute(
        tuple(loads.items()),
        tuple(stores),
        tuple(sums),
        columns=ceil_div(elements, PAGE),
        terms=elements,
        clears_padding=True,
        first_column=first,
        actions=tuple(actions),
        stride=stride,
    )


def _loading(
    loads: Spans, transposes: Sequence[Node], slot: int, page: Index, *, are_shared: bool = True
) -> _Loading:
    """Gives each page a slot. Those of one format come together, to set the unpacker up less."""
    turned = {node.arguments[0]: node for node in transposes}
    actions: list[ir.Action] = []
    places: dict[Node, Place] = {}
    slots: dict[tuple[ir.Buffer, Index], int] = {}
    for node, span in sorted(loads.items(), key=lambda each: each[1].buffer.dtype):
        is_per_row = node.extent == Extent.PER_ROW
        if (key := (span.buffer, span.start)) not in slots:
            slots[key] = slot + len(slots)
            start = span.start if is_per_row else span.start + page
            actions.append(ir.Unpack(span.buffer, start, slots[key]))
        part = span.shift if is_per_row and are_shared else None
        places[turned.get(node, node)] = Place(slots[key], part)
    actions += [ir.Turn(places[node].slot) for node in turned.values()]
    return _Loading(actions, places, slot + len(slots))


def _structure(roots: Sequence[Node], places: Mapping[Node, Place]) -> Hashable:
    """Returns what is equal for two expressions of the same form, whose leaves lie alike."""
    numbers = {node: number for number, node in enumerate(ancestry(roots, places))}

    def form(node: Node) -> Hashable:
        own = node.operation, node.extent, node.name, node.dtype, node.value.hex()
        is_turned = node.operation == "transpose" and node.arguments[0].dtype
        return *own, is_turned, places.get(node) or tuple(map(numbers.get, node.arguments))

    return tuple(map(form, numbers)), tuple(map(numbers.get, roots))


def _pages(spans: Spans) -> int:
    return len({span.start for span in spans.values()})


def _parameter_slots(places: Mapping[Node, Place]) -> list[int]:
    return [place.slot for node, place in places.items() if node.extent == Extent.PER_COLUMN]


def _legend(places: Mapping[Node, Place]) -> str:
    by_slot: dict[int, list[str]] = {}
    for node, place in places.items():
        shown = node.arguments[0] if node.operation == "transpose" else node
        by_slot.setdefault(place.slot, []).append(identifier(shown))
    return " ".join(f"Slot {slot} has {' and '.join(names)}." for slot, names in by_slot.items())


def _ragged(columns: int) -> str:
    return "" if columns == PAGE else f"_of_{columns}_columns"
