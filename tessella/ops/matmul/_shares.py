"""Which pages of a matmul's result each Tensix core makes, in which order, and who feeds it."""

from tessella._frozen import Frozen
from tessella._integers import ceil_div
from tessella.sim._index import Index
from tessella.sim._program import CORE, Cores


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

    def origin(self, core: Index, turn: Index) -> tuple[Index, Index, Index]:
        """Returns the matrix of the batch, the band and the column where a round's block starts."""
        (teams, rows, columns), (_, down, across) = self.grid, self.counts
        matrix = core // (rows * columns) + turn // (down * across) * teams
        band = core // columns % rows * self.share[0] + turn // across % down * self.block[0]
        return matrix, band, core % columns * self.share[1] + turn % across * self.block[1]

    def sends(self, name: str, core: int) -> bool:
        """A goes along a row of cores, and the other operands down a column."""
        row, column = divmod(core, self.grid[2])
        return not (column % self.sharing[0] if name == "a" else row % self.sharing[1])

    def receivers(self, name: str) -> Cores:
        """Returns those of the core that sends."""
        if name == "a":
            return Cores(CORE + 1, columns=self.sharing[0] - 1)
        return Cores(CORE + self.grid[2], rows=self.sharing[1] - 1, row_step=self.grid[2])
