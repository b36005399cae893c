"""`compare`: a function on the chip against the same in float32, as a whole and op by op."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from tessella._garbage import rarely_collected
from tessella.core._arguments import Arguments, check_callable
from tessella.core._tags import XLA
from tessella.errors import _ArgumentError
from tessella.profiling import _sections
from tessella.profiling._table import format_shape
from tessella.profiling.accuracy._agreement import Agreement, agreements, has_numbers, worst
from tessella.profiling.accuracy._plots import by_depth
from tessella.profiling.accuracy._reference import Reference
from tessella.profiling.accuracy._walk import Arrays, KernelCall, Traced, floats

_MOST_ROWS, _MOST_RESULTS, _MOST_NAMES = 12, 5, 6


@dataclasses.dataclass(frozen=True, kw_only=True)
class OpComparison:
    """One call of a kernel."""

    name: str
    scope: str
    shape: tuple[int, ...]
    """As in a report."""
    pcc: float
    """Of its result in the whole run, so with the errors of all before it."""
    local_pcc: float
    """Of its result from exact inputs, so with its own error alone."""
    max_abs_error: float
    """In the whole run."""
    bits: str = ""
    """How its values are known, as in a report."""


class _Result(NamedTuple):
    name: str
    agreement: Agreement
    has_xlas_values: bool
    """Whether it depends on an op that keeps them."""


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Comparison:
    """Print it for the ops with the largest errors of their own."""

    pcc: float
    """The least over the function's results. For integers it is the share that agree."""
    max_abs_error: float
    ops: tuple[OpComparison, ...]
    """In program order."""
    _results: tuple[_Result, ...] = ()
    """The worst comes first."""
    _keeps_xlas_values: bool = False

    def plot(self) -> Any:
        """A matplotlib figure of each op's error, by depth. It needs the `plot` extra."""
        return by_depth(self.ops, self._heading)

    @property
    def _heading(self) -> str:
        where = f" in {self._results[0].name}" if len(self._results) > 1 else ""
        return f"PCC {self.pcc:.6f}{where} against float32, largest error {self.max_abs_error:.3g}"

    def _parts(self) -> list[_sections.Section]:
        listed = sorted(enumerate(self.ops), key=lambda each: each[1].local_pcc)[:_MOST_ROWS]
        header = "depth", "scope", "op", "shape", "own PCC", "PCC so far", "largest error"
        rows = [(i, op.scope, op.name, format_shape(op.shape), *_of(op)) for i, op in listed]
        parts: list[_sections.Section] = [self._heading, _sections.Table(header, rows, "rlllrrr")]
        if len(listed) < len(self.ops):
            parts.append(f"Those are the worst {len(listed)} of {len(self.ops):,} ops.")
        return [*parts, *self._about_results(), *self._about_xlas_values()]

    def _about_results(self) -> list[_sections.Section]:
        """Returns a table of the worst results and of those that are integers, if it says more."""
        shown = [
            each
            for place, each in enumerate(self._results)
            if place < _MOST_RESULTS or each.agreement.is_share
        ][:_MOST_ROWS]
        if len(shown) <= 1 and not any(each.agreement.is_share for each in shown):
            return []
        header = f"of {len(self._results):,}", "agreement", "largest error", "rests on"
        rows = [
            (name, _described(own), f"{own.max_abs_error:.3g}", "XLA's values" if is_xlas else "")
            for name, own, is_xlas in shown
        ]
        width = len(header) if any(each.has_xlas_values for each in shown) else len(header) - 1
        return [_sections.Table(header[:width], [row[:width] for row in rows], "lrrl"[:width])]

    def _about_xlas_values(self) -> list[_sections.Section]:
        if self._keeps_xlas_values:
            return ["Most ops kept XLA's values. For the chip's, pass offload values='chip'."]
        names = collections.Counter(op.name for op in self.ops if op.bits == XLA)
        if not names:
            return []
        named = ", ".join(name for name, _ in names.most_common(_MOST_NAMES))
        affected = sum(each.has_xlas_values for each in self._results)
        return [
            (
                f"{names.total():,} of {len(self.ops):,} ops ({names.total() / len(self.ops):.0%}) "
                f"keep XLA's values: {named}{', ...' if len(names) > _MOST_NAMES else ''}.",
                f"{affected:,} of {len(self._results):,} results rest on them, so the chip's "
                "errors there may be larger.",
            )
        ]

    def __repr__(self) -> str:
        return _sections.as_text(self._parts())

    def _repr_html_(self) -> str:
        return _sections.as_html(self._parts())


