"""Names in a port's source, made of any text."""

import builtins
import keyword
import re
from collections.abc import Iterable

_LONGEST = 40


class Names:
    """No two are the same, and none is one of Python's."""

    def __init__(self, taken: Iterable[str]) -> None:
        self.taken = {*taken, *keyword.kwlist, *dir(builtins)}

    def new(self, hint: str, *, is_constant: bool = False) -> str:
        spaced = (
            hint
            if is_constant
            else re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", hint)
        )
        stem = "_".join(re.findall(r"[A-Za-z0-9]+", spaced))[:_LONGEST] or "x"
        stem = stem.upper() if is_constant else stem.lower()
        name = stem = f"x_{stem}" if stem[0].isdigit() else stem
        count = 1
        while name in self.taken:
            name = f"{stem}_{(count := count + 1)}"
        self.taken.add(name)
        return name
