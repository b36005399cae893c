"""A Hugging Face model as the target of a command."""

import argparse
import contextlib
import importlib.util
import sys
from collections.abc import Iterator
from typing import Any

import tessella as ts
from tessella._integers import checked_integer
from tessella.cli._file_target import TargetCall, torch_call
from tessella.cli._progress import progress
from tessella.errors import _ArgumentError
from tessella.frontends.hub._checkpoint import Checkpoint

_LIBRARIES = ("torch", "transformers", "PIL")
_MOST_SAMPLES, _MOST_TOKENS = 2**16, 2**20


class HubTarget:
    """Within a `with`, Transformers is quiet, and whatever is printed goes to stderr."""

    def __init__(
        self, arguments: argparse.Namespace, has_weights: bool, is_tuned: bool, sets_formats: bool
    ) -> None:
        """Reads the config and the samples, so that a mistake is found before any download.

        Args:
            sets_formats: whether a policy gives every format, so that the model can be float32.
        """
        self.text = arguments.target
        self._has_weights, self._sets_formats = has_weights, sets_formats
        self._calls: dict[str, TargetCall] = {}
        batch = _checked_size("--batch", arguments.batch, _MOST_SAMPLES) or 1
        tokens = _checked_size("--tokens", arguments.tokens, _MOST_TOKENS)
        for name in (name for name in _LIBRARIES if not importlib.util.find_spec(name)):
            raise _ArgumentError(
                f"{self.text} is no file, and a Hugging Face model needs {name}; check the name "
                "or, in Tessella's folder, run: pip install '.[torch]'"
            )
        checkpoint = Checkpoint(self.text)
        checkpoint.config  # noqa: B018 (an unknown name is refused before the slow imports)
        from tessella.frontends.hub import _inputs, _models, _samples

        samples = _samples.read(arguments.text, arguments.image, arguments.audio)
        with _models.quiet():
            self._model = _models.HubModel(checkpoint)
            inputs = _inputs.Inputs(self._model, samples, batch, tokens)
            if is_tuned:
                inputs.check_are_real()
            self._inputs, self._batches = inputs, inputs.batches(holds_out=is_tuned)
        self._stack = contextlib.ExitStack()
        self._quiet = _models.quiet

    def __enter__(self) -> "HubTarget":
        self._stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        self._stack.enter_context(self._quiet())
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def call(self) -> TargetCall:
        """A 16-bit checkpoint takes the card's 16-bit type, unless a policy sets its formats."""
        own = next(name for name in ("bfloat16", "float16") if name in ts.device().dtypes)
        dtype = own if self._model.is_half and not self._sets_formats else "float32"
        if dtype not in self._calls:
            self._calls[dtype] = self._call(dtype)
        return self._calls[dtype]

    def _call(self, dtype: str) -> TargetCall:
        from tessella.frontends.torch._function import as_arrays

        if self._has_weights:
            with progress(f"loading {self.text}"):
                module = self._model.with_weights(dtype)
        else:
            module = self._model.without_weights(dtype)
        first, *others = (self._inputs.for_module(module, each) for each in self._batches)
        held_out: Any = as_arrays(others[0]) if others else None
        return torch_call(module, (), first)._replace(held_out=held_out)

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """No code of the user's runs, so there is nobody else to blame."""
        yield


def _checked_size(flag: str, size: int | None, most: int) -> int | None:
    if size is not None and checked_integer(flag, size, 1) > most:
        raise _ArgumentError(f"{flag} {size} is over the limit of {most:,}; give a smaller one")
    return size
