"""Finding a device by name, and the default device."""

import contextlib
import dataclasses
import numbers
import os
import re
from collections.abc import Iterator, Sequence

import jax

from tessella.chips import _graphcore, _tenstorrent
from tessella.chips._description import Device, DeviceLike, TensixCosts
from tessella.errors import UnsupportedError, _ArgumentError

_CARDS = {card.name: card for card in (*_tenstorrent.CARDS, *_graphcore.CARDS)}
# Tenstorrent's product pages, and tt-metal's models/README.md for the Wormhole QuietBox.
_PRODUCTS = {
    "n300": ("n300", 2),
    "t3k": ("n300", 8),
    "quietbox": ("n300", 8),
    "galaxy": ("galaxy", 32),
    "p300": ("p150", 2),
}
"""A chip, and how many of them."""
_ALIASES = {"wormhole": "n150", "wormholeb0": "n150", "blackhole": "p150", "ipu": "gc200"}
_ALIASES |= {"t3000": "t3k", "tg": "galaxy"}
_BOARDS = {"n150": "ds", "n300": "ds", "p100": "a", "p150": "abc", "p300": "abc"}
_ALIASES |= {card + letter: card for card, letters in _BOARDS.items() for letter in letters}
_ENVIRONMENT_VARIABLE = "TESSELLA_DEVICE"

# A user context is part of jit's cache key, so a function is traced again for each default.
_chosen_default = jax.make_user_context(default_value=None)


def devices() -> list[Device]:
    """Every chip that Tessella simulates."""
    return list(_CARDS.values())


def device(name: DeviceLike = None, *, grid: Sequence[int] | None = None) -> Device:
    """The chip called `name`, in any letter case, or the default device.

    Args:
        name: a name from `devices()`, a board's such as `p150a`, or `wormhole` (n150), `blackhole`
            (p150) or `ipu` (gc200). A system, such as `t3k` or `p150x4`, gives one of its chips,
            which knows how it is joined to the others.
        grid: (columns, rows) to use in place of a Tensix card's usual compute grid.
    """
    found = _named(name)
    return found if grid is None else _with_grid(found, grid, found._largest_grid)


def restored(name: str, grid: Sequence[int] | None) -> Device:
    """Returns a stored device. Earlier releases took any grid that the architecture has."""
    found = _named(name)
    return found if grid is None else _with_grid(found, grid)


@contextlib.contextmanager
def default_device(name: Device | str) -> Iterator[Device]:
    """Within the block, plain arrays go to this device unless a call names another."""
    chosen = _named(name)
    with _chosen_default(chosen):
        yield chosen


def _named(name: DeviceLike) -> Device:
    if isinstance(name, Device):
        return _unaltered(name)
    if name is not None:
        return _parsed(name, "device")
    chosen: Device | None = _chosen_default.value
    text = os.environ.get(_ENVIRONMENT_VARIABLE) or "p150"
    return chosen or _parsed(text, f"${_ENVIRONMENT_VARIABLE}")


def chips_of(chip: Device) -> int:
    """Returns how many chips its system has, or else its card."""
    return chip._system_chips or _PRODUCTS.get(chip.name, ("", 1))[1]


def spelt(name: str) -> str:
    """Case, spaces, hyphens and underscores do not count, and an alias gives what it stands for."""
    key = re.sub(r"[\s_-]", "", name.lower())
    return _ALIASES.get(key, key)


def check_joined(chip: Device, chips: int) -> None:
    most = chip._links.most_chips if chip._links else 1
    if not 1 <= chips <= most:
        raise UnsupportedError(f"{chips} {chip.name} chips cannot be joined; use from 1 to {most}")


def _parsed(name: object, what: str) -> Device:
    key, cards = spelt(name) if isinstance(name, str) else "", 1
    if several := re.fullmatch(r"(.+)x([0-9]{1,4})", key):
        key, cards = spelt(several[1]), int(several[2])
    card, chips = _PRODUCTS.get(key, (key, 1))
    if card not in _CARDS:
        names = ", ".join(_CARDS | _PRODUCTS)
        raise _ArgumentError(
            f"unknown {what} {name!r}; use one of {names}, wormhole, blackhole or ipu"
        )
    check_joined(_CARDS[card], chips * cards)
    if key == card and cards == 1:
        return _CARDS[card]
    system = key if cards == 1 else f"{key}x{cards}"
    return dataclasses.replace(_CARDS[card], _system=system, _system_chips=chips * cards)


def _unaltered(given: Device) -> Device:
    """A compiled program names its device by card and grid, so other edits would be lost."""
    card = _parsed(given._full_name, "device")
    if given != card and (given.grid is None or given != _with_grid(card, given.grid)):
        raise UnsupportedError(
            f"this description of {card.name} was edited, and only its grid can be changed; "
            f"use tessella.device({card.name!r}, grid=...)"
        )
    return given


def _with_grid(card: Device, grid: Sequence[int], most: tuple[int, int] | None = None) -> Device:
    if not isinstance(card._costs, TensixCosts):
        raise _ArgumentError(f"{card.name} is an IPU and has no grid; leave out grid={grid!r}")
    most = most or (len(card._costs.worker_x), len(card._costs.worker_y))
    sizes = grid if isinstance(grid, Sequence) else ()
    if len(sizes) != 2 or not all(
        isinstance(size, numbers.Integral) and 1 <= size <= limit
        for size, limit in zip(sizes, most, strict=True)
    ):
        raise _ArgumentError(
            f"grid={grid!r} does not fit {card.name}, which has {most[0] * most[1]} cores; give "
            f"(columns, rows) from (1, 1) to {most}"
        )
    columns, rows = map(int, sizes)
    return dataclasses.replace(card, grid=(columns, rows), num_tiles=columns * rows)
