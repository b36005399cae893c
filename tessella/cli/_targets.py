"""The target of `profile`, `tune` and `port`: a user's file, or a Hugging Face model."""

import argparse
import re

import tessella as ts
from tessella._files import user_path
from tessella.cli._file_target import FileTarget
from tessella.cli._hub_target import HubTarget
from tessella.errors import _ArgumentError

Target = FileTarget | HubTarget

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_HUB_OPTIONS = ("batch", "tokens", "text", "image", "audio")


def add_target_arguments(parser: argparse.ArgumentParser, *, more: str = "") -> None:
    parser.add_argument(
        "target",
        metavar="TARGET",
        help="a Hugging Face name or folder; or FILE.py:NAME, where NAME returns a function or a "
        f"PyTorch module, and a tuple of example arguments{more}",
    )
    add = parser.add_argument_group("for a Hugging Face model").add_argument
    add("--batch", type=int, metavar="N", help="the samples in one call (default: 1)")
    add("--tokens", type=int, metavar="N", help="of each (default: the longest text's, or 128)")
    for flag, what, described in (
        ("--text", "TEXT", "samples of your own, or files with one on each line"),
        ("--image", "FILE", "pictures, or folders of them"),
        ("--audio", "FILE", "WAV recordings, or folders of them"),
    ):
        add(flag, nargs="+", action="extend", metavar=what, help=described)


def target_of(
    arguments: argparse.Namespace,
    policy: ts.Policy | None,
    *,
    has_weights: bool = True,
    is_tuned: bool = False,
) -> Target:
    """Returns it, to be used in a `with`.

    Args:
        has_weights: whether the command reads the weights' values, and not only their shapes.
        is_tuned: whether it chooses the policy, and so needs samples.
    """
    if _is_on_hub(arguments.target):
        sets_formats = is_tuned or bool(policy and policy.weights and policy.activations)
        return HubTarget(arguments, has_weights, is_tuned, sets_formats)
    target = FileTarget(arguments.target)
    for name in (name for name in _HUB_OPTIONS if getattr(arguments, name) is not None):
        raise _ArgumentError(
            f"--{name} is for a Hugging Face model, and {arguments.target} has its own inputs; "
            "change them there"
        )
    return target


def _is_on_hub(text: str) -> bool:
    """Whether it is a checkpoint's folder or config, or else a name that looks like no file's."""
    path = user_path(text)
    if text and path.exists():
        return path.is_dir() or path.name == "config.json"
    is_file = path.suffix == ".py" or (path.suffix[1:].isalpha() and path.parent.is_dir())
    return bool(_HUB_NAME.fullmatch(text)) and not is_file
