"""Writes data/ttnn_names.json: the names and the parameters of the ttnn that is installed.

It needs no card. ttnn pins an old NumPy, so give it an environment of its own:

    pip install ttnn==0.66.0
    python tests/ttnn_names.py
"""

import ast
import importlib.metadata
import inspect
import json
import pathlib
import re

import ttnn

CALLED = re.compile(r"\w+Config|Core\w+|ShardSpec|UnaryWithParam|create_sharded_memory_config")


def parameters(definition):
    """Returns each parameter's name, kind, and whether it has a default."""
    (function,) = ast.parse(re.sub(r"\\=?\d+", "...", definition) + ": ...").body
    given = function.args
    ordered = [(x.arg, "position") for x in given.posonlyargs]
    ordered += [(x.arg, "either") for x in given.args]
    required = len(ordered) - len(given.defaults)
    listed = [[name, kind, i >= required] for i, (name, kind) in enumerate(ordered)]
    keywords = zip(given.kwonlyargs, given.kw_defaults, strict=True)
    listed += [[x.arg, "keyword", default is not None] for x, default in keywords]
    return [each for each in listed if each[0] != "self"]


def overloads(value):
    if inspect.isfunction(value):
        own = inspect.signature(value).parameters.values()
        return [[[each.name, "either", each.default is not each.empty] for each in own]]
    return [parameters(text) for text, *_ in getattr(value.__init__, "__nb_signature__", ())]


def described(name, value):
    if inspect.isclass(value) and hasattr(value, "__members__"):
        return {"members": sorted(value.__members__)}
    if CALLED.fullmatch(name):
        return {"overloads": overloads(value)}
    return {} if name.isupper() or isinstance(value, ttnn.DataType) else None


if __name__ == "__main__":
    names = {name: described(name, getattr(ttnn, name)) for name in dir(ttnn) if name[0] != "_"}
    entries = {"version": importlib.metadata.version("ttnn")} | names
    lines = (f"{json.dumps(k)}: {json.dumps(v)}" for k, v in entries.items() if v is not None)
    path = pathlib.Path(__file__).parent / "data" / "ttnn_names.json"
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
