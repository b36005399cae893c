"""Imports a user's file, as a script or as a module of its package, and forgets it afterwards.

The file's imports say which it is. An `__init__.py` does not: a package may have none, and a script
may lie beside one.
"""

import ast
import contextlib
import importlib.machinery
import importlib.util
import itertools
import sys
import types
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

_INIT = "__init__.py"
_PRIVATE_NAME = "_tessella_target"
"""The name of a script, and of a package whose own is a library's, or is no identifier."""
_MOST_FILES = 100
"""Only the nearest files' imports are read, since a library may have thousands of files."""


class _Package(NamedTuple):
    folder: Path
    name: str


class UserFile:
    """A file of Python that a user has named."""

    def __init__(self, path: Path) -> None:
        self._file = path.resolve()
        self._package = _package_of(self._file)
        self.path = self._file if self._package else path
        """Its name in tracebacks and reports."""
        self._name = self._package.name if self._package else _PRIVATE_NAME

    def owns(self, module_name: str) -> bool:
        """Whether that module is the script, or is in the file's package."""
        return module_name.partition(".")[0] == self._name

    @contextlib.contextmanager
    def importable(self) -> Iterator[None]:
        """Within this, imports find the file's neighbours, and no other package of that name."""
        top = self._package.folder if self._package else _outermost(self._file.parent)
        is_package = self._package or (top / _INIT).is_file()
        root = top.parent if is_package else top
        folders = [str(each) for each in self._file.parents if each.is_relative_to(root)]
        hidden = {}
        if self._name == _PRIVATE_NAME or _is_taken(top):
            hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if self.owns(name)}
        path, imported = list(sys.path), set(sys.modules)
        sys.path += folders  # last, so that a package's modules hide no library
        if self._package is None or _imports_as_script(self._file):
            sys.path.insert(0, folders[0])
        importlib.invalidate_caches()
        try:
            yield
        finally:
            new = sys.modules.keys() - imported
            added = set(folders) - set(path)
            tops = {n for n in new if "." not in n and added & _found_in(sys.modules[n])}
            for name in new:
                if self.owns(name) or name.partition(".")[0] in tops:
                    del sys.modules[name]
            sys.modules.update(hidden)
            sys.path[:] = path

    def module(self) -> types.ModuleType:
        """Runs the file once, after the packages that it is in. Call it within `importable`."""
        name = self._name
        if self._package is None:
            return _loaded(name, self.path)
        module = _loaded(name, place := self._package.folder)
        for part in self._file.relative_to(place).parts:
            if part != _INIT:
                place /= part
                name += "." + part.removesuffix(".py").replace(".", "_")
                module = _loaded(name, place)
        return module


def _loaded(name: str, place: Path) -> types.ModuleType:
    """Returns the module of a file or a folder. An `__init__.py` may have imported it already."""
    if name in sys.modules:
        return sys.modules[name]
    file = place / _INIT if place.is_dir() else place
    spec = importlib.machinery.ModuleSpec(name, None)
    if file.is_file():
        spec.loader = importlib.machinery.SourceFileLoader(name, str(file))
        spec.origin, spec.has_location = str(file), True
    spec.submodule_search_locations = [str(place)] if place.is_dir() else None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if file.is_file():  # from its source, since cached bytecode can miss a quick edit
        exec(compile(file.read_bytes(), str(file), "exec"), vars(module))
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)
    return module


def _found_in(module: types.ModuleType) -> set[str]:
    """Returns the folders that hold a module's file, or a package's folder."""
    spec = getattr(module, "__spec__", None)
    places = spec and (spec.submodule_search_locations or [spec.origin])
    return {str(Path(place).parent) for place in places or [] if place}


def _package_of(file: Path) -> _Package | None:
    """Returns the outermost package, or None for a script, which imports nothing from one."""
    files, reached, named = [file], set(), set()
    for importer in itertools.islice(files, _MOST_FILES):
        for level, names in _imports(importer):
            if level:
                folder = importer.parents[min(level, len(importer.parents)) - 1]
            elif meant := [f for f in importer.parents if _is_meant(f, names, importer)]:
                folder, names = meant[0], names[1:]
                named.add(folder)
            else:
                continue
            run = _files_run(folder, names)
            if folder in file.parents:
                reached.add(folder)
                run += _files_run(folder, file.parent.relative_to(folder).parts)
            files += [each for each in dict.fromkeys(run) if each not in files]
    if not reached:
        return None
    top = min(reached, key=lambda folder: len(folder.parts))
    if top in named:
        return _Package(top, top.name)
    top = _outermost(top)
    is_free = top.name.isidentifier() and not _is_taken(top)
    return _Package(top, top.name if is_free else _PRIVATE_NAME)


def _outermost(folder: Path) -> Path:
    """Returns the last folder on the way up from this one that has an `__init__.py`, or itself."""
    return [folder, *itertools.takewhile(lambda each: (each / _INIT).is_file(), folder.parents)][-1]


def _is_taken(folder: Path) -> bool:
    """Whether importing the folder's name gives a module from somewhere else."""
    if folder.name in sys.modules:
        places = getattr(sys.modules[folder.name], "__path__", [])
    elif (spec := importlib.util.find_spec(folder.name)) and spec.origin:
        places = spec.submodule_search_locations or []
    else:
        return False
    return folder not in (Path(place).resolve() for place in places)


def _imports(file: Path) -> Iterator[tuple[int, list[str]]]:
    """Yields each import's number of leading dots, and its names, even from inside a function."""
    try:
        tree = ast.parse(file.read_bytes(), file)
    except (SyntaxError, ValueError, OSError):  # which running the file reports
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = node.module.split(".") if node.module else []
            yield from ((node.level, [*module, alias.name]) for alias in node.names)
        elif isinstance(node, ast.Name) and node.id == "__package__":  # as for import_module
            yield 1, []


def _is_meant(folder: Path, names: Sequence[str], importer: Path) -> bool:
    """Whether an absolute import means this folder, and not a library or a sibling of its name."""
    if folder.name != names[0]:
        return False
    is_inside = bool(set(_files_run(folder, names[1:])) - {folder / _INIT, importer})
    has_init = (folder / _INIT).is_file()
    if _is_taken(folder):
        return is_inside and has_init
    return is_inside or (has_init and not _is_sibling(folder.name, importer))


def _imports_as_script(file: Path) -> bool:
    """Whether it imports a sibling by its bare name, and has no relative import."""
    imports = list(_imports(file))
    if any(level for level, _ in imports):
        return False
    return any(names[0] != file.stem and _is_sibling(names[0], file) for _, names in imports)


def _is_sibling(name: str, file: Path) -> bool:
    return any((file.parent / each).is_file() for each in (f"{name}.py", f"{name}/{_INIT}"))


def _files_run(folder: Path, names: Sequence[str]) -> list[Path]:
    """Returns the files that importing a dotted name from this package may run."""
    files = [folder / _INIT]
    for name in names:
        files += [folder / f"{name}.py", (folder := folder / name) / _INIT]
    return [file for file in files if file.is_file()]
