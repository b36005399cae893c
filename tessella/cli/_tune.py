"""Find the fastest policy under which a model, from Hugging Face or your own file, holds a PCC."""

import argparse
import json
import sys
import warnings
from typing import Any, NamedTuple

import tessella as ts
from tessella._files import user_path, write_whole
from tessella.chips import _catalog
from tessella.cli._file_target import TargetCall
from tessella.cli._profile import check_writable
from tessella.cli._targets import add_target_arguments, target_of
from tessella.core._arguments import Arguments
from tessella.errors import _ArgumentError
from tessella.profiling.accuracy._agreement import checked_pcc, worst
from tessella.profiling.accuracy._reference import Reference
from tessella.profiling.accuracy._tune import Tuned
from tessella.profiling.accuracy._walk import Traced


class Result(NamedTuple):
    tuned: Tuned
    held_out_pcc: float | None
    """The policy's PCC on samples that it was not tuned on, if there were any."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target_arguments(parser, more=", which must be real arrays")
    add = parser.add_argument
    add("--device", help="see 'tessella devices' (default: $TESSELLA_DEVICE or p150)")
    add("--min-pcc", type=float, default=0.99, help="against float32 (default: 0.99)")
    add("--budget", type=int, metavar="N", help="the most policies to try (default: about 12)")
    add("--output", metavar="FILE", help="write the policy, for 'tessella profile --policy'")


def run(arguments: argparse.Namespace) -> Result:
    if "," in (arguments.device or ""):
        raise _ArgumentError(f"a policy is tuned for one card, not {arguments.device!r}; name one")
    chip, least = _catalog.device(arguments.device), checked_pcc(arguments.min_pcc)
    if arguments.output is not None:
        check_writable(user_path(arguments.output))
    with target_of(arguments, None, is_tuned=True) as target, ts.default_device(chip):
        if (call := target.call()).is_exported:
            raise _ArgumentError(
                "an exported function keeps XLA's values, so it has no accuracy to tune; give "
                "FILE.py:NAME, where NAME returns the function itself and real arrays"
            )
        with target.blamed():
            options: Any = {"weight_argnums": call.weight_argnums, "progress": sys.stderr.isatty()}
            search = ts.tune(call.fn, chip, least, arguments.budget, **options)
            tuned = search(*call.args, **call.kwargs)
            held_out = _held_out_pcc(call, tuned)
    if held_out is not None and not held_out >= least and tuned.comparison.pcc >= least:
        warnings.warn(
            f"the policy has a PCC of only {held_out:.6f} on the held-out sample; raise --min-pcc, "
            "or tune on more samples with --batch",
            stacklevel=1,
        )
    if arguments.output is not None:
        write_whole(arguments.output, tuned.policy.to_json())
    return Result(tuned, held_out)


def _held_out_pcc(call: TargetCall, tuned: Tuned) -> float | None:
    if call.held_out is None:
        return None
    options: Any = {"policy": tuned.policy, "optimize": True, "weight_argnums": call.weight_argnums}
    port = ts.offload(call.fn, tuned.report.device, **options)
    traced = Traced(port, Arguments(call.args, call.held_out))
    return worst(Reference(traced).agreements(traced.on_chip())).pcc


def as_json(result: Result) -> dict[str, Any]:
    tuned = result.tuned

    def known(pcc: float | None) -> float | None:
        return pcc if pcc == pcc else None  # JSON has no NaN

    def trial(cycles: int, pcc: float, policy: ts.Policy) -> dict[str, Any]:
        return {"cycles": cycles, "pcc": known(pcc), "policy": json.loads(policy.to_json())}

    return {
        "version": 1,
        "device": tuned.report.device.name,
        "holds": tuned.comparison.pcc >= tuned._min_pcc,
        **trial(tuned.report.cycles, tuned.comparison.pcc, tuned.policy),
        "held_out_pcc": known(result.held_out_pcc),
        "frontier": [trial(*each) for each in tuned.frontier],
    }


def describe(result: Result, arguments: argparse.Namespace) -> str:
    parts = [str(result.tuned), str(result.tuned.policy)]
    if (pcc := result.held_out_pcc) is not None:
        parts.insert(1, f"On a held-out sample, which it was not tuned on, it has PCC {pcc:.6f}.")
    return "\n\n".join(parts)
