"""A model in its formats on a system: how it is split over the chips, and whether it fits."""

import dataclasses
import functools
import math
from typing import Any

import jax

from tessella import planning
from tessella._frozen import Frozen
from tessella._integers import ceil_div
from tessella.chips._formats import size_in_bytes
from tessella.chips._systems import System
from tessella.errors import TileMemoryError
from tessella.llm._formats import Formats
from tessella.llm._kernels import COLUMNS, ROWS
from tessella.llm._layout import weight_layout
from tessella.llm.architectures._description import Architecture

_WIDEST_WHOLE_NORM = 4096
_GALAXY_ROWS = 8


class Deployment(Frozen):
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
    def mesh(self) -> tuple[int, int]:
        """A row has whole key-value heads."""
        longest = _GALAXY_ROWS if self.system.is_galaxy else self.system.chips
        rows = math.gcd(longest, self.shapes.kv_heads)
        return rows, self.system.chips // rows

    @functools.cached_property
    def padded(self) -> Architecture:
        """With sizes that the mesh divides."""
        chips, shapes = self.system.chips, self.shapes
        layers = (
            dataclasses.replace(each, hidden=ceil_div(each.hidden, chips) * chips)
            for each in shapes.layers
        )
        width = ceil_div(shapes.width, chips) * chips
        return dataclasses.replace(shapes, width=width, layers=tuple(layers))

    @property
    def padded_vocabulary(self) -> int:
        pad = (
            planning.compute_galaxy_padded_vocab_size
            if self.system.is_galaxy
            else planning.compute_padded_vocab_size
        )
        return pad(self.shapes.vocabulary, self.system.chips)

    def layout(self, *, spreads_residual: bool = False) -> dict[str, Any]:
        residual = (COLUMNS, ROWS) if spreads_residual else COLUMNS
        return weight_layout(self.padded, self.padded_vocabulary, self.system.chips, residual)

    @property
    def spreads_prefill(self) -> bool:
        """On a line of Tensix chips, each has a part of a wide residual (`is_distributed_norm`)."""
        is_line = self.mesh[0] == self.system.chips > 1 and self.system.chip.family == "tensix"
        return is_line and self.shapes.width > _WIDEST_WHOLE_NORM

    @property
    def user_groups(self) -> int:
        """In decode each column attends for its own users, and has only their cache."""
        return 1 if self.shapes.has_learned_positions else self.mesh[1]

    def readers(self, group: str, columns: int) -> int:
        if self.dram_readers or group in ("head", "activation"):
            return self.dram_readers or 1
        return planning.dram_sharded_matmul_num_workers(
            self.name, self.system.name, planning.TensorGroup(group), columns
        )

    def with_planned_readers(self) -> "Deployment":
        """Itself, if planning agrees with it."""
        planned, shapes = dataclasses.replace(self, dram_readers=None), self.shapes
        matrices = (m for layer in set(shapes.layers) for m in shapes.matrices(layer).values())
        counts = {planned.readers(group, shape[-1]) for group, shape in matrices}
        return self if counts | {1} == {self.dram_readers} else planned

    def memory(self, users: int, context: int, chunk: int) -> dict[str, int]:
        """Bytes on one chip. Those of the activations are a bound."""
        shapes, formats, (rows, columns) = self.padded, self.formats, self.mesh
        sharers = {None: 1, ROWS: rows, COLUMNS: columns}
        weights = sum(
            size_in_bytes(math.prod(each.whole_shape), getattr(formats, each.group))
            // math.prod(sharers[axis] for axis in jax.tree.leaves(each.axes))
            for each in jax.tree.leaves(self.layout())
        )
        tokens = ceil_div(users, self.user_groups) * context
        keys = tokens * len(shapes.layers) * shapes.kv_heads // rows * shapes.head_size
        widest = max(
            (each.experts or 1) * (shapes.width // columns + each.hidden // rows)
            for each in shapes.layers
        )
        return {
            "weights": weights,
            "kv_cache": 2 * size_in_bytes(keys, formats.kv_cache),
            "activations": size_in_bytes(3 * chunk * widest, formats.activation),
        }

    def check_fit(self, memory: dict[str, int]) -> None:
        needs, chip = dict(memory), self.system.chip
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
