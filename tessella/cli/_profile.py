"""Price a Hugging Face model, one from your own file or an exported one, on some cards."""

import argparse
import json
import os
import sys
import warnings
from typing import Any

from jax.extend import source_info_util

import tessella as ts
from tessella._files import user_path, write_whole
from tessella.chips import _catalog
from tessella.chips._description import Device
from tessella.cli._policies import read_policy
from tessella.cli._progress import progress
from tessella.cli._targets import Target, add_target_arguments, target_of
from tessella.errors import _ArgumentError
from tessella.profiling import _page, _sections, _summary
from tessella.profiling._json import stored_device

_NOT_FUSED = "an export's norms are priced op by op; to have them fused, export offload(fn)"

Results = dict[Device, ts.Report | str]
"""For a card that cannot run the target, the reason."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target_arguments(parser, more="; or a file that holds jax.export's bytes")
    add = parser.add_argument
    add("--device", help="cards to compare, as in n150,p150 (default: $TESSELLA_DEVICE or p150)")
    add("--optimize", action="store_true", help="choose layouts and program configs")
    add("--policy", help="a policy's JSON file, or as in weights=bfloat8_b,math_fidelity=LoFi")
    add("--trace", metavar="FILE", help="write a trace for ui.perfetto.dev; one for each card")
    add("--html", metavar="FILE", help="write one page with every table and chart")


def run(arguments: argparse.Namespace) -> Results:
    chips = _chips(arguments.device)
    policy = None if arguments.policy is None else read_policy(arguments.policy)
    for path in (user_path(each) for each in (arguments.trace, arguments.html) if each is not None):
        check_writable(path)
    if os.path.basename(sys.argv[0]) == "tessella":  # or a library's ops get the launcher's line
        source_info_util.register_exclusion(sys.argv[0])
    results: Results = {}
    with target_of(arguments, policy, has_weights=False) as target:
        for number, chip in enumerate(chips, 1):
            count = f" ({number} of {len(chips)})" * (len(chips) > 1)
            try:
                with progress(f"profiling on {chip.name}{count}"):
                    results[chip] = _report(target, chip, policy, arguments)
            except (ts.UnsupportedError, ts.TileMemoryError, ts.ClockError) as error:
                if number == len(chips) and not _reports(results):
                    raise
                results[chip] = " ".join(str(error).split())
    _save(results, arguments)
    return results


def as_json(results: Results) -> Any:
    """A report that `Report.from_json` reads or, for several cards, a list of them."""
    stored = [
        {"device": stored_device(chip), "error": each}
        if isinstance(each, str)
        else json.loads(each.to_json()) | {"fits": each.fits}
        for chip, each in results.items()
    ]
    return stored if len(stored) > 1 else stored[0]


def describe(results: Results, arguments: argparse.Namespace) -> str:
    if len(results) == 1:
        return str(*results.values())
    return _sections.as_text([f"{arguments.target}; times are simulated", *_compared(results)])


def check_writable(path: Any) -> None:
    """Before long work, and not after it."""
    if path.is_dir() or not path.parent.is_dir():
        raise _ArgumentError(f"cannot write {str(path)!r}; name a file in a folder that exists")


def _chips(text: str | None) -> list[Device]:
    return list(dict.fromkeys(map(_catalog.device, [None] if text is None else text.split(","))))


def _report(
    target: Target, chip: Device, policy: ts.Policy | None, arguments: argparse.Namespace
) -> ts.Report:
    with ts.default_device(chip), warnings.catch_warnings(), target.blamed():
        warnings.filterwarnings("ignore", "the program does not fit")  # the report says so
        call = target.call()
        fn, args, kwargs, *_ = call
        if not call.is_offloaded():
            if call.is_exported:
                warnings.warn(_NOT_FUSED, stacklevel=1)
            options = {"optimize": arguments.optimize, "weight_argnums": call.weight_argnums}
            fn = ts.offload(fn, chip, policy=policy, **options)
        elif policy or arguments.optimize:
            raise _ArgumentError(
                f"{target.text} is offloaded already, and keeps its own settings; leave out "
                "--policy and --optimize, or return the plain function"
            )
        return ts.profile(fn, arguments.device and chip)(*args, **kwargs)


def _reports(results: Results) -> list[ts.Report]:
    return [each for each in results.values() if isinstance(each, ts.Report)]


def _save(results: Results, arguments: argparse.Namespace) -> None:
    if arguments.html is not None:
        lead = _compared(results) if len(results) > 1 else []
        write_whole(arguments.html, _page.page(arguments.target, _reports(results), lead))
    for report in _reports(results) if arguments.trace is not None else ():
        path = user_path(arguments.trace)
        own = path.with_stem(f"{path.stem}.{report.device.name}") if len(results) > 1 else path
        with progress(f"writing the trace for {report.device.name}"):
            report.save_trace(own)


def _compared(results: Results) -> list[_sections.Section]:
    """The cards side by side, and what changes from the first to the fastest of the others."""
    first, *others = reports = _reports(results)
    rows = [
        (
            *(each.device._full_name, _summary.format_time(each.seconds)),
            *(f"{first.diff(each).speedup:.2f}x", each.cycles, "yes" if each.fits else "no"),
            *(f"{_summary.calibrated_share(each):.0%}", _summary.largest_kernel(each)),
        )
        for each in reports
    ]
    header = "device", "time", "speed", "cycles", "fits", "calibrated", "largest kernel"
    parts: list[_sections.Section] = [_sections.Table(header, rows, "lrrrlrl")]
    notes = [f"{chip.name}: {why}" for chip, why in results.items() if isinstance(why, str)]
    notes += filter(None, map(_summary.emulation, reports))
    notes += [f"{x.device.name} leaves out {', '.join(x.host_ops)}" for x in reports if x.host_ops]
    parts += [tuple(notes)] * bool(notes)
    if others:
        parts += first.diff(min(others, key=lambda each: each.seconds))._parts()
    return parts
