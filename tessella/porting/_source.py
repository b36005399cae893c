"""Prints a port's `model.py`.

The user's text reaches it in two ways only: as an identifier that `Names` has made of it, and as a
key that `repr` has quoted.
"""

import ast
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tessella.porting._functions import Function, Item, Run, functions_of, unnumbered
from tessella.porting._names import Names
from tessella.porting._statements import Path, Piece, Program, Statement, Variable, joined

_WIDTH, _INDENT = 100, "    "
_RESERVED = (
    *(
        "ttnn",
        "np",
        "harness",
        "kernels",
        "device",
        "upload",
        "download",
        "forward",
        "WEIGHT_MEMORY",
    ),
)
_SHORTER = {
    "scaled_dot_product_attention": ["attended"],
    "nlp_create_qkv_heads": ["q", "k", "v"],
    "nlp_concat_heads": ["joined"],
    "create_heads": ["heads"],
    "to_memory_config": ["moved"],
    "to_layout": ["laid_out"],
}


class Source(NamedTuple):
    text: str
    inputs: list[str]
    """The names of `upload`'s parameters."""
    launches: list[dict[str, Any]]
    """Each call's function and variables, in the order in which they run."""


def source_of(program: Program, heading: str) -> Source:
    """`heading` is the module's docstring."""
    return _Printer(program).source(heading)


class _Printer:
    def __init__(self, program: Program) -> None:
        self._program, self._functions = program, functions_of(program)
        defined = re.findall(r"^(?:def )?(\w+)", "\n".join(program.definitions), re.MULTILINE)
        self._globals = Names((*_RESERVED, *defined))
        self._called = {each: self._globals.new(each.hint) for each in self._functions[:-1]}
        self._called[self._functions[-1]] = "forward"
        self._constants: dict[str, str] = {}
        self._targets: dict[Function, list[list[str]]] = {}

    def source(self, heading: str) -> Source:
        program = self._program
        functions = ["\n".join(self._function(each)) for each in self._functions]
        inputs, upload = self._upload()
        placed = (f"{path!r}: {text}" for path, text in program.weight_memory.items())
        memory = self._lines("WEIGHT_MEMORY = ", f"{{{', '.join(placed)}}}", "")
        memory = memory if program.weight_memory else []
        constants = [
            line
            for text, name in self._constants.items()
            for line in _wrapped(f"{name} = ", _parsed(text), "")
        ]
        arguments = "upload, forward, download" + ", WEIGHT_MEMORY" * bool(memory)
        parts = [
            *(each.strip() for each in program.definitions),
            *functions,
            upload,
            self._download(),
            f'if __name__ == "__main__":\n{_INDENT}raise SystemExit(harness.main({arguments}))\n',
        ]
        uses_numpy = any(re.search(r"\bnp\.", each) for each in parts)
        imports = "import harness\n" + "import kernels\n" * bool(program.kernels.names)
        imports += "import numpy as np\n" * uses_numpy + "import ttnn"
        paragraphs = (textwrap.fill(each, _WIDTH - 3) for each in heading.split("\n\n"))
        top = ['"""' + "\n\n".join(paragraphs) + '\n"""', imports, "\n".join([*constants, *memory])]
        text = "\n\n\n".join(["\n\n".join(filter(None, top)), *parts])
        return Source(text, inputs, list(self._launches(self._functions[-1].runs[0])))

    def _launches(self, run: Run) -> Iterator[dict[str, Any]]:
        for item, names in zip(run.items, self._targets[run.function], strict=True):
            if isinstance(item, Run):
                yield from self._launches(item)
            else:
                yield {
                    "function": self._called[run.function],
                    "call": item.kernel,
                    "scope": "/".join(item.scope),
                    "checksums": dict(zip(names, item.checksums, strict=False)),
                }

    # Functions

    def _function(self, function: Function) -> Iterator[str]:
        run, local = function.runs[0], Names(self._globals.taken)
        is_whole = function is self._functions[-1]
        roots = [
            local.new("weights" if len(run.weights) == 1 or not path else unnumbered(path[-1]))
            for path in run.weights
        ]
        hints = [
            "x" if not (x.is_input or place) else x.hint for place, x in enumerate(run.parameters)
        ]
        names = {x: local.new(hint) for x, hint in zip(run.parameters, hints, strict=True)}
        parameters = [*["device"] * run.uses_device, *roots, *names.values()]
        yield from _wrapped(
            "def ", _parsed(f"{self._called[function]}({', '.join(parameters)})"), "", ":"
        )
        if is_whole:
            yield f'{_INDENT}"""Runs the model on what `upload` gives, and returns its tensors."""'
        weights = (roots[place] + _keys(keys) for place, keys in function.slots)

        def text_of(piece: Piece) -> str:
            return (
                piece
                if isinstance(piece, str)
                else names[piece]
                if isinstance(piece, Variable)
                else next(weights)
            )

        self._targets[function] = []
        for item in run.items:
            call = "".join(map(text_of, self._pieces(item)))
            names |= {
                x: local.new(hint) for x, hint in zip(item.targets, self._hints(item), strict=True)
            }
            self._targets[function].append(targets := [names[x] for x in item.targets])
            yield from self._lines(f"{', '.join(targets)} = " if targets else "", call, _INDENT)
            for x in item.frees if isinstance(item, Statement) else ():
                yield f"{_INDENT}ttnn.deallocate({names[x]})"
        if is_whole:
            pieces = (piece for piece, _ in self._program.results)
            results = (
                "weights" + _keys(each) if isinstance(each, tuple) else each for each in pieces
            )
            yield from self._lines("return ", f"[{', '.join(map(text_of, results))}]", _INDENT)
        elif run.targets:
            yield f"{_INDENT}return {', '.join(names[x] for x in run.targets)}"

    def _pieces(self, item: Item) -> Sequence[Piece]:
        if isinstance(item, Statement):
            return item.pieces
        given: list[Piece] = [*["device"] * item.uses_device, *item.weights, *item.parameters]
        return [f"{self._called[item.function]}(", *joined([[each] for each in given]), ")"]

    def _hints(self, item: Item) -> list[str]:
        if isinstance(item, Run):
            return ["x" if len(item.targets) == 1 else each.hint for each in item.targets]
        return _SHORTER.get(item.kernel) or [each.hint for each in item.targets]

    def _upload(self) -> tuple[list[str], str]:
        local = Names(self._globals.taken)
        shapes = {local.new(x.hint): x.shape for x in self._program.inputs}
        inputs = list(shapes)
        checks = (
            self._lines(f"{name} = ", f"harness.checked({name}, {name!r}, {shape})", _INDENT)
            for name, shape in shapes.items()
        )
        tensors = (
            before + inputs[place] + after for _, place, before, after in self._program.uploads
        )
        return inputs, "\n".join(
            [
                *_wrapped("def ", _parsed(f"upload({', '.join(['device', *inputs])})"), "", ":"),
                f'{_INDENT}"""Takes NumPy arrays, and returns the tensors that `forward` reads."""',
                *(line for check in checks for line in check),
                *self._lines("return ", f"[{', '.join(tensors)}]", _INDENT),
            ]
        )

    def _download(self) -> str:
        results = self._program.results
        arrays = (f"harness.to_numpy(tensors[{i}]){text}" for i, (_, text) in enumerate(results))
        return "\n".join(
            [
                "def download(tensors):",
                f'{_INDENT}"""Takes what `forward` returns, and gives it as NumPy arrays."""',
                *self._lines("return ", f"[{', '.join(arrays)}]", _INDENT),
            ]
        )

    # Lines

    def _lines(self, start: str, expression: str, indent: str) -> list[str]:
        return _wrapped(start, self._with_constants(_parsed(expression)), indent)

    def _with_constants(self, node: Any) -> Any:
        """Replaces each config that many calls share by a name."""
        if isinstance(node, ast.Call) and (hint := _constant_hint(text := ast.unparse(node))):
            if text not in self._constants:
                self._constants[text] = self._globals.new(hint, is_constant=True)
            return ast.Name(self._constants[text])
        for field, value in ast.iter_fields(node):
            if isinstance(value, ast.AST):
                setattr(node, field, self._with_constants(value))
            elif isinstance(value, list):
                setattr(node, field, list(map(self._with_constants, value)))
        return node


