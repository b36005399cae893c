"""Runs ports in ttnn's own environment, and prints what became of each as a line of JSON.

    python on_mock_card.py FOLDER ...

One process takes all of them, since importing ttnn takes longer than running a small one.
"""

import contextlib
import io
import json
import pathlib
import runpy
import sys
import traceback

import ttnn


def kernels_of(forward, launched):
    """Returns `forward`, with a note in `launched` of the kernels that one call of it launches."""

    def captured(*args):
        ttnn._ttnn.graph.begin_graph_capture(ttnn._ttnn.graph.RunMode.NORMAL)
        try:
            return forward(*args)
        finally:
            nodes = ttnn._ttnn.graph.end_graph_capture()
            names = (n["params"]["name"] for n in nodes if n["node_type"] == "function_start")
            launched[:] = [name for name in names if name.endswith(("Operation", "Pool2D"))]

    return captured


def outcome(folder):
    for name in ("harness", "kernels"):
        sys.modules.pop(name, None)
    sys.path[0], sys.argv[1:], launched = str(folder), ["--no-check"], []
    try:
        model = runpy.run_path(str(folder / "model.py"))
        parts = model["upload"], kernels_of(model["forward"], launched), model["download"]
        with contextlib.redirect_stdout(io.StringIO()):
            model["harness"].main(*parts, model.get("WEIGHT_MEMORY"))
    except Exception as error:
        lines = [
            x.lineno for x in traceback.extract_tb(error.__traceback__) if "model.py" in x.filename
        ]
        return {"error": f"at lines {lines}: {str(error).partition('backtrace:')[0]}"}
    return {"error": None, "kernels": launched}


if __name__ == "__main__":
    for name in list(sys.argv[1:]):
        print(json.dumps({"folder": name, **outcome(pathlib.Path(name))}), flush=True)
