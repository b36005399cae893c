"""Parses the command line, and reports any bad input as one line with exit status 2."""

import argparse
import atexit
import gc
import importlib
import json
import os
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import tessella as ts
from tessella._garbage import rarely_collected
from tessella.errors import _ArgumentError

_COMMANDS = (
    "norm",
    "plan",
    "profile",
    "tune",
    "port",
    "check",
    "generate",
    "estimate",
    "compare",
    "devices",
)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # else -1e-5 is taken for a flag

    def error(self, message: str) -> NoReturn:
        raise _ArgumentError(f"{message}; see '{self.prog} --help'")


def _parser(first_word: str) -> argparse.ArgumentParser:
    """If that word names a command, the others are not loaded."""
    parser = _Parser(prog="tessella", description=ts.__doc__)
    parser.add_argument("--version", action="version", version=f"tessella {ts.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name in [first_word] if first_word in _COMMANDS else _COMMANDS:
        command = importlib.import_module(f"tessella.cli._{name}")
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        subparser.add_argument("--json", action="store_true", help="print JSON, not a table")
        subparser.set_defaults(command=command)
        if name != "devices":
            command.add_arguments(subparser)
    return parser


def _say(kind: str, message: object) -> None:
    print(f"tessella: {kind}: {' '.join(str(message).split())}", file=sys.stderr)


@rarely_collected()
def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command. With no arguments, that is `tessella norm`."""
    if argv is None:
        atexit.register(gc.freeze)  # or Python searches all objects for cycles as it exits
    words = list(sys.argv[1:] if argv is None else argv)
    if not words or (words[0].startswith("-") and words[0] not in ("-h", "--help", "--version")):
        words.insert(0, "norm")
    try:
        arguments = _parser(words[0]).parse_args(words)
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say("warning", message)
            result = arguments.command.run(arguments)
        if arguments.json:
            result = getattr(arguments.command, "as_json", lambda same: same)(result)
            print(json.dumps(result, indent=2, allow_nan=False), flush=True)
        else:
            print(arguments.command.describe(result, arguments), flush=True)
    except (ts.TessellaError, MemoryError) as error:
        _say("error", error)
        return 2
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        return 128 + 13
    except OSError as error:
        _say(
            "error", f"cannot use {error.filename!r}: {error.strerror}" if error.filename else error
        )
        return 2
    except KeyboardInterrupt:
        return 128 + 2
    return 0
