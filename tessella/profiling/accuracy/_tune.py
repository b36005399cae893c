"""`tune`: the fastest policy that is accurate enough."""

import dataclasses
import functools
import math
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from tessella._garbage import rarely_collected
from tessella._integers import checked_integer
from tessella.arrays._placement import device_of
from tessella.chips._description import DeviceLike
from tessella.compiler._offload import offload
from tessella.compiler._policy import Policy
from tessella.core._arguments import Arguments, check_callable, checked_flag
from tessella.errors import _ArgumentError
from tessella.profiling import _sections
from tessella.profiling._profile import profile
from tessella.profiling._report import Report
from tessella.profiling.accuracy import _plots
from tessella.profiling.accuracy._agreement import checked_pcc
from tessella.profiling.accuracy._compare import Comparison, compare
from tessella.profiling.accuracy._search import Search, Trial
from tessella.profiling.accuracy._walk import Traced


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Tuned:
    """Print it for the frontier. All its figures are with `optimize=True`."""

    policy: Policy
    """The fastest that was found to hold the target or, if none does, the most accurate."""
    report: Report
    comparison: Comparison
    """From a full run under that policy."""
    frontier: tuple[Trial, ...]
    """The `cycles`, `pcc` and `policy` of each trial that is worth its loss, fastest first."""
    _trials: tuple[Trial, ...]
    _min_pcc: float

    def plot(self) -> Any:
        """A matplotlib figure of PCC against cycles. It needs the `plot` extra."""
        chosen = Trial(self.report.cycles, self.comparison.pcc, self.policy)
        return _plots.frontier(self._trials, self.frontier, chosen, self._min_pcc)

    @property
    def _heading(self) -> str:
        figures = f"PCC {self.comparison.pcc:.6f} in {self.report.cycles:,} cycles"
        tried = f"of the {len(self._trials)} policies that were tried on {self.report.device}"
        if self.comparison.pcc < self._min_pcc:
            return f"None {tried} reaches a PCC of {self._min_pcc}. The best has {figures}."
        return f"The best {tried} that holds a PCC of {self._min_pcc} has {figures}."

    def _parts(self) -> list[_sections.Section]:
        rows = [
            ("*" * (policy == self.policy), cycles, f"{pcc:.6f}", repr(policy))
            for cycles, pcc, policy in self.frontier
        ]
        return [self._heading, _sections.Table(("", "cycles", "PCC", "policy"), rows, "lrrl")]

    def __repr__(self) -> str:
        return _sections.as_text(self._parts())

    def _repr_html_(self) -> str:
        return _sections.as_html(self._parts())


def tune(
    fn: Callable[..., Any],
    device: DeviceLike = None,
    min_pcc: float = 0.99,
    budget: int | None = None,
    *,
    weight_argnums: int | Sequence[int] | None = None,
    progress: bool = True,
) -> Callable[..., Tuned]:
    """Makes a function that finds the fastest `Policy` under which `fn(*args)` holds a PCC.

    Its result has the `policy`, with its `report` and its `comparison`, and the `frontier` of
    cycles against PCC. Print it, or `plot()` it. If no policy reaches the target, it warns, and
    gives the most accurate one. Run the answer with `offload(..., policy=policy, optimize=True)`.

    The search, all with `optimize=True`:

    1. It starts from bfloat16 at HiFi4, and tries wider formats if that misses the target.
    2. It tries ttnn's norms, and then four faster levels, down to bfloat4_b weights at LoFi. An
       IPU's levels are float16, with float32 or float16 sums.
    3. It gives one scope at a time a level, with all else exact. Those losses nearly add up, so
       they put the scopes in order, and whole runs find how many can be sped up. Past 48 scopes,
       neighbours under one parent share a level.
    4. It tries the fast forms of functions, and checks the best policy with a full, compiled run.

    The frontier has the `cycles`, `pcc` and `policy` of each trial that is at least 0.5% faster
    than all that are more accurate. Overrides must save 2% more, and a further 0.1% each. What an
    op with XLA's values saves does not count. A policy under which a `while_loop` takes over three
    times float32's trips, and 50 more, is given up.

    Args:
        fn: the model, not yet offloaded. Its Flax modules and named scopes are tuned one by one.
        min_pcc: the least PCC of its results against float32, on these arguments.
        budget: the most policies to try. If None, as many as the search needs: about 12.
        weight_argnums: as for `offload`.
        progress: print a line for each policy to standard error.
    """
    check_callable(fn, "tune")
    least = checked_pcc(min_pcc)
    most = math.inf if budget is None else checked_integer("budget", budget, 1)
    say = _say if checked_flag("progress", progress) else lambda _: None

    @rarely_collected()
    def tuned(*args: Any, **kwargs: Any) -> Tuned:
        chip, arguments = device_of((args, kwargs), device), Arguments(args, kwargs)
        if Traced(fn, arguments).offloads:
            raise _ArgumentError(
                "the function, or a part of it, is offloaded already, and would keep its own "
                "settings; pass tune the plain function"
            )

        @functools.cache
        def port(policy: Policy) -> Callable[..., Any]:
            return offload(fn, chip, policy=policy, optimize=True, weight_argnums=weight_argnums)

        search = Search(port, arguments, chip, least, most, say)
        search.run()
        checked: dict[Policy, Comparison] = {}
        while (best := search.best()).policy not in checked:
            say("     checking the best with a full run")
            checked[best.policy] = compare(port(best.policy))(*args, **kwargs)
            search.trials[best.policy] = best._replace(pcc=checked[best.policy].pcc)
        trials = tuple(search.trials.values())
        result = Tuned(
            policy=best.policy,
            report=profile(port(best.policy), chip)(*args, **kwargs),
            comparison=checked[best.policy],
            frontier=tuple(search.frontier(trials)),
            _trials=trials,
            _min_pcc=least,
        )
        if best.pcc < least:
            warnings.warn(result._heading, stacklevel=3)
        return result

    return tuned


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
