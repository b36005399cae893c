"""The body of one LLVM function, as text. A value is its name."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

Index = int | str
"""A 64-bit integer."""


class Carried:
    """A value that one trip of a loop hands to the next. Assign to `value` in the body."""

    def __init__(self, type_: str, value: str) -> None:
        self.type, self.value = type_, value


class Code:
    def __init__(self) -> None:
        self._stack: list[str] = []
        self._lines: list[str] = []
        self._numbers = itertools.count()
        self._block = "entry"
        self.declarations: dict[str, None] = {}

    def function(self, signature: str) -> str:
        body = ["entry:", *self._stack, *self._lines, "ret void"]
        return "\n".join([*self.declarations, f"define void {signature} nounwind {{", *body, "}"])

    def emit(self, instruction: str) -> None:
        self._lines.append(instruction)

    def value(self, instruction: str) -> str:
        name = self._name()
        self.emit(f"{name} = {instruction}")
        return name

    def floats(self, count: int) -> str:
        """Room on the stack."""
        name = self._name()
        self._stack.append(f"{name} = alloca [{count} x float], align 64")
        return name

    def integer(self, operation: str, a: Index, b: Index) -> str:
        return self.value(f"{operation} i64 {a}, {b}")

    def offset(self, start: Index, count: Index, stride: Index) -> str:
        return self.integer("add", start, self.integer("mul", count, stride))

    def less(self, a: Index, b: Index) -> str:
        return self.integer("icmp slt", a, b)

    def least(self, a: Index, b: Index) -> str:
        return self.value(f"select i1 {self.less(a, b)}, i64 {a}, i64 {b}")

    def address(self, element: str, base: str, index: Index) -> str:
        return self.value(f"getelementptr inbounds {element}, ptr {base}, i64 {index}")

    @contextlib.contextmanager
    def only_if(self, condition: str) -> Iterator[None]:
        then, after = self._name(), self._name()
        self.emit(f"br i1 {condition}, label {then}, label {after}")
        self._enter(then)
        yield
        self.emit(f"br label {after}")
        self._enter(after)

    @contextlib.contextmanager
    def loop(
        self, start: Index, stop: Index, step: Index = 1, carried: Sequence[Carried] = ()
    ) -> Iterator[str]:
        """Gives the counter. There is always a first trip."""
        before, head, after = self._block, self._name(), self._name()
        counter = Carried("i64", str(start))
        changing = [(each, each.value, self._name()) for each in (counter, *carried)]
        self.emit(f"br label {head}")
        self._enter(head)
        place = len(self._lines)
        for each, _, name in changing:
            each.value = name
        yield counter.value
        counter.value = self.integer("add nsw", counter.value, step)
        self.emit(f"br i1 {self.less(counter.value, stop)}, label {head}, label {after}")
        self._lines[place:place] = [
            f"{name} = phi {each.type} [{first}, %{before}], [{each.value}, %{self._block}]"
            for each, first, name in changing
        ]
        self._enter(after)

    def _name(self) -> str:
        return f"%v{next(self._numbers)}"

    def _enter(self, label: str) -> None:
        self._block = label[1:]
        self.emit(f"{self._block}:")
