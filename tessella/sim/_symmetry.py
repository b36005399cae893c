"""Which tiles do the same at the same time, so that one can stand for all."""

import collections
from collections.abc import Sequence

from tessella.sim._program import Program
from tessella.sim._state import Tile


def alike_tiles(program: Program) -> list[list[tuple[int, ...]]]:
    """Each cohort's tiles, grouped by what their teams are made of."""
    if not program.teams:
        return [[tuple(cohort.arguments)] for cohort in program.cohorts]
    cohort_of = {tile: i for i, cohort in enumerate(program.cohorts) for tile in cohort.arguments}
    kinds: dict[tuple[int, ...], int] = {}
    kind_of: dict[int, int] = {}
    for team in program.teams:
        kind = kinds.setdefault(tuple(cohort_of[tile] for tile in team), len(kinds))
        kind_of |= dict.fromkeys(team, kind)
    groups = []
    for cohort in program.cohorts:
        by_kind = collections.defaultdict(list)
        for tile in cohort.arguments:
            by_kind[kind_of.get(tile)].append(tile)
        groups.append([tuple(tiles) for tiles in by_kind.values()])
    return groups


def join_teams(program: Program, tiles: Sequence[Tile]) -> None:
    standing_for = {each: tile for tile in tiles for each in tile.ids}
    for team in program.teams:
        if not standing_for[team[0]].team:
            members = [standing_for[each] for each in team]
            for member in members:
                member.team = members
