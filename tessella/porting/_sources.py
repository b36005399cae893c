"""Where a port gets each array of its plan from."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tessella.compiler.plan._evaluating import outputs_of
from tessella.compiler.plan._ir import Alias, Host, Launch
from tessella.porting._statements import Path, Piece, Variable


class Known(NamedTuple):
    """It rests on weights and constants alone, and is worked out when a launch needs it."""

    make: Callable[[], Any]
    path: Path
    """The keys of the weight that it mostly comes from, if that has any."""
    identity: object
    """The same for views of the same elements."""


class FromInput(NamedTuple):
    """The host takes it from one of the caller's arrays."""

    place: int
    text: str
    """What follows that array's name, to give the elements of this one's extent."""


class OnChip(NamedTuple):
    """A launch has made it. With a `text`, the host takes it from that after the download."""

    variable: Variable
    text: str = ""


class OnHost(NamedTuple):
    """The host works it out between launches, as it does a single number."""

    pieces: tuple[Piece, ...]


Source = Known | FromInput | OnChip | OnHost


def worked_out(step: Launch | Alias | Host, given: Sequence[Known]) -> list[Known]:
    """Large arrays are made anew each time, so that only one is held. Small ones are kept."""

    def made() -> Sequence[Any]:
        known = {x: each.make() for x, each in zip(step.inputs, given, strict=True)}
        return outputs_of(step, known, is_exact=False)

    # A loop's counter would otherwise nest as deeply as the loop is long.
    kept = made() if all(y.size == 1 for y in step.outputs) else None

    def output(place: int) -> Any:
        return (kept or made())[place]

    is_view = isinstance(step, Alias) and step.meaning.name in ("reshape", "sharding_constraint")
    path = _path_after(step, given)
    return [
        Known(functools.partial(output, place), path, given[0].identity if is_view else object())
        for place in range(len(step.outputs))
    ]


def _path_after(step: Launch | Alias | Host, given: Sequence[Known]) -> Path:
    paths = [each.path for each in given if each.path]
    if step.meaning.name == "concatenate" and len(set(paths)) > 1:
        return tuple("_".join(dict.fromkeys(keys)) for keys in zip(*paths, strict=False))
    if step.meaning.name == "dynamic_slice" and paths and len(given) > 1:
        return f"layer_{int(given[1].make())}", *paths[0]
    return paths[0] if paths else ()
