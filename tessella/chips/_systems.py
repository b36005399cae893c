"""The chips of a card or a box that one program uses."""

from tessella._frozen import Frozen
from tessella.chips import _catalog
from tessella.chips._description import Device, DeviceLike


class System(Frozen):
    chip: Device
    chips: int

    def __post_init__(self) -> None:
        _catalog.check_joined(self.chip, self.chips)

    @property
    def name(self) -> str:
        whole = self.chip._full_name
        is_whole = self.chips == _catalog.chips_of(self.chip)
        return whole if is_whole else f"{self.chips} of {whole}'s chips"

    @property
    def memory(self) -> int:
        """Of one chip. An IPU has only its tiles' own."""
        return self.chip._dram_bytes or self.chip.num_tiles * self.chip._usable_memory

    @property
    def is_galaxy(self) -> bool:
        return self.name == "galaxy"

    def with_chips(self, chips: int) -> "System":
        """Returns the system of as many such cards as have those chips."""
        cards, rest = divmod(chips, _catalog.chips_of(self.chip))
        if rest:
            return System(self.chip, chips)
        return System(_catalog.restored(f"{self.chip._full_name}x{cards}", self.chip.grid), chips)


def system_of(device: DeviceLike) -> System:
    """A name is all of its chips. A `Device` is one chip, unless it is one of a named system."""
    chip = _catalog.device(device)
    is_one = isinstance(device, Device) and chip._full_name == chip.name
    return System(chip, 1 if is_one else _catalog.chips_of(chip))