def _of(op: OpComparison) -> tuple[str, ...]:
    return f"{op.local_pcc:.6f}", f"{op.pcc:.6f}", f"{op.max_abs_error:.3g}"


def _described(agreement: Agreement) -> str:
    return f"{agreement.pcc:.2%} agree" if agreement.is_share else f"PCC {agreement.pcc:.6f}"


def compare(f: Callable[..., Any]) -> Callable[..., Comparison]:
    """Makes a function that compares `f(*args)` with the same computation in float32.

    Its result has `pcc` and `max_abs_error` for the whole, and `ops`, each with `name`, `scope`,
    `pcc`, `local_pcc` and `max_abs_error`. Print it for the worst ops, or `plot()` it.

    The whole's figures are the worst over the results, so that a large one hides no small one, and
    printing names that result. `ops` are all kernels that work on floats, but for those that only
    rearrange them, in program order. Each also has a `shape`, and `bits` as in a report. `plot()`
    needs the `plot` extra.

    Args:
        f: an offloaded function, or one that calls such functions or Tessella's kernels.
    """
    check_callable(f, "compare")

    @rarely_collected()
    def compared(*args: Any, **kwargs: Any) -> Comparison:
        traced = Traced(f, Arguments(args, kwargs))
        if not (traced.offloads or traced.kernels):
            raise _ArgumentError(
                "nothing of the function is on a chip; write compare(offload(fn, policy=...))"
            )
        exact: dict[Any, tuple[Arrays, float]] = {}
        ops = []

        def on_its_own(step: KernelCall, operands: Arrays) -> Arrays:
            made = step.in_float32(operands)
            if any(map(has_numbers, made)):
                exact[step.key] = made, _of_op(step.alone(operands), made, operands).pcc
            return made

        def so_far(step: KernelCall, operands: Arrays) -> Arrays:
            made = step.on_chip(operands)
            if step.key in exact:  # else float32 took another branch
                wanted, local_pcc = exact.pop(step.key)
                found = _of_op(made, wanted, operands)
                figures = {"pcc": found.pcc, "max_abs_error": found.max_abs_error}
                about: Any = {"scope": step.scope, "local_pcc": local_pcc, **figures}
                ops.append(OpComparison(**step.kernel._asdict(), **about))
            return made

        reference = Reference(traced, on_its_own)
        traced.on_chip(so_far, reference.limited_loops())
        result = Arguments(args, kwargs).apply(f)  # on copies, so that no module is changed
        found = reference.agreements(jax.tree.leaves(result))
        are_xlas = map(traced.kernels.results_with_xlas_values().__getitem__, reference.places)
        results = map(_Result, reference.names, found, are_xlas)
        return Comparison(
            pcc=worst(found).pcc,
            max_abs_error=worst(found).max_abs_error,
            ops=tuple(ops),
            _results=tuple(sorted(results, key=lambda each: each.agreement.pcc)),
            _keeps_xlas_values=any(each.values == "xla" for each in traced.offloads),
        )

    return compared


def _of_op(actual: Arrays, expected: Arrays, operands: Arrays) -> Agreement:
    """An op's results are noise if they are far smaller than its operands, and then grow."""
    pairs = [pair for pair in zip(actual, expected, strict=True) if has_numbers(pair[1])]
    made, wanted = zip(*pairs, strict=True)
    arrays = [each for each in floats(operands) if jax.typeof(each).ndim]
    return worst(agreements(made, wanted, operands=arrays))