def _constant_hint(text: str) -> str | None:
    if found := re.match(r"ttnn\.MemoryConfig\(ttnn\.\w+\.(\w+)_SHARDED.*\[(\d+), (\d+)\]", text):
        return "{}_{}x{}".format(*found.groups())
    if found := re.match(r"ttnn\.WormholeComputeKernelConfig\(.*MathFidelity\.(\w+)", text):
        flags = {
            "math_approx_mode": "approx",
            "fp32_dest_acc_en": "fp32",
            "packer_l1_acc": "l1_acc",
        }
        return "_".join([found[1], *(word for key, word in flags.items() if f"{key}=True" in text)])
    found = re.match(r"ttnn\.UnaryWithParam\(.*?UnaryOpType(?:\.|, ')(\w+)", text)
    return found[1] if found else None


def _keys(path: Path) -> str:
    return "".join(f"[{key!r}]" for key in path)


def _parsed(expression: str) -> ast.expr:
    return ast.parse(expression, mode="eval").body


def _wrapped(start: str, node: ast.expr, indent: str, end: str = "") -> list[str]:
    """Returns an expression on one line if it fits, and otherwise with a line for each part."""
    line = f"{indent}{start}{ast.unparse(node)}{end}"
    parts: list[tuple[str, Any]]
    if len(line) <= _WIDTH:
        return [line]
    if isinstance(node, ast.Call):
        opening, closing = f"{ast.unparse(node.func)}(", ")"
        parts = [
            *(("", x) for x in node.args),
            *((f"{x.arg}=" if x.arg else "**", x.value) for x in node.keywords),
        ]
    elif isinstance(node, ast.List):
        opening, closing, parts = "[", "]", [("", x) for x in node.elts]
    elif isinstance(node, ast.Dict):
        keys = (f"{ast.unparse(key)}: " for key in node.keys if key)
        opening, closing, parts = "{", "}", list(zip(keys, node.values, strict=True))
    else:
        return [line]
    inside = [each for part in parts for each in _wrapped(*part, indent + _INDENT, ",")]
    return [f"{indent}{start}{opening}", *inside, f"{indent}{closing}{end}"]
