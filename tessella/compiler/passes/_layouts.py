"""Chooses where each array of a call lies, and each kernel's config, by simulating the choices.

It is a beam search in program order. A state is the arrays that are then in L1, with their homes,
and the best path to it also has their addresses.
A step's options depend only on where its operands are, so equal layers are simulated once. The
state with nothing in L1 is always kept, so the result is never slower than the plan that it is
given.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import heapq
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from tessella._frozen import Frozen
from tessella.compiler.passes import _allocator
from tessella.compiler.passes._allocator import Allocation, Blocks
from tessella.compiler.passes._heads import BY_ATTENTION
from tessella.compiler.passes._options import NEVER, Option, moves, options_of, time_of
from tessella.compiler.passes._resharding import has_elements, with_carried_moves, with_moves
from tessella.compiler.plan._footprint import small_l1_bytes
from tessella.compiler.plan._ir import (
    Alias,
    Control,
    Launch,
    Loop,
    Plan,
    Step,
    changing,
    last_reads,
)
from tessella.core._stock import StockOp
from tessella.core._stored import Array
from tessella.core._tensor import Home, Tensor, interleaved_l1, usual_shardings

_BEAM = 32
_MOST_IN_L1 = 16
"""A state holds at most so many arrays, so that a step's time does not grow with the program."""

_Homes = tuple[Home | None, ...]


class _Resident(Frozen, eq=False):
    """An array at a home in L1. There is one object for each pair, so states hash quickly."""

    array: Array
    home: Home
    size: int
    """The bytes that it takes of each core."""


_State = frozenset[_Resident]


class _Move(NamedTuple):
    """One way through a step, from where its operands are."""

    choice: Option | _Carrying
    made: _State
    """The outputs that it leaves in L1."""
    cycles: int
    peak: int
    """The most L1 that it takes besides the state's arrays, which may be less than nothing."""
    is_plain: bool
    """Whether it leaves all as it is without a plan. That is open even if it does not fit."""
    calls: Callable[[], Sequence[Allocation]]
    """Gives what it does to L1. Few moves are good enough to be asked."""


class _Carrying(NamedTuple):
    """One way to run a loop: with what it carries at these homes."""

    homes: _Homes
    body: Plan
    cycles: int
    peak: int


class _Path(NamedTuple):
    cycles: int
    peak: int = 0
    """The most L1 that was in use so far."""
    step: Step | None = None
    choice: Option | _Carrying | None = None
    before: _Path | None = None
    blocks: Blocks = ()


def with_layouts(plan: Plan) -> Plan:
    readers = collections.Counter(x.stored for launch in plan.launches() for x in launch.inputs)
    read_once, planned, reserved = {x for x, n in readers.items() if n == 1}, plan, -1
    while (needed := small_l1_bytes(planned)) > reserved:  # which depends on the layouts
        reserved = needed
        planned = _Search(plan, plan.device._usable_memory - reserved, read_once).best()[0]
    # Weights that are sharded in DRAM are loaded so, by the prelude or by the caller.
    banked = {
        x.stored: {"in_banks": True}
        for launch in planned.launches()
        for x, tensor in zip(launch.read, launch.op.operands, strict=False)
        if launch.can_move and tensor.in_banks and not x.stored.in_banks
    }
    return planned.with_arrays(banked)


