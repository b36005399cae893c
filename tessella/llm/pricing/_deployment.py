"""A model in its formats on a system: how it is split over the chips, and whether it fits."""

import math
import re

from tessella import planning
from tessella._frozen import Frozen
from tessella._integers import ceil_div
from tessella.chips import _catalog
from tessella.chips._description import Device, DeviceLike
from tessella.chips._formats import size_in_bytes
from tessella.errors import TileMemoryError, UnsupportedError
from tessella.llm._architecture import Architecture
from tessella.llm._formats import Formats

_CHIPS_IN = {"n300": 2, "galaxy": 32}


class System(Frozen):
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


class Deployment(Frozen):
    """The chips form a mesh. Its rows share the heads and the MLP, and its columns the width."""

    shapes: Architecture
    formats: Formats
    system: System
    name: str
    """The model's, which planning's rules go by."""
    dram_readers: int | None = None
    """For each bank in a decode matmul. None leaves it to planning."""
    cache_in_l1: bool = False

    def __post_init__(self) -> None:
        self.formats.check_on(self.system.chip)

    @property
    def mesh_rows(self) -> int:
        return math.gcd(self.system.chips, self.shapes.kv_heads)

    @property
    def mesh_columns(self) -> int:
        return self.system.chips // self.mesh_rows

    @property
    def padded_vocabulary(self) -> int:
        is_galaxy = self.system.name == "galaxy"
        pad = (
            planning.compute_galaxy_padded_vocab_size
            if is_galaxy
            else planning.compute_padded_vocab_size
        )
        return pad(self.shapes.vocabulary, self.system.chips)

    def readers(self, group: str, columns: int) -> int:
        if self.dram_readers or group == "head":
            return self.dram_readers or 1
        board = self.system.name
        return planning.dram_sharded_matmul_num_workers(
            self.name, board, planning.TensorGroup(group), columns
        )

    def memory(self, users: int, context: int, chunk: int) -> dict[str, int]:
        """Bytes on one chip. A tied head is a second copy, since it has a layout of its own."""
        shapes, formats = self.shapes, self.formats
        layer = sum(
            size_in_bytes(k * n, getattr(formats, group)) for group, k, n in shapes.matmuls.values()
        )
        rows = shapes.vocabulary + shapes.max_positions * shapes.is_gpt2 + 2 * shapes.layers + 1
        weights = shapes.layers * layer + size_in_bytes(rows * shapes.width, formats.activation)
        weights += size_in_bytes(self.padded_vocabulary * shapes.width, formats.head)
        tokens = ceil_div(users, self.mesh_columns) * context  # a column has whole users
        keys = tokens * shapes.layers * shapes.kv_heads * shapes.head_size
        live = 3 * chunk * (shapes.width // self.mesh_columns + shapes.hidden // self.mesh_rows)
        return {
            "weights": ceil_div(weights, self.system.chips),
            "kv_cache": ceil_div(2 * size_in_bytes(keys, formats.kv_cache), self.mesh_rows),
            "activations": size_in_bytes(live, formats.activation),
        }

    def check_fit(self, users: int, context: int, chunk: int) -> None:
        needs, chip = self.memory(users, context, chunk), self.system.chip
        room = chip.num_tiles * chip._usable_memory // 2  # the kernels' buffers take the rest
        if self.cache_in_l1 and (cache := needs.pop("kv_cache")) > room:
            raise TileMemoryError(
                f"the KV cache needs {cache:,} bytes, and {chip.name}'s L1 has room for {room:,}; "
                "use fewer blocks, or DRAM"
            )
        if sum(needs.values()) > self.system.memory:
            parts = ", ".join(f"{name} {gibibytes(size)}" for name, size in needs.items())
            raise TileMemoryError(
                f"{self.name} does not fit on {self.system.name}: a chip has "
                f"{gibibytes(self.system.memory)} GiB and needs {gibibytes(sum(needs.values()))} "
                f"({parts}); use more chips, narrower formats or a smaller cache"
            )


def gibibytes(size: int) -> str:
    return f"{size / 2**30:,.2f}"
