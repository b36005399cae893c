"""Loads a function or a PyTorch module from a user's file, or an exported function."""

import contextlib
import dataclasses
import inspect
import operator
import pathlib
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax

from tessella._files import user_path
from tessella.cli._importing import UserFile
from tessella.core._arguments import Arguments, is_torch_module
from tessella.core._arrays import ARRAY_TYPES
from tessella.core._scope import settings_of
from tessella.core._state import tracked, unshared
from tessella.errors import TessellaError, _ArgumentError
from tessella.frontends.torch._api import from_torch
from tessella.profiling.accuracy._walk import nested_equations

_EXAMPLE = (
    "give model.py:target, where model.py has: "
    "import jax; target = lambda: (jax.nn.softmax, (jax.numpy.ones((32, 128)),))"
)
_LONGEST_MESSAGE = 300
_LARGEST_EXPORT = 2**31
"""That of its format, FlatBuffers."""


class TargetCall(NamedTuple):
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_exported: bool = False
    weight_argnums: int | None = None
    held_out: dict[str, Any] | None = None
    """The keywords of another call, on samples that this one does not have."""

    def is_offloaded(self) -> bool:
        """In any part. An export's module and a jit both hold `offload`'s name."""
        if self.weight_argnums is not None:  # it comes from PyTorch
            return False
        # Tracked, so that a jit inside keeps a trace that has its modules' scopes.
        traced = jax.make_jaxpr(lambda given: given.apply(tracked(self.fn)))
        arguments = Arguments(*unshared(self.args, self.kwargs)[0])
        for eqn in nested_equations(traced(arguments).jaxpr):
            exported = eqn.params.get("exported")
            if settings_of(exported.mlir_module() if exported else str(eqn.params.get("name"))):
                return True
        return False


class FileTarget:
    """Within a `with`, the file is as a script with no arguments, whose prints go to stderr."""

    def __init__(self, text: str) -> None:
        self.text = text
        file, colon, name = text.rpartition(":")
        if not colon or user_path(text).is_file():
            file, name = text, ""
        self._path, self._name = user_path(file.removesuffix(":")), name.strip().removesuffix("()")
        self._stack = contextlib.ExitStack()
        if not self._path.is_file():
            raise _ArgumentError(f"there is no file {file!r}; {_EXAMPLE}")
        is_source = bool(self._name) or self._path.suffix == ".py"
        self._file = UserFile(self._path) if is_source else None

    def __enter__(self) -> "FileTarget":
        with contextlib.ExitStack() as stack:
            stack.enter_context(contextlib.redirect_stdout(sys.stderr))
            stack.enter_context(contextlib.chdir("."))
            stack.callback(setattr, sys, "argv", sys.argv)
            sys.argv = [str(self._path)]
            if self._file:
                stack.enter_context(self._file.importable())
            self._found = self._defined(self._file) if self._file else _read_exported(self._path)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def call(self) -> TargetCall:
        """Made anew each time, so a target can choose its dtype by `tessella.device()`."""
        made = self._found
        if callable(made) and not is_torch_module(made):
            if not _accepts(made, (), {}):
                raise _ArgumentError(
                    f"{self.text} takes arguments, but it must return them; {_EXAMPLE}"
                )
            with self.blamed():
                made = made()
        if isinstance(made, jax.export.Exported):
            return _of_exported(made)
        if is_torch_module(made):
            made = (made,)
        if isinstance(made, tuple | list) and made and is_torch_module(made[0]):
            return self._of_torch(*made)
        if not (isinstance(made, tuple | list) and made and _is_function(made[0])):
            raise _ArgumentError(
                f"{self.text} gives {_described(made)}, not a function and arguments; {_EXAMPLE}"
            )
        is_exported = isinstance(made[0], jax.export.Exported)
        fn = _on_any_platform(made[0]) if is_exported else made[0]
        for args, kwargs in _readings(list(made[1:])):
            if _accepts(fn, args, kwargs):
                return TargetCall(*_with_its_module(fn, args), kwargs, is_exported)
        raise _ArgumentError(
            f"{self.text} gives {_described(made)}, and the function takes "
            f"({', '.join(inspect.signature(fn).parameters)}); {_EXAMPLE}"
        )

    def _of_torch(self, module: Any, *rest: Any) -> TargetCall:
        """A dict is read as keywords first, since Transformers' models would take it as ids."""
        given = [dict(each) if isinstance(each, Mapping) else each for each in rest]
        for args, kwargs in sorted(_readings(given), key=lambda reading: not reading[1]):
            if (args or kwargs) and _accepts(module.forward, args, kwargs):
                return torch_call(module, args, kwargs)
        raise _ArgumentError(
            f"{self.text} gives a {type(module).__name__} without inputs that it takes; return "
            "both, as in: return module.eval(), (torch.randn(1, 3, 224, 224),)"
        )

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Turns what the user's code raises into one line, with the place."""
        try:
            yield
        except (TessellaError, MemoryError):
            raise
        except (Exception, SystemExit) as error:
            place = _place_of(error, self._file) if self._file else ""
            message = str(error).partition("\n")[0][:_LONGEST_MESSAGE].rstrip(".")
            raise _ArgumentError(
                f"{self.text} raised {type(error).__name__}{place}: {message}. For one that works, "
                f"{_EXAMPLE}"
            ) from None

    def _defined(self, file: UserFile) -> Any:
        with self.blamed():
            module = file.module()
        if self._name not in vars(module):
            homes = {n: str(getattr(x, "__module__", "")) for n, x in vars(module).items()}
            own = (name for name, home in homes.items() if file.owns(home))
            names = ", ".join(own)[:120] or "nothing"
            wanted = f"has no {self._name!r}" if self._name else "needs a :NAME after it"
            raise _ArgumentError(f"{self._path} {wanted} (it defines {names}); {_EXAMPLE}")
        return vars(module)[self._name]


