"""Makes a routine of recorded steps: fits them to the registers, counts them and prints them.

The vector unit has eight registers, and its compiler stops with an internal error where it would
need more. So values that do not fit are put aside in Dst here, and one register is left spare.
"""

import collections
import dataclasses
import functools
import itertools
import textwrap
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence

from tessella._frozen import Frozen
from tessella.core._ttnn_calls import NoCallError
from tessella.core.rows.generated._vectors import Step, VectorUnitAlu
from tessella.sim._program import Routine

GROUPS, PARTS = 8, 4
"""A vector is one part of a group of four rows: the even or the odd columns of half a page."""
_REGISTERS = 7
_MOST_UNROLLED = 1024
"""A longer routine loops over its groups, since all of a core's code must fit a small buffer."""
_ADDRESS_CYCLES = 3
"""In such a loop, the scalar core works out the instruction for each access to Dst."""
_INSTRUCTIONS_TO_SPREAD = 13

Trace = Callable[[VectorUnitAlu, Sequence[str]], None]
"""It records the steps for one group, and for the parts that these expressions name."""


class Outline(Frozen):
    name: str
    purpose: str
    trace: Trace = dataclasses.field(compare=False)
    meaning: Hashable
    """All that the trace depends on, so that kernels of other shapes and layouts can share it."""
    spare_slot: int
    """The first slot of Dst that it may put values aside in."""
    has_parts: bool = True
    parameter_slots: tuple[int, ...] = ()
    """The first row of each is copied to the first group."""


@functools.lru_cache(maxsize=1024)
def routine_of(outline: Outline, *, is_wormhole: bool) -> tuple[Routine, bool]:
    """Returns the quickest form that fits the registers, and whether it takes the spare slot.

    Two parts at a time hide each other's latency. What the groups share is then held, if it can be.
    """

    def steps_for(*parts: str) -> list[Step]:
        alu = VectorUnitAlu(is_wormhole=is_wormhole)
        outline.trace(alu, parts)
        return _alive(alu.steps)

    if outline.has_parts:
        steps = steps_for("part", "part + 1")
        shared = [step for step in steps if not step.varies]
        for before, body in ((shared, [step for step in steps if step.varies]), ([], steps)):
            if _fits(before, body) and _count(body, ())[0] * GROUPS * 2 <= _MOST_UNROLLED:
                return _routine(outline, before, body, 2), False
    steps = steps_for("part")
    spilt = _with_spills(steps, outline.spare_slot)
    return _routine(outline, [], spilt, 1), len(spilt) > len(steps)


def _alive(steps: Sequence[Step]) -> list[Step]:
    wanted: set[Step] = set()
    for step in reversed(steps):
        if step.is_store or step in wanted:
            wanted.update((step, *step.arguments))
    return [step for step in steps if step in wanted]


def _operands(step: Step) -> set[Step]:
    return {argument for argument in step.arguments if argument.bits is None}


def _constants(step: Step) -> set[Step]:
    """Those that take a register."""
    return {each for each in step.arguments if each.bits is not None and each.instructions}


def _lives(steps: Sequence[Step], held: Collection[Step]) -> list[tuple[Step, set[Step]]]:
    """Returns each step with the other values that are needed after it."""
    alive, found = set(held), []
    for step in reversed(steps):
        alive = alive - {step}
        found.append((step, alive))
        alive = alive | _operands(step)
    return found[::-1]


def _copies(step: Step, after: Collection[Step]) -> int:
    """Returns how many arguments must be copied before the step overwrites them."""
    spent = (_operands(step) - set(after)) | _constants(step)
    if step.spends_both:
        return sum(argument not in spent for argument in step.arguments)
    return int(
        bool(step.overwrites) and not any(step.arguments[i] in spent for i in step.overwrites)
    )


def _registers(step: Step, after: set[Step]) -> int:
    read = len(after | _operands(step)) + len(_constants(step))
    return max(read + _copies(step, after), len(after) + (not step.is_store)) + step.scratch


def _held(before: Sequence[Step], body: Sequence[Step]) -> set[Step]:
    return set(before).intersection(argument for step in body for argument in step.arguments)


def _fits(before: Sequence[Step], body: Sequence[Step]) -> bool:
    lives = _lives([*before, *body], _held(before, body))
    return all(_registers(step, after) <= _REGISTERS for step, after in lives)


