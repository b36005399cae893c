"""Which pages of a matmul's result each Tensix core makes, in which order, and who feeds it."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from tessella._frozen import Frozen
from tessella._integers import ceil_div


class Shares(Frozen):
    batch: int
    grid: tuple[int, int, int]
    """Teams, and the rows and columns of cores in each. Cores are numbered in that order."""
    share: tuple[int, int]
    block: tuple[int, int]
    """What a core makes of its share in one round."""
    sharing: tuple[int, int]
    """How many cores get each block of A, and of B."""
    a_is_in_place: bool

    @property
    def counts(self) -> tuple[int, ...]:
        """Of rounds: over the batch, down a share and across it."""
        return ceil_div(self.batch, self.grid[0]), *map(ceil_div, self.share, self.block)

    @property
    def padded(self) -> tuple[int, ...]:
        """The batch, bands and columns that the rounds reach."""
        (teams, *cores), (members, *counts) = self.grid, self.counts
        sides = zip(cores, self.share, counts, self.block, strict=True)
        return teams * members, *((n - 1) * share + count * own for n, share, count, own in sides)

    def rounds(self, cores: Sequence[int]) -> Iterator[tuple[np.ndarray, ...]]:
        """Each core's matrix of the batch, its bands and its columns."""
        team, row, column = np.unravel_index(cores, self.grid)
        (m, n), (down, across) = self.block, self.share
        for member, i, j in itertools.product(*map(range, self.counts)):
            bands = row[:, None] * down + i * m + np.arange(m)
            yield (
                team + member * self.grid[0],
                bands,
                column[:, None] * across + j * n + np.arange(n),
            )

    def sends(self, name: str, core: int) -> bool:
        """A goes along a row of cores, and the other operands down a column."""
        row, column = divmod(core, self.grid[2])
        return not (column % self.sharing[0] if name == "a" else row % self.sharing[1])

    def receivers(self, name: str, sender: int) -> range:
        step, count = (1, self.sharing[0]) if name == "a" else (self.grid[2], self.sharing[1])
        return range(sender + step, sender + count * step, step)