def torch_call(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> TargetCall:
    from tessella.frontends.torch._function import as_arrays  # torch is there, as the module is

    fn, weights = from_torch(module, *args, **kwargs)
    return TargetCall(fn, (weights, *as_arrays(args)), as_arrays(kwargs), weight_argnums=0)


def _place_of(error: BaseException, file: UserFile) -> str:
    """Names the target's last line in the traceback, and a later one in the rest of its package."""
    lines = [
        (pathlib.Path(frame.f_code.co_filename), number)
        for frame, number in traceback.walk_tb(error.__traceback__)
        if file.owns(str(frame.f_globals.get("__name__")))
    ]
    in_target = [(path, number) for path, number in lines if path == file.path]
    named = dict.fromkeys(in_target[-1:] + lines[-1:])
    return ", then".join(f" at {path.name}:{number}" for path, number in named)


def _read_exported(path: pathlib.Path) -> jax.export.Exported:
    if (size := path.stat().st_size) > _LARGEST_EXPORT:
        raise _ArgumentError(f"{path} has {size:,} bytes, too many for an export; {_EXAMPLE}")
    data = bytearray(path.read_bytes())
    try:
        exported = jax.export.deserialize(data)
        exported.mlir_module()
    except Exception as error:  # FlatBuffers checks nothing, so damage raises many kinds
        raise _ArgumentError(
            f"{path} is not what jax.export's serialize() gives ({str(error)[:120]}); save that, "
            f"or {_EXAMPLE}"
        ) from None
    return exported


def _of_exported(exported: jax.export.Exported) -> TargetCall:
    if not all(isinstance(size, int) for aval in exported.in_avals for size in aval.shape):
        raise _ArgumentError(
            f"{exported.fun_name} was exported with symbolic shapes, which have no cycles; export "
            "it with fixed ones"
        )
    shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in exported.in_avals]
    args, kwargs = jax.tree.unflatten(exported.in_tree, shapes)
    return TargetCall(_on_any_platform(exported), args, kwargs, is_exported=True)


def _on_any_platform(exported: jax.export.Exported) -> Callable[..., Any]:
    """It is priced here, wherever it was meant to run."""
    unchecked = (*exported.disabled_safety_checks, jax.export.DisabledSafetyCheck.platform())
    return dataclasses.replace(exported, disabled_safety_checks=unchecked).call


def _with_its_module(fn: Any, args: tuple[Any, ...]) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """A module becomes an argument, so that it may hold shapes, and may change its state."""
    module, call = (fn.__self__, fn.__func__) if inspect.ismethod(fn) else (fn, operator.call)
    if any(isinstance(leaf, ARRAY_TYPES) for leaf in jax.tree.leaves(module)):
        return call, (module, *args)
    return fn, args


def _is_function(x: Any) -> bool:
    return callable(x) or isinstance(x, jax.export.Exported)


def _readings(rest: list[Any]) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    """What follows the function: a tuple of arguments and any keywords, or else the arguments."""
    if rest and type(rest[0]) in (tuple, list):
        if len(rest) == 1:
            yield tuple(rest[0]), {}
        elif len(rest) == 2 and type(rest[1]) is dict:
            yield tuple(rest[0]), rest[1]
    yield tuple(rest), {}
    if len(rest) == 1 and type(rest[0]) is dict:
        yield (), rest[0]


def _accepts(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    try:
        inspect.signature(fn).bind(*args, **kwargs)
    except TypeError:
        return False
    except ValueError:  # it has no signature
        pass
    return True


def _described(made: Any, depth: int = 2) -> str:
    if not (depth and isinstance(made, tuple | list)):
        return "None" if made is None else type(made).__name__
    return f"({', '.join(_described(each, depth - 1) for each in made[:6])})"
