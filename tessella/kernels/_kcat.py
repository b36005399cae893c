"""The kcat operand, [y_hi | y_hi | y_lo | ones | zeros]. Each part starts a new page."""

from tessella._integers import ceil_div
from tessella.chips._description import PAGE


def part_width(width: int) -> int:
    return ceil_div(width, PAGE) * PAGE


def fewest_pages(width: int) -> int:
    return 3 * ceil_div(width, PAGE) + 1


def constant_columns(width: int, pages: int) -> list[tuple[range, float]]:
    """All that is not y: each part's padding, the ones and the zeros."""
    part = part_width(width)
    return [
        *((range(i * part + width, (i + 1) * part), 0.0) for i in range(3)),
        (range(3 * part, 3 * part + PAGE), 1.0),
        (range(3 * part + PAGE, pages * PAGE), 0.0),
    ]