class _Search:
    """The search over one body."""

    def __init__(
        self, plan: Plan, room: int, read_once: set[Array], *, frees_results: bool = False
    ) -> None:
        """With `frees_results`, the results may end anywhere, which shows where they suit."""
        self._plan, self._read_once, self._last = plan, read_once, last_reads(plan)
        self._carried = {step: _movable(step) for step in plan.body if isinstance(step, Loop)}
        self.free = self._free_arrays(frees_results)
        work = (step for step in plan.body if not isinstance(step, Alias))
        placed = {x.stored for step in work for x in (*step.inputs, *step.outputs)} - self.free
        self._held = _bytes(placed)
        self._room = room - self._held
        self._resident = functools.cache(
            lambda x, home: _Resident(x, home, x.whole().at(home).bytes_on_a_core)
        )

    def _free_arrays(self, frees_results: bool) -> set[Array]:
        """Returns those that kernels make whole, and that only kernels read."""
        made, fixed = set[Array](), set[Array]()
        for step in self._plan.body:
            if isinstance(step, Launch) and step.can_move and not step.op.is_empty:
                made.update(y for y in step.outputs if y.matrix and y.is_tiled and not y.base)
                fixed.update(y.base for y in step.outputs if y.base)
            elif isinstance(step, Loop):
                places = self._carried[step]
                made.update(step.outputs[place] for place in places)
                others = dataclasses.replace(
                    step, inputs=tuple(x for i, x in enumerate(step.inputs) if i not in places)
                )
                fixed.update(x.stored for x in others.reads())
            elif isinstance(step, Alias):
                fixed.update(x.stored for x in step.inputs[:1] if _is_a_part(step))
            else:
                fixed.update(x.stored for x in step.reads())
        if not frees_results:
            fixed.update(x.stored for x in self._plan.results)
        return {x for x in made - fixed if not x.is_placed}

    def best(self) -> tuple[Plan, int, int]:
        """Returns the fastest plan that was found, its cycles, and the most L1 that it takes."""
        beam = {_State(): _Path(0)}
        for place, step in enumerate(self._plan.body):
            if isinstance(step, Launch) and _is_planned(step):
                beam = self._advanced(beam, place, functools.partial(self._launching, place, step))
            elif isinstance(step, Loop) and self._carried[step]:
                looping = functools.partial(self._looping, place, step, self._ways_to_carry(step))
                beam = self._advanced(beam, place, looping)
            elif isinstance(step, Control) or (isinstance(step, Launch) and step.kernels):
                beam = {_State(): beam[_State()]._replace(peak=self._room)}  # it may take all of L1
        path = min(beam.values(), key=lambda each: each.cycles)
        return self._applied(path), path.cycles, path.peak + self._held

    def _advanced(
        self, beam: dict[_State, _Path], place: int, find: Callable[[_State], list[_Move]]
    ) -> dict[_State, _Path]:
        """`find` gives the ways through the step, for those of its operands that are in L1."""
        step, moves_from = self._plan.body[place], functools.cache(find)
        read = {x.stored for x in step.inputs}
        best: dict[_State, _Path] = {}
        for state, path in beam.items():
            operands = _State(each for each in state if each.array in read)
            kept = state.difference(each for each in operands if self._last[each.array] == place)
            held = sum(each.size for each in state)
            for choice, made, cycles, peak, is_plain, calls in moves_from(operands):
                is_forced = is_plain and not state
                after, total = kept | made, path.cycles + cycles
                if held + peak > self._room and not is_forced:
                    continue
                if len(after) > _MOST_IN_L1 or (after in best and total >= best[after].cycles):
                    continue
                blocks = () if is_forced else _allocator.after(path.blocks, calls(), self._room)
                if blocks is not None:
                    most = max(path.peak, held + peak)
                    best[after] = _Path(total, most, step, choice, path, blocks)
        cheapest = heapq.nsmallest(_BEAM, best, key=lambda state: best[state].cycles)
        return {state: best[state] for state in (*cheapest, _State())}

    def _left_in_l1(self, place: int, arrays: Sequence[Array], homes: _Homes) -> _State:
        made = ((y, home) for y, home in zip(arrays, homes, strict=False) if home)
        return _State(
            self._resident(*each)
            for each in made
            if each[0] in self.free and self._last[each[0]] > place
        )

    def _launching(self, place: int, launch: Launch, in_l1: _State) -> list[_Move]:
        op, inputs = launch.op, [x.stored for x in launch.read]
        are_whole = tuple(t.size == x.size for t, x in zip(op.operands, inputs, strict=False))
        options = self._options(launch, are_whole, {each.array: each.home for each in in_l1})
        shards = {each.array for each in in_l1 if each.home.shard}
        if not shards.issubset(itertools.compress(inputs, are_whole)):
            return []  # ttnn's kernels take a sharded array only as all of an operand
        # An op counts its own arrays, but only in the kernels that read or write them.
        own = set(itertools.compress(inputs, are_whole))
        counted = [each for each in in_l1 if each.array in own]
        ending = sum(each.size for each in counted if self._last[each.array] == place)
        placed = own.union(y for y in launch.written if not y.base) - self.free
        whole = sum(each.size for each in counted) + _bytes(placed)
        return [
            _Move(
                option,
                self._left_in_l1(place, launch.written, tuple(y.home for y in option.results)),
                option.cycles,
                option.peak - (whole if option.is_one_kernel else ending),
                option.results == op.results,
                functools.cache(functools.partial(self._allocations, place, option, in_l1)),
            )
            for option in options
        ]

    def _allocations(self, place: int, option: Option, in_l1: _State) -> list[Allocation]:
        """Follows the launch and its reshards, as `with_moves` and `with_frees` lay them out."""
        launch: Any = self._plan.body[place]
        op, homes = option.op, {each.array: each.home for each in in_l1}
        if option.cycles >= NEVER:
            return []

        def move(owner: Hashable, source: Tensor, target: Tensor, freed: Hashable) -> Allocation:
            (reshard,) = moves([source], [target], op.device)
            return Allocation(((owner, target.bytes_on_a_core),), reshard.buffer_bytes(), (freed,))

        def ends(x: Array) -> bool:
            return x in self.free and self._last[x] == place

        moved: dict[tuple[Array, Tensor], tuple[Tensor, Array]] = {}
        stay = {x.stored for i, x in enumerate(launch.inputs) if i not in launch.operands}
        for x, given, tensor in zip(launch.read, launch.op.operands, op.operands, strict=False):
            found = (
                given.at(x.stored.home_seen(homes[x.stored], given)) if x.stored in homes else given
            )
            if found.home == tensor.home:
                stay.add(x.stored)
            else:
                moved[x, tensor] = found, x.stored
        last = {x: key for key, (_, x) in moved.items() if ends(x) and x not in stay}
        calls = [
            move(key, found, key[1], x if last.get(x) == key else None)
            for key, (found, x) in moved.items()
        ]
        made = [((None, index), size) for index, size in enumerate(op.temporaries())]
        freed: list[Hashable] = [
            *moved,
            *(x for x in stay if ends(x)),
            *(owner for owner, _ in made),
        ]
        later: list[Allocation] = []
        for y, own, asked in zip(launch.written, op.results, option.results, strict=False):
            owner: Any = y if own.home == asked.home else (y, "before its move")
            made += [(owner, own.bytes_on_a_core)] if y in self.free or owner is not y else []
            if owner is not y:
                later.append(move(y, own, asked if y in self.free else asked.at(None), owner))
        unread = Allocation((), 0, tuple(y for y in launch.written if ends(y)))
        return [*calls, Allocation(tuple(made), op.buffer_bytes(), tuple(freed)), *later, unread]

    def _options(
        self, launch: Launch, are_whole: tuple[bool, ...], homes: dict[Array, Home]
    ) -> Sequence[Option]:
        op, inputs = launch.op, [x.stored for x in launch.read]
        if not launch.can_move:
            return [Option(*time_of(op.expanded()), op, op.results, is_one_kernel=False)]
        seen = zip(op.operands, inputs, strict=False)
        found = [t.at(x.home_seen(homes[x], t)) if x in homes else t for t, x in seen]
        matrices = (x for operand, x in enumerate(inputs) if op.is_matrix(operand))
        return options_of(
            op.relocated([*found, *op.operands[len(found) :]], op.results) if homes else op,
            are_whole,
            tuple(y in self.free for y in launch.written),
            tuple(map(launch.read.index, launch.read)),
            may_bank=any(
                x.is_weight and not x.is_placed and x in self._read_once for x in matrices
            ),
            is_as_given=not homes and all(x.is_placed for x in inputs if x.home),
        )

    def _looping(
        self, place: int, loop: Loop, ways: Sequence[_Carrying], in_l1: _State
    ) -> list[_Move]:
        homes, found = {each.array: each.home for each in in_l1}, list[_Move]()
        ending = sum(each.size for each in in_l1 if self._last[each.array] == place)
        for way in ways:
            sources, targets = list[Tensor](), list[Tensor]()
            for carried in self._carried[loop]:
                x, y = loop.inputs[carried].stored, loop.outputs[carried]
                there = way.body.arguments[carried].whole()
                if has_elements(loop.inputs[carried]):
                    sources.append(there.at(x.home_seen(homes.get(x, x.home), there)))
                    targets.append(there)
                if y not in self.free:
                    sources.append(there)
                    targets.append(there.at(y.home))
            reshards = moves(sources, targets, self._plan.device)
            cycles = way.cycles + (time_of(reshards)[0] if reshards else 0)
            made = self._left_in_l1(place, loop.outputs, way.homes)
            sizes = tuple((each.array, each.size) for each in made)
            ended = tuple(each.array for each in in_l1 if self._last[each.array] == place)
            calls = [Allocation((), 0, ended), Allocation(sizes, 0, ())].copy
            found.append(_Move(way, made, cycles, way.peak - ending, not any(way.homes), calls))
        return found

    def _ways_to_carry(self, loop: Loop) -> list[_Carrying]:
        """Tries DRAM, interleaved L1, and the homes at which a trip would leave its results.

        A trip that starts from interleaved arrays may choose shards that its own matmul cannot
        read, so the usual shardings are tried too.
        """
        places, body = self._carried[loop], loop.bodies[1]

        def way(homes: dict[int, Home | None]) -> _Carrying:
            planned, cycles, peak = _Search(
                _carrying(body, homes), self._room, self._read_once
            ).best()
            everywhere = tuple(map(homes.get, range(len(loop.outputs))))
            return _Carrying(everywhere, planned, min(cycles * (loop.trips or 0), NEVER), peak)

        usual: _Homes = None, interleaved_l1(body.device)
        candidates: list[dict[int, Home | None]] = [dict.fromkeys(places, home) for home in usual]
        in_l1 = _carrying(body, candidates[1], moves_results=False)
        suited = _Search(in_l1, self._room, self._read_once, frees_results=True).best()[0]
        candidates.append({place: suited.results[place].stored.home for place in places})
        arrays = (body.results[place].stored.whole() for place in places)
        shardings = (usual_shardings(x, body.device, body.device.num_tiles) for x in arrays)
        candidates += (
            dict(zip(places, each, strict=True)) for each in zip(*shardings, strict=False)
        )
        distinct = {tuple(each.values()): each for each in candidates}
        return [way(each) for each in distinct.values()]

    # The plan that was chosen

    def _applied(self, path: _Path) -> Plan:
        choices: dict[Step, Option | _Carrying] = {}
        while path.step and path.choice and path.before:
            choices[path.step], path = path.choice, path.before
        changes: dict[Array, dict[str, Any]] = {}
        choice: Option | _Carrying | None
        for step, choice in choices.items():
            if isinstance(step, Launch) and isinstance(choice, Option):
                made = zip(step.written, choice.results, strict=False)
                changes |= {y: {"home": t.home} for y, t in made if y in self.free and t.home}
            elif isinstance(choice, _Carrying):
                carried = zip(step.outputs, choice.homes, choice.body.arguments, strict=True)
                for y, home, inside in (each for each in carried if each[0] in self.free):
                    changes[y] = {"home": home, "matrix": inside.matrix}
        change, body = changing(changes), list[Step]()
        for old in self._plan.body:
            step, choice = old, choices.get(old)
            if isinstance(step, Loop) and isinstance(choice, _Carrying):
                step = dataclasses.replace(step, bodies=(step.bodies[0], choice.body))
            elif isinstance(step, Control):
                bodies = (
                    _Search(each, self._room, self._read_once).best()[0] for each in step.bodies
                )
                step = dataclasses.replace(step, bodies=tuple(bodies))
            step = step.with_each(change)
            if isinstance(step, Launch) and isinstance(choice, Option) and step.can_move:
                body += with_moves(step, choice.op)
            elif isinstance(step, Loop) and isinstance(choice, _Carrying) and isinstance(old, Loop):
                body += with_carried_moves(step, self._carried[old])
            else:
                body.append(step)
        return dataclasses.replace(
            self._plan, body=tuple(body), results=tuple(map(change, self._plan.results))
        )


