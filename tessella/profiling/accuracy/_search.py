"""The search for a policy.

Each level of precision is tried on the whole model. Then one scope at a time takes a level while
all else stays exact, which gives what that costs in PCC. Such losses nearly add up, so they put the
steps from accurate to fast in order, and real runs find how many of those can be taken.
"""

import collections
import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tessella.chips._description import Device
from tessella.compiler._policy import Policy
from tessella.core._arguments import Arguments
from tessella.profiling._profile import profile
from tessella.profiling._report import Report
from tessella.profiling.accuracy._agreement import Agreement
from tessella.profiling.accuracy._compare import reference_of
from tessella.profiling.accuracy._policies import described, group_at, groups_of, levels, mixed
from tessella.profiling.accuracy._walk import Arrays, Step, Traced, floats

_WORTHWHILE = 0.005
"""A smaller share of the cycles is not worth another trial."""
_CONTRACTIONS, _NORMS = ("matmul", "conv2d", "attention"), ("layer_norm", "rms_norm")


class Trial(NamedTuple):
    cycles: int
    pcc: float
    policy: Policy


class _Option(NamedTuple):
    """A level, for one group of scopes."""

    cycles: int
    loss: float
    level: Policy


@dataclasses.dataclass
class Search:
    port: Callable[[Policy], Callable[..., Any]]
    arguments: Arguments
    device: Device
    min_pcc: float
    budget: float
    say: Callable[[str], None]
    trials: dict[Policy, Trial] = dataclasses.field(default_factory=dict)
    reports: dict[Policy, Report] = dataclasses.field(default_factory=dict)
    _expected: Arrays = ()

    def run(self) -> None:
        (plain, *faster), safer = levels(self.device)
        self._tried(plain)
        for level in safer:
            if self._can_go_on and not self._holds:
                self._tried(level)
        # ttnn's norms save more than any level, for little PCC, so the levels build on them.
        norm = self._changed(norm="ttnn").norm if self._has_norms else plain.norm
        for level in faster:
            if self._can_go_on:
                self._tried(dataclasses.replace(level, norm=norm))
        if self._can_go_on and self._holds:
            self._mix([each for each in self.trials if each.norm == norm])
        if self.device.family == "tensix":
            self._changed(approximate=True)

    def best(self) -> Trial:
        """The fastest that holds the target, or else the most accurate. Of those that fit."""

        def rank(trial: Trial) -> tuple[Any, ...]:
            shortfall = max(self.min_pcc - trial.pcc, 0)
            return not self.reports[trial.policy].fits, shortfall, trial.cycles, -trial.pcc

        return min(self.trials.values(), key=rank)

    @property
    def _can_go_on(self) -> bool:
        return len(self.trials) < self.budget

    @property
    def _holds(self) -> bool:
        return self.best().pcc >= self.min_pcc

    @property
    def _has_norms(self) -> bool:
        names = (op.name for op in self.reports[self.best().policy].ops)
        return self.device.family == "tensix" and any(name.endswith(_NORMS) for name in names)

    def _changed(self, **settings: Any) -> Policy:
        """The best, once that has been tried with these settings for the whole model."""
        if self._can_go_on and self._holds:
            self._tried(dataclasses.replace(self.best().policy, **settings))
        return self.best().policy

    def _tried(self, policy: Policy) -> Trial:
        if policy not in self.trials:
            f = self.port(policy)
            with warnings.catch_warnings(action="ignore"):  # those of the answer come at the end
                traced = Traced(f, self.arguments)
                self._expected = self._expected or reference_of(traced)
                report = self.reports[policy] = self.arguments.apply(profile(f, self.device))
            self.trials[policy] = trial = Trial(report.cycles, self._pcc(traced.on_chip()), policy)
            figures = f"{trial.cycles:>12,} cycles, PCC {trial.pcc:.6f}"
            self.say(f"{len(self.trials):3}. {figures}: {described(policy)}")
        return self.trials[policy]

    def _pcc(self, results: Arrays) -> float:
        return Agreement.of(floats(results), self._expected).pcc

    def _mix(self, uniform: Sequence[Policy]) -> None:
        ops = self.reports[uniform[0]].ops
        groups = groups_of([op.scope for op in ops if op.name in _CONTRACTIONS])
        if len(groups) == 1 or self.best().cycles == min(t.cycles for t in self.trials.values()):
            return
        self.say(f"     measuring {len(groups)} scopes, one at a time")
        path = list(_from_accurate_to_fast(self._options(uniform, groups)))
        holds, fails = -1, len(path)
        while self._can_go_on and fails - holds > 1:
            gain = _cycles(path[max(holds, 0)]) - _cycles(path[fails - 1])
            if holds >= 0 and gain < _WORTHWHILE * _cycles(path[holds]):
                break
            step = (holds + fails) // 2
            trial = self._tried(mixed({group: own.level for group, own in path[step].items()}))
            holds, fails = (step, fails) if trial.pcc >= self.min_pcc else (holds, step)

    def _options(
        self, uniform: Sequence[Policy], groups: Sequence[str]
    ) -> dict[str, list[_Option]]:
        """Of the levels that are faster for a group than all that are more accurate as a whole."""
        options: dict[str, list[_Option]] = {group: [] for group in groups}
        for level in sorted(uniform, key=lambda each: -self.trials[each].pcc):
            cycles = collections.Counter[str]()
            for scope, own in self.reports[level].by_scope().items():
                cycles[group_at(scope, options)] += own
            traced = Traced(self.port(level), self.arguments)
            for group, found in options.items():
                if not found or cycles[group] < 0.99 * found[-1].cycles:
                    found.append(_Option(cycles[group], self._loss(traced, group, options), level))
        return options

    def _loss(self, traced: Traced, group: str, groups: Mapping[str, Any]) -> float:
        def visit(step: Step, operands: Arrays) -> Arrays:
            is_own = group_at(step.scope, groups) == group
            return step.alone(operands) if is_own else step.in_float32(operands)

        return 1 - self._pcc(traced.in_float32(visit))


def _cycles(chosen: Mapping[str, _Option]) -> int:
    return sum(each.cycles for each in chosen.values())


def _from_accurate_to_fast(options: Mapping[str, list[_Option]]) -> Iterator[dict[str, _Option]]:
    """Each step is the one that loses the least for a cycle that it saves."""
    chosen = {group: min(own, key=lambda each: each.loss) for group, own in options.items()}
    while True:
        yield dict(chosen)
        steps = [
            ((new.loss - old.loss) / (old.cycles - new.cycles), group, new)
            for group, old in chosen.items()
            for new in options[group]
            if new.cycles < old.cycles
        ]
        if not steps:
            return
        _, group, chosen[group] = min(steps, key=lambda each: each[0])
