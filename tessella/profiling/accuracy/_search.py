"""The search for a policy.

Each level of precision is tried on the whole model. Then one scope at a time takes a level while
all else stays exact, which gives what that costs in PCC. Such losses nearly add up, so they put the
steps from accurate to fast in order, and real runs find how many of those can be taken.
"""

import collections
import dataclasses
import functools
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tessella.chips._description import Device
from tessella.compiler._policy import Policy
from tessella.core._arguments import Arguments
from tessella.core._tags import XLA
from tessella.profiling._profile import profile
from tessella.profiling._report import Report
from tessella.profiling.accuracy._agreement import worst
from tessella.profiling.accuracy._policies import (
    REST,
    described,
    group_at,
    groups_of,
    levels,
    mixed,
)
from tessella.profiling.accuracy._reference import Reference
from tessella.profiling.accuracy._walk import EndlessLoopError, KernelCall, Traced

_WORTHWHILE = 0.005
"""A smaller share of the cycles is not worth another trial, nor any loss of accuracy."""
_FOR_OVERRIDES, _FOR_EACH_OVERRIDE = 0.02, 0.001
"""The shares of the cycles that a policy must save to be worth having overrides, and each of them.
They make a port harder to write, and they fit the sample that they were chosen on."""
_CONTRACTIONS, _NORMS = ("matmul", "ragged_dot", "conv2d", "attention"), ("layer_norm", "rms_norm")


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
    _reference: Reference | None = None
    _endless: dict[Policy, EndlessLoopError] = dataclasses.field(default_factory=dict)

    def run(self) -> None:
        (plain, *faster), safer = levels(self.device)
        self._tried(plain)
        for level in safer:
            if self._can_go_on and not self._holds:
                self._tried(level)
        if not self.trials:
            raise next(reversed(self._endless.values()))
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
        """Of those that fit, returns the fastest that holds the target, or the most accurate."""
        fitting = [each for each in self.trials.values() if self.reports[each.policy].fits]
        frontier = self.frontier(fitting or list(self.trials.values()))
        return next((each for each in frontier if each.pcc >= self.min_pcc), frontier[-1])

    def frontier(self, trials: Sequence[Trial]) -> list[Trial]:
        """Returns those that gain enough on all that are more accurate, the fastest first."""
        kept: list[Trial] = []
        for trial in sorted(trials, key=lambda each: (-each.pcc, self._cost(each))):
            if kept and self._cost(trial) >= (1 - _WORTHWHILE) * self._cost(kept[-1]):
                continue
            # A simpler policy takes the place of faster ones, unless it loses the target.
            faster = [each for each in kept if each.cycles <= trial.cycles]
            if not any(each.pcc >= self.min_pcc > trial.pcc for each in faster):
                kept = [*(each for each in kept if each not in faster), trial]
        return [each for each in reversed(kept) if not self._has_simple_twin(each, kept)]

    def _has_simple_twin(self, trial: Trial, others: Sequence[Trial]) -> bool:
        """Returns whether a policy without its overrides is as good for nearly every purpose."""
        return bool(trial.policy.overrides) and any(
            not each.policy.overrides
            and self._cost(each) <= self._cost(trial)
            and 1 - each.pcc <= 2 * (1 - trial.pcc)
            and (each.pcc >= self.min_pcc or trial.pcc < self.min_pcc)
            for each in others
        )

    def _cost(self, trial: Trial) -> float:
        """Returns its cycles, with a charge for its overrides.

        What an op with XLA's values saves is not counted, since the PCC does not show its loss.
        """
        first = _with_xlas_values(next(iter(self.reports.values())))
        unearned = max(first - _with_xlas_values(self.reports[trial.policy]), 0)
        overrides = len(trial.policy.overrides or ())
        charge = _FOR_OVERRIDES + _FOR_EACH_OVERRIDE * overrides if overrides else 0
        return (trial.cycles + unearned) * (1 + charge)

    @property
    def _can_go_on(self) -> bool:
        return len(self.trials) + len(self._endless) < self.budget

    @property
    def _holds(self) -> bool:
        return bool(self.trials) and self.best().pcc >= self.min_pcc

    @property
    def _has_norms(self) -> bool:
        names = (op.name for op in self.reports[self.best().policy].ops)
        return self.device.family == "tensix" and any(name.endswith(_NORMS) for name in names)

    def _changed(self, **settings: Any) -> Policy:
        """The best, once that has been tried with these settings for the whole model."""
        if self._can_go_on and self._holds:
            self._tried(dataclasses.replace(self.best().policy, **settings))
        return self.best().policy

    def _tried(self, policy: Policy) -> float:
        """Returns its PCC, which is 0 if a loop does not end under it."""
        if policy not in self.trials and policy not in self._endless:
            try:
                trial = self.trials[policy] = self._trial(policy)
                figures = f"{trial.cycles:>12,} cycles, PCC {trial.pcc:.6f}"
            except EndlessLoopError as error:
                self._endless[policy], figures = error, "a loop does not end"
            self.say(f"{len(self.trials) + len(self._endless):3}. {figures}: {described(policy)}")
        return self.trials[policy].pcc if policy in self.trials else 0

    def _trial(self, policy: Policy) -> Trial:
        """The walk comes first, since it can stop a loop that the profile would wait for."""
        f = self.port(policy)
        with warnings.catch_warnings(action="ignore"):  # those of the answer come at the end
            traced = Traced(f, self.arguments)
            reference = self._reference = self._reference or Reference(traced)
            results = traced.on_chip(loops=reference.limited_loops())
            report = self.reports[policy] = self.arguments.apply(profile(f, self.device))
        return Trial(report.cycles, worst(reference.agreements(results)).pcc, policy)

    def _mix(self, uniform: Sequence[Policy]) -> None:
        fastest = min(map(self._cost, self.trials.values()))
        if not uniform or self._cost(self.best()) < (1 + _FOR_OVERRIDES) * fastest:
            return
        if len(groups := self._groups(uniform)) == 1:
            return
        self.say(f"     measuring {len(groups)} scopes, one at a time")
        path = list(_from_accurate_to_fast(self._options(uniform, groups)))
        # Steps that would not earn their overrides are not tried.
        enough = self._cycles_by_group(self.best().policy, groups).total() / (1 + _FOR_OVERRIDES)
        holds, fails = sum(_cycles(step) > enough for step in path) - 1, len(path)
        while self._can_go_on and fails - holds > 1:
            gain = _cycles(path[max(holds, 0)]) - _cycles(path[fails - 1])
            if holds >= 0 and gain < _WORTHWHILE * _cycles(path[holds]):
                break
            step = (holds + fails) // 2
            policy = mixed({group: own.level for group, own in path[step].items()})
            if self._tried(policy) >= self.min_pcc:
                holds = step
            elif policy in self.trials and self._cost(self.trials[policy]) > self._cost(
                self.best()
            ):
                break  # and the steps that are more accurate are slower still
            else:
                fails = step

    def _groups(self, uniform: Sequence[Policy]) -> list[str]:
        """Returns those with a product, whose level makes enough difference to earn an override."""
        ops = self.reports[uniform[0]].ops
        groups = groups_of([op.scope for op in ops if op.name in _CONTRACTIONS])
        by_level = [self._cycles_by_group(level, groups) for level in uniform]
        least = _FOR_EACH_OVERRIDE * self.best().cycles

        def matters(group: str) -> bool:
            cycles = [each[group] for each in by_level]
            return group == REST or max(cycles) - min(cycles) > least

        return list(filter(matters, groups))

    def _cycles_by_group(self, level: Policy, groups: Collection[str]) -> collections.Counter[str]:
        cycles = collections.Counter[str]()
        for op in (each for each in self.reports[level].ops if each.bits != XLA):
            cycles[group_at(op.scope, groups)] += op.cycles
        return cycles

    def _options(
        self, uniform: Sequence[Policy], groups: Sequence[str]
    ) -> dict[str, list[_Option]]:
        """Of the levels that are faster for a group than all that are more accurate as a whole."""
        options: dict[str, list[_Option]] = {group: [] for group in groups}
        for level in sorted(uniform, key=lambda each: -self.trials[each].pcc):
            cycles = self._cycles_by_group(level, options)
            faster = [
                group
                for group, found in options.items()
                if not found or cycles[group] < 0.99 * found[-1].cycles
            ]
            for group, loss in zip(faster, self._losses(level, faster, groups), strict=False):
                options[group].append(_Option(cycles[group], loss, level))
        return options

    def _losses(self, level: Policy, own: Sequence[str], groups: Sequence[str]) -> Iterator[float]:
        """Yields what the PCC loses if each of those groups alone has the level."""
        traced = Traced(self.port(level), self.arguments)
        reference = self._reference = self._reference or Reference(traced)
        run = traced.partly_on_chip(reference.limited_loops)
        for group in own:
            try:
                results = run(functools.partial(_is_in, group, groups))
            except EndlessLoopError:
                yield 1
            else:
                yield 1 - worst(reference.agreements(results)).pcc


def _is_in(group: str, groups: Collection[str], step: KernelCall) -> bool:
    return group_at(step.scope, groups) == group


def _with_xlas_values(report: Report) -> int:
    return sum(op.cycles for op in report.ops if op.bits == XLA)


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
