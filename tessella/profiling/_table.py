"""Plain-text tables."""

from collections.abc import Sequence


def format_table(header: Sequence[str], rows: Sequence[Sequence[object]], *, align: str) -> str:
    """`align` has an `r` for each column that is aligned right, and an `l` for the others."""
    cells = [header, *([format_cell(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.rjust(width) if side == "r" else cell.ljust(width)
            for cell, width, side in zip(row, widths, align, strict=True)
        ).rstrip()
        for row in cells
    )


def format_cell(cell: object) -> str:
    """A user's name may hold anything, so line breaks and a terminal's codes are spelled out."""
    if isinstance(cell, int):
        return f"{cell:,}"
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in str(cell))


def format_shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"
