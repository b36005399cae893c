"""Names the calls of nnx and Equinox modules by their attributes, as linen names its own.

Neither library has a hook for that, so their `__call__`s are wrapped while a function is traced.
Every loaded class is wrapped, since a function may build its modules or reach them through any
global. A wrapper does nothing in other threads, and goes when the last trace ends.
"""

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax

_MARK = "tessella:"
UNSHOWN = f"{_MARK}-checked"
"""A scope that is only a mark on an equation."""
_LIBRARIES = ("flax.nnx", "equinox")

_thread = threading.local()


def shown(names: Iterable[str]) -> list[str]:
    """A scope as reports give it. An attribute's name replaces the class's that Equinox gives."""
    kept: list[str] = []
    follows_ours = False
    for name in filter(UNSHOWN.__ne__, names):
        if not (follows_ours and name.startswith("eqx.nn.")):
            kept.append(name.removeprefix(_MARK))
        follows_ours = name.startswith(_MARK)
    return kept


def as_written(names: Iterable[str]) -> list[str]:
    """Only the scopes that the function opens itself."""
    return [name for name in names if not name.startswith(_MARK)]


@contextlib.contextmanager
def naming_modules(arguments: Any) -> Iterator[None]:
    """For this thread. Modules among `arguments` name their parts even if they are not called."""
    bases = tuple(sys.modules[name].Module for name in _LIBRARIES if name in sys.modules)
    if not bases:
        yield
        return
    outer = getattr(_thread, "calls", None)
    given = jax.tree.leaves(arguments, is_leaf=lambda x: isinstance(x, bases))
    _thread.calls = outer or [_Call([x for x in given if isinstance(x, bases)], bases, True)]
    try:
        with _WRAPPERS.in_place(bases):
            yield
    finally:
        _thread.calls = outer


class _Wrappers:
    """All the changes to other libraries' classes, which the traces of every thread share."""

    def __init__(self) -> None:
        self._lock, self._traces = threading.Lock(), 0
        self._by_class: dict[type, Any] = {}

    @contextlib.contextmanager
    def in_place(self, bases: tuple[type, ...]) -> Iterator[None]:
        with self._lock:
            self._traces += 1
        try:
            self._wrap(bases)
            yield
        finally:
            self._release()

    def _wrap(self, bases: tuple[type, ...]) -> None:
        with self._lock:
            for cls in _model_classes(bases) - self._by_class.keys():
                self._by_class[cls] = _named(vars(cls)["__call__"], bases)
                type.__setattr__(cls, "__call__", self._by_class[cls])

    def _release(self) -> None:
        with self._lock:
            self._traces -= 1
            while self._by_class and not self._traces:
                cls, wrapper = self._by_class.popitem()
                original = wrapper.__wrapped__
                if wrapper is vars(cls).get("__call__"):  # or else someone has replaced it since
                    type.__setattr__(cls, "__call__", original)


_WRAPPERS = _Wrappers()


def _model_classes(bases: Sequence[type]) -> set[type]:
    """Equinox's transformations are modules too, and are left out."""
    found, waiting = set(), list(bases)
    while waiting:
        waiting += type.__subclasses__(cls := waiting.pop())
        is_plumbing = cls.__module__.startswith(("equinox._", "equinox.internal"))
        if inspect.isfunction(vars(cls).get("__call__")) and not is_plumbing:
            found.add(cls)
    return found


class _Call:
    """Of a module, or of the function with some as its arguments."""

    def __init__(self, modules: Sequence[Any], bases: tuple[type, ...], is_outermost: bool) -> None:
        self.modules, self.bases, self.is_outermost = modules, bases, is_outermost

    @functools.cached_property
    def paths(self) -> dict[int, tuple[str, ...]]:
        """Of the modules within these, by their ids. A shared one has its first."""
        found: dict[int, tuple[str, ...]] = {}
        waiting = [(x, (type(x).__name__,) * self.is_outermost) for x in self.modules]
        for module, path in waiting:
            if id(module) not in found:
                found[id(module)] = path
                waiting += [(x, (*path, name)) for name, x in _children(module, self.bases)]
        return found


def _children(module: Any, bases: tuple[type, ...]) -> Iterator[tuple[str, Any]]:
    def within(name: str, value: Any) -> Iterator[tuple[str, Any]]:
        is_container = type(value).__module__ == "flax.nnx.helpers" and not callable(value)
        if isinstance(value, bases) and not is_container:
            yield name, value
        elif isinstance(value, list | tuple | dict) or is_container:
            items = value.items() if hasattr(value, "items") else enumerate(value)
            for key, each in items if isinstance(value, Iterable) else ():
                yield from within(f"{name}_{key}", each)

    for name, value in getattr(module, "__dict__", {}).items():
        yield from within(str(name), value)


def _named(call: Any, bases: tuple[type, ...]) -> Any:
    @functools.wraps(call)
    def named_call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (calls := getattr(_thread, "calls", None)):
            return call(self, *args, **kwargs)
        # A transformation such as scan calls a copy, which has only its class to go by.
        path = calls[-1].paths.get(id(self), (type(self).__name__,))
        with contextlib.ExitStack() as stack:
            for name in path:
                stack.enter_context(jax.named_scope(_MARK + name.replace("/", "_")))
            calls.append(_Call([self], bases, False))
            stack.callback(calls.pop)
            return call(self, *args, **kwargs)

    return named_call
