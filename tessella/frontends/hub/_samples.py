"""Reads a user's samples: texts, pictures and recordings."""

import math
import os
import pathlib
import re
import warnings
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from tessella._files import read_text, user_path
from tessella.errors import _ArgumentError

_MOST_CHARACTERS = 2**22
_FILE_NAME = re.compile(r"[!-~]*(/[!-~]+|[!-~]\.[a-z]{2,5})")
"""A `--text` like this is taken for the name of a file, even if there is none."""


class Samples(NamedTuple):
    """Pictures and recordings are only named, since most of a folder is never read."""

    text: list[str]
    image: list[pathlib.Path]
    audio: list[pathlib.Path]


def read(
    texts: Sequence[str] | None, images: Sequence[str] | None, recordings: Sequence[str] | None
) -> Samples:
    """A sample that is given twice counts once, so that it cannot be held out from itself."""
    pictures = {
        suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN
    }
    return Samples(
        _distinct(line for each in texts or () for line in _texts(each)),
        _distinct(path for each in images or () for path in _files("--image", each, pictures)),
        _distinct(path for each in recordings or () for path in _files("--audio", each, [".wav"])),
    )


def _distinct(samples: Iterable[Any]) -> list[Any]:
    return list(dict.fromkeys(samples))


def _texts(given: str) -> list[str]:
    path = os.path.expanduser(given)
    try:
        if os.path.exists(path) or _FILE_NAME.fullmatch(given):
            lines = read_text(path, _MOST_CHARACTERS).splitlines()
        else:
            lines = [given.encode().decode()]
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", error)
        raise _ArgumentError(
            f"cannot read {given!r:.80} ({why}); give a sentence, or name a UTF-8 text file"
        ) from None
    if not (texts := [line.strip() for line in lines if line.strip()]):
        raise _ArgumentError(f"--text {given!r:.80} is empty; give a sentence, or a file of them")
    return texts


def _files(flag: str, given: str, suffixes: Collection[str]) -> list[pathlib.Path]:
    if (path := user_path(given)).is_file():
        return [path.resolve()]
    inside = sorted(path.iterdir()) if path.is_dir() else []
    found = [x for x in inside if x.suffix.lower() in suffixes and not x.name.startswith(".")]
    if not found:
        raise _ArgumentError(
            f"{flag} {given!r:.80} is no file, and no folder with such files in it"
        )
    return [each.resolve() for each in found]


def picture(path: pathlib.Path) -> Image.Image:
    """Returns it upright, as a camera's note in it may ask, and with 8 bits to a channel."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I;16"):  # which `convert` would clip
                return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            return image
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise _ArgumentError(f"cannot read {path} ({error}); give a PNG or a JPEG file") from None


def recording(path: pathlib.Path, rate: int) -> np.ndarray:
    """Returns one channel at that rate, between -1 and 1."""
    from scipy import signal  # which is slow to import
    from scipy.io import wavfile

    try:
        with warnings.catch_warnings(action="ignore"):  # of chunks that it skips
            own_rate, stored = wavfile.read(path)
        if not stored.size or not own_rate:
            raise ValueError("it is empty")
    except Exception as error:  # a damaged header raises many kinds
        raise _ArgumentError(f"cannot read {path} ({error}); convert it to a WAV file") from None
    sound = stored.reshape(len(stored), -1).mean(1, np.float64)
    if stored.dtype.kind != "f":
        sound = sound / 2 ** (8 * stored.itemsize - 1) - (stored.dtype.kind == "u")
    common = math.gcd(rate, own_rate)
    return np.asarray(signal.resample_poly(sound, rate // common, own_rate // common), np.float32)
