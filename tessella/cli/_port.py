"""Write a Hugging Face model, or one from your own file, as a ttnn program with a check."""

import argparse
import pathlib
import shlex
from typing import Any

import tessella as ts
from tessella._files import parsed_json, user_path
from tessella.chips import _catalog
from tessella.cli._policies import read_policy
from tessella.cli._progress import progress
from tessella.cli._targets import add_target_arguments, target_of
from tessella.errors import UnsupportedError, _ArgumentError
from tessella.porting import _folder
from tessella.profiling._summary import format_time


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target_arguments(parser, more=", which must be real arrays")
    add = parser.add_argument
    add("-o", "--output", metavar="FOLDER", required=True, help="a new or an empty folder")
    add("--device", help="see 'tessella devices' (default: $TESSELLA_DEVICE or p150)")
    add("--optimize", action="store_true", help="choose layouts and program configs")
    add("--policy", help="a policy's JSON file, or as in weights=bfloat8_b,norm=ttnn")


def run(arguments: argparse.Namespace) -> pathlib.Path:
    if "," in (arguments.device or ""):
        raise _ArgumentError(f"a port is for one card, not {arguments.device!r}; name one")
    chip = _catalog.device(arguments.device)
    if chip._full_name != chip.name:
        raise UnsupportedError(
            f"a port is for one chip, and {arguments.device} has several; name a card that has "
            "one, such as n150 or p150"
        )
    policy = None if arguments.policy is None else read_policy(arguments.policy)
    folder = _folder.checked_folder(arguments.output).absolute()  # the target may change directory
    with target_of(arguments, policy) as target, ts.default_device(chip), target.blamed():
        call = target.call()
        fn, args, kwargs, *_ = call
        if call.is_exported:
            raise _ArgumentError(
                "an exported function has only shapes, and a port holds weights; give "
                "FILE.py:NAME, where NAME returns the function itself and real arrays"
            )
        if not call.is_offloaded():
            options: Any = {"policy": policy, "optimize": arguments.optimize, "values": "chip"}
            fn = ts.offload(fn, chip, weight_argnums=call.weight_argnums, **options)
        elif policy or arguments.optimize or arguments.device:
            raise _ArgumentError(
                f"{target.text} is offloaded already, and keeps its own settings; leave out "
                "--device, --policy and --optimize, or return the plain function"
            )
        with progress("writing the port"):
            return ts.port(fn, folder)(*args, **kwargs)


def as_json(folder: pathlib.Path) -> dict[str, Any]:
    port = parsed_json((folder / _folder.DESCRIPTION).read_bytes())
    return {
        "version": 1,
        "folder": str(folder),
        "device": port["device"]["name"],
        "calls": len(port["launches"]),
        **{key: port[key] for key in ("ttnn", "predicted_seconds", "inexact")},
    }


def describe(folder: pathlib.Path, arguments: argparse.Namespace) -> str:
    port = as_json(folder)
    bits = f"With ttnn {port['ttnn']}, it should give every bit of the expected results."
    if port["inexact"]:
        bits = f"The last bits of {', '.join(port['inexact'])} are not known."
    calls, are = ("call", "is") if port["calls"] == 1 else ("calls", "are")
    model = user_path(arguments.output) / _folder.MODEL
    return (
        f"Wrote {port['calls']:,} ttnn {calls} for {port['device']}, which {are} predicted to take "
        f"{format_time(port['predicted_seconds'])}.\n{bits}\n"
        f"On the card, run: python {shlex.quote(str(model))}"
    )
