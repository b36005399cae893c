"""Units that tiles share and queue for: DRAM banks, other cores' L1, or links between chips."""

import math
from collections.abc import Hashable

from tessella.sim._state import Cause, Thread


class Servers:
    """Pages are dealt to the servers in turn, and each serves its pages in order.

    Requests made in the same cycle interleave, and so finish together.
    """

    def __init__(self, count: int, cause: Cause) -> None:
        self._cause = cause
        self._free = [0] * count  # the next to be dealt a page is first
        self._requests: list[tuple[Thread, int, float, int]] = []

    def request(self, thread: Thread, pages: int, page_cycles: float, travel: int) -> None:
        """The copy is done `travel` cycles after its last page has been served."""
        self._requests.append((thread, pages * len(thread.tile.ids), page_cycles, travel))

    def serve(self, now: int) -> None:
        if not self._requests:
            return
        servers, served = len(self._free), now
        for page_cycles in sorted({each for _, _, each, _ in self._requests}):
            pages = sum(count for _, count, each, _ in self._requests if each == page_cycles)
            rounds, extra = divmod(pages, servers)
            for server in range(min(pages, servers)):
                busy = math.ceil((rounds + (server < extra)) * page_cycles)
                self._free[server] = max(self._free[server], now) + busy
                served = max(served, self._free[server])
            self._free = self._free[extra:] + self._free[:extra]
        for thread, _, _, travel in self._requests:
            thread.expect_copy(served + travel, self._cause)
        self._requests.clear()

    def state(self, now: int) -> Hashable:
        requests = tuple((thread.number, *rest) for thread, *rest in self._requests)
        return tuple(max(free - now, 0) for free in self._free), requests

    def skip(self, cycles: int) -> None:
        self._free = [free + cycles for free in self._free]
