"""Says what each thread of a deadlocked program waits for."""

import collections
from collections.abc import Collection, Sequence

from tessella.sim import _program as ir
from tessella.sim._state import Thread

_MOST_NAMED = 8


def described_deadlock(stuck: Sequence[Thread], not_at_sync: Collection[Thread]) -> str:
    cycle = max(thread.time for thread in stuck)
    if stuck[0].line:
        return "\n  ".join([f"deadlock at cycle {cycle}:", *_by_line(stuck)])
    lines = [f"{thread} waits for {_awaited(thread, not_at_sync)}" for thread in stuck]
    if len(lines) > _MOST_NAMED:
        lines[_MOST_NAMED:] = [f"and {len(lines) - _MOST_NAMED} more threads"]
    return f"deadlock at cycle {cycle}: " + "; ".join(lines)


def _by_line(stuck: Sequence[Thread]) -> list[str]:
    """A user's threads that wait at one line for the same thing are named together."""
    alike = collections.defaultdict(list)
    for thread in stuck:
        alike[thread.name, thread.line, _block(thread)].append(thread)
    lines = []
    for (name, line, awaited), threads in alike.items():
        tiles = [thread.tile.cohort.name for thread in threads[:_MOST_NAMED]]
        more = f" and {len(threads) - len(tiles)} more" * (len(threads) > len(tiles))
        lines.append(f"{line}: {name}() on {', '.join(tiles)}{more} waits for {awaited}")
    return lines


def _block(thread: Thread) -> str:
    match instruction := thread.code[thread.position].instruction:
        case ir.Wait(buffer):
            return f"a block of {buffer.name}, which is empty"
        case ir.Reserve(buffer):
            return f"room in {buffer.name}, which is full"
        case ir.Receive(channel):
            return f"a block through {channel}"
    raise TypeError(instruction)


def _awaited(thread: Thread, not_at_sync: Collection[Thread]) -> str:
    match thread.code[thread.position].instruction:
        case ir.Wait(buffer, pages):
            filled = thread.tile.rings[buffer.name].filled
            return f"{pages} pages in buffer {buffer.name!r}, which holds {filled}"
        case ir.Reserve(buffer, pages):
            free = buffer.pages - thread.tile.rings[buffer.name].filled
            return f"{pages} free pages in buffer {buffer.name!r}, which has {free}"
        case ir.Await(semaphore, count):
            value = thread.tile.semaphores[semaphore]
            return f"semaphore {semaphore!r} to go from {value} to {count}"
        case ir.Receive(channel):
            return f"a message through {channel!r}"
    return f"a sync that {min(not_at_sync, key=lambda each: each.number)} does not reach"
