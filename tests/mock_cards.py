"""Runs ports with the real ttnn on a mock card, which checks every call but computes nothing.

`TESSELLA_TTNN_PYTHON` names the Python that has ttnn 0.66.0. `make test-ports` makes one.
"""

import contextlib
import json
import os
import pathlib
import subprocess
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest

from tessella.porting import _sources, _unrolling, _weights

from support import DATA

RUNNER = pathlib.Path(__file__).parent / "porting" / "on_mock_card.py"


def ttnn_python(device, *arguments, cwd):
    """Runs ttnn's Python in a folder that it may write its logs to."""
    if "TESSELLA_TTNN_PYTHON" not in os.environ:
        pytest.skip("needs ttnn; run make test-ports")
    settings = {
        "TT_METAL_MOCK_CLUSTER_DESC_PATH": str(DATA / "mock_cards" / f"{device}.yaml"),
        "TT_METAL_INSPECTOR": "0",  # or it opens a port
        "TT_METAL_INSPECTOR_RPC": "0",
        "TT_METAL_CACHE": str(cwd),
        "PYTHONPATH": "",
        "PYTHONDONTWRITEBYTECODE": "1",
    }
    command = [os.environ["TESSELLA_TTNN_PYTHON"], *map(str, arguments)]
    return subprocess.run(
        command, env=os.environ | settings, cwd=cwd, capture_output=True, text=True, check=False
    )


def outcomes(device, folders):
    """Returns, for each port, ttnn's `error` or else the `kernels` that it launched."""
    found, left = {}, list(folders)
    while left:
        run = ttnn_python(device, RUNNER, *left, cwd=left[0].parent)
        lines = [json.loads(x) for x in run.stdout.splitlines() if x.startswith('{"folder"')]
        if len(lines) < len(left):  # ttnn has crashed
            lines.append({"error": f"exit status {run.returncode}: {run.stderr[-500:]}"})
        found |= dict(zip(left, lines, strict=False))
        left = left[len(lines) :]
    return found


@contextlib.contextmanager
def without_values():
    """Ports then compile nothing, and have zeros for all values. A mock card reads none."""

    def zeros(step, known, is_exact):
        if all(y.size == 1 for y in step.outputs):  # such as a loop's counter
            return evaluate(step, known, is_exact)
        return [np.broadcast_to(np.zeros((), jnp.dtype(y.dtype)), y.shape) for y in step.outputs]

    def stored(x, dtype):
        return np.zeros(np.shape(x), np.int32 if "int" in dtype else np.uint16)

    evaluate = _unrolling.outputs_of
    with (
        mock.patch.multiple(_unrolling, outputs_of=zeros, checksum=lambda *_: None),
        mock.patch.object(_sources, "outputs_of", zeros),
        mock.patch.object(_weights, "_stored", stored),
    ):
        yield
