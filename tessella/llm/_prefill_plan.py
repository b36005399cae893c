"""How prompts are padded, batched and chunked, by the rules of tt-metal's prefill/plan.py."""

import collections
import dataclasses
from collections.abc import Sequence

from tessella._integers import ceil_div

SHORTEST, CHUNK_UNIT = 128, 2048
_LARGEST_WAVE, _MOST_WAVE_TOKENS = 32, 131072


@dataclasses.dataclass(frozen=True)
class Wave:
    """One run of a program of `size` rows by `length` tokens, from position `start`."""

    rows: tuple[int, ...]
    size: int
    length: int
    start: int = 0


def padded_length(tokens: int) -> int:
    return SHORTEST if tokens <= SHORTEST else max(power_of_two(tokens), 1024)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def chunk_length(tokens: int, max_chunk: int) -> int:
    if (length := padded_length(tokens)) <= max_chunk:
        return length
    return next(size for size in range(max_chunk, 0, -CHUNK_UNIT) if length % size == 0)


def plan_prefill(
    lengths: Sequence[int], cached: Sequence[int], max_chunk: int, max_wave: int
) -> list[Wave]:
    """A group of one padded length is one wave, or else goes row by row."""
    groups = collections.defaultdict(list)
    for row, (length, start) in enumerate(zip(lengths, cached, strict=True)):
        if length > start:
            groups[padded_length(length - start)].append(row)
    waves = []
    for length, rows in groups.items():
        size = power_of_two(len(rows))
        is_small = size <= min(max_wave, _LARGEST_WAVE) and size * length < _MOST_WAVE_TOKENS
        if is_small and length <= max_chunk and not any(cached[row] for row in rows):
            waves.append(Wave(tuple(rows), size, length))
            continue
        chunk = chunk_length(length, max_chunk)
        waves += [
            Wave((row,), 1, chunk, cached[row] + index * chunk)
            for row in rows
            for index in range(ceil_div(lengths[row] - cached[row], chunk))
        ]
    return waves
