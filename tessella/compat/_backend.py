"""The IPU device of Graphcore's JAX fork, and which backend a program is traced for."""

import dataclasses
import enum

import jax

from tessella._jax_versions import is_jitted
from tessella.chips import _catalog
from tessella.chips._description import Device

on_cpu_backend = jax.make_user_context(default_value=False)
installed_chips: list[Device] = []


class IpuTargetType(enum.IntEnum):
    IPU = 0
    IPU_MODEL = 1


@dataclasses.dataclass(frozen=True)
class IpuDevice:
    chip: Device
    id: int = 0
    process_index: int = 0
    platform: str = "ipu"
    device_kind: str = "ipu"
    num_worker_contexts: int = 6
    target_type: IpuTargetType = IpuTargetType.IPU
    is_ipu_model: bool = False

    @property
    def num_tiles(self) -> int:
        return self.chip.num_tiles

    @property
    def tile_clock_frequency(self) -> float:
        return self.chip.clock_hz

    @property
    def bytes_per_tile(self) -> int:
        return self.chip.tile_memory


def chip() -> Device:
    """The default device if that is an IPU, else the installed one, else gc200."""
    default = _catalog.device()
    return default if default.family == "ipu" else (*installed_chips, _catalog.device("gc200"))[0]


def is_jitted_for_ipu() -> bool:
    return is_jitted() and not on_cpu_backend.value