def _bytes(arrays: Iterable[Array]) -> int:
    return sum(x.whole().bytes_on_a_core for x in arrays if x.home)


def _is_planned(launch: Launch) -> bool:
    return (launch.can_move or isinstance(launch.op, StockOp)) and not launch.op.is_empty


def _is_a_part(view: Alias) -> bool:
    """Returns whether it takes one layer of a stack, which is only an address while in DRAM."""
    return (
        view.outputs[0].size < view.inputs[0].size
        and not view.meaning.attributes().get(BY_ATTENTION)
        and view.meaning.name != "bias"
    )


def _movable(loop: Loop) -> list[int]:
    """Returns the places of what a loop carries that may be in L1.

    A kernel of its body must make such an array whole, and only kernels may read it. If data
    decides the trips, there may be too few to pay for the reshards.
    """
    if not loop.trips:
        return []
    test, body = loop.bodies
    search = _Search(body, 0, set(), frees_results=True)
    readers = (s for s in body.body if not (isinstance(s, Launch) and s.can_move))
    fixed = {
        x.stored for s in readers if not isinstance(s, Alias) or _is_a_part(s) for x in s.reads()
    }
    tested = {x.stored for step in test.body for x in step.reads()}
    results = collections.Counter(y.stored for y in body.results)
    return [
        place
        for place, (x, y) in enumerate(zip(body.arguments, body.results, strict=True))
        if y.stored in search.free and results[y.stored] == 1 and y.size == y.stored.size
        if not (x in fixed or x in results or x.is_placed or test.arguments[place] in tested)
        if not (loop.outputs[place].base or loop.inputs[place].stored.is_weight)
    ]


def _carrying(body: Plan, homes: dict[int, Home | None], *, moves_results: bool = True) -> Plan:
    """Returns a loop's body for arrays that are carried at those homes."""
    changes: dict[Array, dict[str, Any]] = {}
    for place, home in homes.items():
        result = body.results[place].stored
        changes[body.arguments[place]] = {"home": home, "matrix": result.whole().shape}
        if moves_results:
            changes[result] = {"home": home}
    return body.with_arrays(changes).fitted()