def _with_spills(steps: Sequence[Step], slot: int) -> list[Step]:
    """Where registers run short, the value that is needed last is put aside (Belady, 1966)."""
    uses = collections.defaultdict(list)
    for place, step in reversed(list(enumerate(steps))):
        for argument in _operands(step):
            uses[argument].append(place)
    in_register: dict[Step, Step] = {}
    aside: dict[Step, int] = {}
    made: list[Step] = []
    for step in steps:
        operands = [each for each in dict.fromkeys(step.arguments) if each.bits is None]
        for argument in operands:
            uses[argument].pop()
        while _registers(step, {x for x in (*in_register, *operands) if uses[x]}) > _REGISTERS:
            value = max((x for x in in_register if x not in operands), key=lambda x: uses[x][-1])
            register = in_register.pop(value)
            if value not in aside:
                taken = (place for x, place in aside.items() if uses[x] or x in operands)
                aside[value] = _first_free(set(taken))
                text = f"put_aside({slot}, {aside[value]}, {{0}})"
                made.append(Step(text, (register,), is_store=True))
        for argument in (each for each in operands if each not in in_register):
            text = f"take_back({slot}, {aside[argument]})"
            made.append(in_register.setdefault(argument, Step(text, name=argument.name)))
        arguments = tuple(in_register.get(each, each) for each in step.arguments)
        made.append(dataclasses.replace(step, arguments=arguments))
        in_register = {x: own for x, own in (*in_register.items(), (step, made[-1])) if uses[x]}
    return made


def _first_free(taken: set[int]) -> int:
    if (place := next(i for i in itertools.count() if i not in taken)) >= GROUPS * PARTS:
        raise NoCallError(
            f"it has more than {GROUPS * PARTS + _REGISTERS} values alive at once, which is all "
            "that the registers and a page of Dst hold; cut it into several kernels"
        )
    return place


def _count(steps: Sequence[Step], held: Collection[Step]) -> tuple[int, int]:
    """Returns the instructions, and the cycles that they stall for."""
    instructions = stalls = 0
    last = None
    for step, after in _lives(steps, held):
        loads = sum(each.instructions for each in _constants(step))
        instructions += step.instructions + loads + _copies(step, after)
        is_early = last is not None and last.is_slow and last in step.arguments and not loads
        stalls += step.stalls + is_early
        last = step
    return instructions, stalls


def _routine(outline: Outline, before: list[Step], body: list[Step], together: int) -> Routine:
    held, rounds = _held(before, body), PARTS // together if outline.has_parts else 1
    (once, stalls_once), (each, stalls_each) = _count(before, held), _count(body, held)
    spreading = len(outline.parameter_slots) * _INSTRUCTIONS_TO_SPREAD
    instructions = spreading + rounds * (once + GROUPS * each)
    is_unrolled = rounds * GROUPS * each <= _MOST_UNROLLED
    if not is_unrolled:
        stalls_each += _ADDRESS_CYCLES * sum("group" in step.text for step in body)

    names = _names([*before, *body])
    loop = "UNROLLED" if is_unrolled else "ROLLED"
    lines = _block(f"{loop} for (int group = 0; group < {GROUPS}; ++group)", _lines(body, names))
    if outline.has_parts:
        heading = f"UNROLLED for (int part = 0; part < {PARTS}; part += {together})"
        lines = _block(heading, [*_lines(before, names), *lines])
    lines = [*(f"spread_first_row({slot});" for slot in outline.parameter_slots), *lines]
    takes_page = any("page" in step.text for step in (*before, *body))
    definition = _block(f"ROUTINE {outline.name}({'uint32_t page' * takes_page})", lines)
    comment = textwrap.wrap(outline.purpose, 100, initial_indent="// ", subsequent_indent="// ")
    return Routine(
        outline.name,
        "\n".join([*comment, *definition]),
        instructions,
        rounds * (stalls_once + GROUPS * stalls_each),
        instructions if is_unrolled else spreading + rounds * (once + each + stalls_each),
        takes_page,
    )


def _names(steps: Sequence[Step]) -> dict[Step, str]:
    counts: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
    stems = {step: step.name or "t" for step in steps if not step.is_store}
    return {step: f"{stem}_{next(counts[stem])}" for step, stem in stems.items()}


def _lines(steps: Sequence[Step], names: dict[Step, str]) -> Iterator[str]:
    for step in steps:
        arguments = [names.get(each, each.text) for each in step.arguments]
        text = step.text.format(*arguments)
        if step.is_store:
            yield f"{text};"
        elif step.condition:
            yield f"vFloat {names[step]} = {text};"
            condition = step.condition.format(*arguments)
            yield f"v_if ({condition}) {names[step]} = {arguments[1]}; v_endif;"
        else:
            yield f"const vFloat {names[step]} = {text};"


def _block(heading: str, lines: Iterator[str] | Sequence[str]) -> list[str]:
    return [f"{heading} {{", *(f"    {line}" for line in lines), "}"]
