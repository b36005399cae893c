"""Groups a port's statements into functions: one for each module, and for each run that repeats.

Two runs share a function if their statements differ only in their tensors and their weights.
"""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from tessella.porting._statements import Path, Program, Statement, Variable

_FEWEST_STATEMENTS = 3
"""A module with fewer is written out where it is used."""
_LONGEST_PERIOD = 512
_OF_MODULES = ("linear", "layer_norm", "rms_norm", "embedding", "conv2d")
"""The calls whose result is named after their module."""


@dataclasses.dataclass(eq=False)
class Function:
    hint: str
    runs: list[Run] = dataclasses.field(default_factory=list)
    """Each time that it is called. The first stands for all."""
    slots: list[tuple[int, Path]] = dataclasses.field(default_factory=list)
    """For each weight that its items name: a parameter's place, and the keys within that."""


@dataclasses.dataclass(eq=False)
class Run:
    """One call of a function."""

    function: Function
    items: Sequence[Item]
    parameters: tuple[Variable, ...]
    targets: tuple[Variable, ...]
    uses_device: bool
    weights: list[Path] = dataclasses.field(default_factory=list)
    """What it passes for the function's parameters that are weights."""


Item = Statement | Run


def functions_of(program: Program) -> list[Function]:
    """Returns each after those that it calls. The last is the whole model."""
    grouper = _Grouper(program)
    items = grouper.items(program.statements, 0)
    whole = Function("forward")
    parameters = tuple(variable for variable, *_ in program.uploads)
    whole.runs.append(Run(whole, items, parameters, (), uses_device=True))
    for function in grouper.functions.values():
        _share_weights(function)
    whole.slots = [(0, path) for path in weights_in(items)]
    whole.runs[0].weights = [()]
    return [*grouper.functions.values(), whole]


def weights_in(items: Sequence[Item]) -> Iterator[Path]:
    for item in items:
        if isinstance(item, Run):
            yield from item.weights
        else:
            yield from (piece for piece in item.pieces if isinstance(piece, tuple))


def statements_in(item: Item) -> Iterator[Statement]:
    if isinstance(item, Statement):
        yield item
    else:
        yield from itertools.chain.from_iterable(map(statements_in, item.items))


def unnumbered(name: str) -> str:
    """Returns a module's name without the number that tells it from its siblings."""
    return re.sub(r"[\W_]*\d+$", "", name) or "layer"


class _Grouper:
    def __init__(self, program: Program) -> None:
        self.functions: dict[Hashable, Function] = {}
        self._places = {statement: place for place, statement in enumerate(program.statements)}
        self._last = {x: place for each, place in self._places.items() for x in _read(each)}
        returned = (piece for piece, _ in program.results if isinstance(piece, Variable))
        self._last |= dict.fromkeys(returned, len(self._places))

    def items(self, statements: Sequence[Statement], depth: int) -> list[Item]:
        """Groups statements whose scopes agree in so many names."""
        items: list[Item] = []
        for name, group in itertools.groupby(statements, lambda s: s.scope[depth : depth + 1]):
            own = list(group)
            if name and len(own) == len(statements):
                return self.items(own, depth + 1)
            if name and len(own) >= _FEWEST_STATEMENTS:
                items.append(self._run(unnumbered(name[0]), self.items(own, depth + 1)))
                continue
            for statement in own:
                _name_after_module(statement, depth)
            items += own
        return self._with_repeats(items)

    def _with_repeats(self, items: list[Item]) -> list[Item]:
        """Makes a function of the run whose repeats cover the most, and so on with the rest."""
        numbers: dict[Hashable, int] = {}
        tokens = np.array([numbers.setdefault(_token(each), len(numbers)) for each in items])
        start, period, count = _best_repeat(tokens)
        if count < 2:
            return items
        end = start + period * count
        blocks = [items[first : first + period] for first in range(start, end, period)]
        are_calls = all(isinstance(each, Run) for each in blocks[0])
        runs = items[start:end] if are_calls else [self._run("block", each) for each in blocks]
        return [*self._with_repeats(items[:start]), *runs, *self._with_repeats(items[end:])]

    def _run(self, hint: str, items: Sequence[Item]) -> Run:
        made = [x for item in items for x in item.targets]
        read = dict.fromkeys(x for item in items for x in _read(item))
        parameters = tuple(x for x in read if x not in set(made))
        *_, end = statements_in(items[-1])
        freed = {x for item in items for each in statements_in(item) for x in each.frees}
        targets = tuple(
            x for x in made if x not in freed and self._last.get(x, 0) > self._places[end]
        )
        numbers = {x: place for place, x in enumerate((*parameters, *made))}
        lines = tuple((_token(each), *map(numbers.get, _read(each))) for each in items)
        key = hint, lines, *map(numbers.get, targets)
        function = self.functions.setdefault(key, Function(hint))
        function.runs.append(
            Run(function, items, parameters, targets, any(map(_uses_device, items)))
        )
        return function.runs[-1]


def _name_after_module(statement: Statement, depth: int) -> None:
    if len(statement.scope) > depth and statement.checksums and statement.kernel in _OF_MODULES:
        statement.targets[0].hint = unnumbered(statement.scope[-1])


def _read(item: Item) -> Sequence[Variable]:
    if isinstance(item, Run):
        return item.parameters
    return [*(piece for piece in item.pieces if isinstance(piece, Variable)), *item.frees]


def _uses_device(item: Item) -> bool:
    return item.uses_device if isinstance(item, Run) else "device" in item.pieces


def _token(item: Item) -> Hashable:
    """Returns what items share if they differ only in their tensors and their weights."""
    if isinstance(item, Run):
        return item.function
    return *(p if isinstance(p, str) else isinstance(p, tuple) for p in item.pieces), len(
        item.frees
    )


def _best_repeat(tokens: np.ndarray) -> tuple[int, int, int]:
    """Returns the start, the length and the count of the repeats that save the most lines."""
    best, saved = (0, 0, 0), 0
    for period in range(_FEWEST_STATEMENTS, min(len(tokens) // 2, _LONGEST_PERIOD) + 1):
        edges = np.flatnonzero(np.diff([0, *(tokens[period:] == tokens[:-period]), 0]))
        if len(lengths := edges[1::2] - edges[::2]):
            longest = int(lengths.argmax())
            count = int(lengths[longest]) // period + 1
            if (count - 1) * period > saved:
                best, saved = (int(edges[2 * longest]), period, count), (count - 1) * period
    return best


def _share_weights(function: Function) -> None:
    """Gives it a parameter for each part of the weights that differs from call to call."""
    columns = list(zip(*(weights_in(run.items) for run in function.runs), strict=True))
    everything = [path for paths in columns for path in paths]
    shared = _common_start(everything) if len(function.runs) == 1 else 0
    parameters: dict[tuple[Path, ...], int] = {}
    for paths in columns:
        same = _common_start([path[::-1] for path in paths])
        same = (
            len(paths[0]) - min(shared, max(len(paths[0]) - 1, 0)) if len(set(paths)) == 1 else same
        )
        starts = tuple(path[: len(path) - same] for path in paths)
        place = parameters.setdefault(starts, len(parameters))
        function.slots.append((place, paths[0][len(paths[0]) - same :]))
    for index, run in enumerate(function.runs):
        run.weights = [starts[index] for starts in parameters]


def _common_start(paths: Sequence[Path]) -> int:
    """Returns how many keys all of them start with."""
    same = itertools.takewhile(lambda keys: len(set(keys)) == 1, zip(*paths, strict=False))
    return len(list(same))
