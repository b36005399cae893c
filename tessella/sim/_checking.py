"""Runs a program once, tile by tile and without data, to learn whether it is sound."""

from collections.abc import Collection, Sequence

from tessella.chips._description import Device
from tessella.errors import TileMemoryError
from tessella.sim import _program as ir
from tessella.sim._clocks import Semaphore
from tessella.sim._engine import observe_program
from tessella.sim._places import Places
from tessella.sim._provenance import Provenance
from tessella.sim._races import RaceDetector
from tessella.sim._state import Thread, Tile


def check_races(program: ir.Program, device: Device) -> None:
    """Raises `RaceError` if some schedule has a race, and `DeadlockError` if this one hangs."""
    _checked(program, device, None, frozenset())


def provenance_of(
    program: ir.Program, device: Device, inputs: Sequence[ir.PagedArray]
) -> Provenance:
    """Works as `check_races` does, for a program whose arithmetic is in `Evaluate`s."""
    found = _checked(program, device, inputs, frozenset())
    if found.fault:
        raise TileMemoryError(found.fault)
    return found


class _Checker:
    def __init__(
        self,
        program: ir.Program,
        inputs: Sequence[ir.PagedArray] | None,
        distrusted: Collection[Semaphore],
    ) -> None:
        self._places, self._distrusted = Places(program), distrusted
        self._follows_values = inputs is not None
        self.provenance = Provenance(inputs or (), program.page_shape)

    def start(self, tiles: Sequence[Tile]) -> "_Checker":
        self.detector = RaceDetector(tiles, self._places, self._distrusted)
        return self

    def perform(self, thread: Thread, instruction: ir.Instruction) -> None:
        effect = self._places.effect(thread, instruction)
        self.detector.perform(thread, instruction, effect)
        if self._follows_values:
            self.provenance.perform(thread, instruction, effect)

    def synchronise(self) -> None:
        self.detector.clocks.synchronise()

    def finish(self) -> None:
        self.detector.finish()


def _checked(
    program: ir.Program,
    device: Device,
    inputs: Sequence[ir.PagedArray] | None,
    distrusted: frozenset[Semaphore],
) -> Provenance:
    """If a semaphore turns out to be ambiguous, the program is checked again without its help."""
    checker = _Checker(program, inputs, distrusted)
    observe_program(program, device, checker.start)
    if ambiguous := checker.detector.clocks.ambiguous - distrusted:
        return _checked(program, device, inputs, distrusted | ambiguous)
    return checker.provenance
