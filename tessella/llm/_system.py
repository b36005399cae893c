"""The chips that one model is spread over."""

import dataclasses
import re

from tessella.chips import _catalog
from tessella.chips._catalog import DeviceLike
from tessella.chips._description import Device
from tessella.errors import UnsupportedError

_CHIPS_IN = {"n300": 2, "galaxy": 32}


@dataclasses.dataclass(frozen=True)
class System:
    chip: Device
    chips: int

    def __post_init__(self) -> None:
        most = self.chip._links.most_chips if self.chip._links else 1
        if not 1 <= self.chips <= most:
            raise UnsupportedError(
                f"{self.chips} {self.chip.name} chips cannot be joined; use from 1 to {most}"
            )

    @property
    def name(self) -> str:
        cards, rest = divmod(self.chips, _CHIPS_IN.get(self.chip.name, 1))
        if rest:
            return f"{self.chips} of {self.chip.name}'s chips"
        return self.chip.name + (f"x{cards}" if cards > 1 else "")

    @property
    def memory(self) -> int:
        """Of one chip. An IPU has only its tiles' own."""
        return self.chip._dram_bytes or self.chip.num_tiles * self.chip._usable_memory


def system_of(device: DeviceLike) -> System:
    """A card's name is all of its chips, and `p150x4` is four cards. A `Device` is one chip."""
    if isinstance(device, Device):
        return System(_catalog.device(device), 1)
    several = isinstance(device, str) and re.fullmatch(r"(.+)x([0-9]{1,4})", device.lower().strip())
    chip = _catalog.device(several[1] if several else device)
    return System(chip, _CHIPS_IN.get(chip.name, 1) * (int(several[2]) if several else 1))
