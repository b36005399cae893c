"""A function's results in float32, which the chip's are measured against."""

import functools

from tessella.errors import _ArgumentError
from tessella.profiling.accuracy._agreement import (
    Agreement,
    agreements,
    check_reference,
    has_numbers,
)
from tessella.profiling.accuracy._walk import Arrays, KernelCall, Loops, Traced, Visit, floats


class Reference:
    def __init__(self, traced: Traced, visit: Visit = KernelCall.in_float32) -> None:
        self._loops = Loops()
        results = traced.in_float32(visit, self._loops)
        self.places = [place for place, each in enumerate(results) if has_numbers(each)]
        """Those of the results that are compared."""
        self.names = [traced.result_names[place] for place in self.places]
        self._expected = self._compared(results)
        if not floats(self._expected) and not (self.places and traced.computes_floats):
            raise _ArgumentError(
                "the function computes no floating-point array, so there is no PCC; return the "
                "logits or scores that its results are chosen from"
            )
        for name, expected in zip(self.names, self._expected, strict=True):
            check_reference(name, expected)
        self._again = functools.cache(lambda: self._compared(traced.nudged(self.limited_loops())))

    def limited_loops(self) -> Loops:
        """Returns a limit for a run in other formats, in which a loop may never converge."""
        return Loops(expected=self._loops.longest)

    def agreements(self, results: Arrays) -> list[Agreement]:
        return agreements(self._compared(results), self._expected, again=self._again)

    def _compared(self, results: Arrays) -> Arrays:
        return [results[place] for place in self.places]
