"""A target of `tessella profile` or `tessella tune` that imports its neighbours."""

import importlib
import sys

import pytest

from tessella.cli._file_target import FileTarget

from support import error_line, run_json

pytestmark = pytest.mark.unoptimised

TARGET = "\ndef target(): return abs, (W,)"
SIZES = "W = 64"
BROKEN = "raise RuntimeError('no card')"
REGULAR = {"pkg/__init__.py": "", "pkg/sizes.py": SIZES}
NESTED = REGULAR | {"pkg/sub/__init__.py": ""}
BARE = {"pkg/sizes.py": SIZES}


def write(folder, files):
    for name, source in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(source)


def width_of(file):
    with FileTarget(f"{file}:target") as target:
        return target.call().args[0]


LAYOUTS = {
    "relative": (REGULAR, "pkg/model.py", "from .sizes import W"),
    "a module": (REGULAR, "pkg/model.py", "from . import sizes; W = sizes.W"),
    "nested": (NESTED, "pkg/sub/model.py", "from ..sizes import W"),
    "absolute": (NESTED, "pkg/sub/model.py", "import pkg.sizes; W = pkg.sizes.W"),
    "one module by both names": (
        NESTED,
        "pkg/sub/model.py",
        "import pkg.sizes; from .. import sizes; W = 64 * (sizes is pkg.sizes)",
    ),
    "its full name": (
        NESTED,
        "pkg/sub/model.py",
        "from . import __doc__; W = 64 * (__name__ == 'pkg.sub.model')",
    ),
    "the __init__": (BARE, "pkg/__init__.py", "from .sizes import W"),
    "a nested __init__": (REGULAR, "pkg/sub/__init__.py", "from ..sizes import W"),
    "the __main__": (REGULAR, "pkg/__main__.py", "from .sizes import W"),
    "no __init__": (BARE, "pkg/model.py", "from .sizes import W"),
    "no __init__, nested": (BARE, "pkg/a/b/model.py", "from ...sizes import W"),
    "no __init__, absolute": (BARE, "pkg/sub/model.py", "from pkg.sizes import W"),
    "no __init__, and a neighbour goes higher": (
        BARE | {"pkg/sub/near.py": "from ..sizes import W"},
        "pkg/sub/model.py",
        "from .near import W",
    ),
    "a gap": (REGULAR, "pkg/sub/model.py", "from ..sizes import W"),
    "a stray __init__ above": (
        REGULAR | {"__init__.py": BROKEN},
        "pkg/m.py",
        "from pkg.sizes import W",
    ),
    "a package beside it": (
        REGULAR | {"other/__init__.py": SIZES},
        "pkg/model.py",
        "from . import sizes; from other import W",
    ),
    "import_module": (
        REGULAR,
        "pkg/model.py",
        "import importlib; W = importlib.import_module('.sizes', __package__).W",
    ),
    "no identifiers": ({"my-v1.2/sizes.py": SIZES}, "my-v1.2/a.b-c.py", "from .sizes import W"),
    "named as a library": (
        {"json/__init__.py": "", "json/sizes.py": SIZES},
        "json/model.py",
        "from json import loads; from .sizes import W",
    ),
    "named as its package": (REGULAR, "pkg/pkg.py", "from pkg.sizes import W"),
    "a module named as a library": (
        REGULAR | {"pkg/colorsys.py": BROKEN},
        "pkg/model.py",
        "import colorsys; from .sizes import W",
    ),
    "a module with a sibling": (
        REGULAR,
        "pkg/model.py",
        "from . import sizes; from sizes import W",
    ),
    "a script": (BARE, "pkg/model.py", "from sizes import W"),
    "a script beside an __init__": (
        REGULAR | {"pkg/__init__.py": BROKEN},
        "pkg/model.py",
        "from sizes import W",
    ),
    "a script whose sibling has the folder's name": (
        {"pkg/__init__.py": BROKEN, "pkg/pkg.py": SIZES},
        "pkg/model.py",
        "from pkg import W",
    ),
    "a script in a folder with a library's name": (
        {"json/__init__.py": BROKEN, "json/sizes.py": SIZES},
        "json/model.py",
        "from json import loads; from sizes import W",
    ),
    "a script that imports the package, and a sibling with a library's name": (
        REGULAR | {"pkg/sub/wave.py": SIZES, "pkg/wave.py": BROKEN},
        "pkg/sub/model.py",
        "import pkg.sizes; from wave import W",
    ),
    "a script that adds a package with its repository's name to the path": (
        {"pkg/src/pkg/__init__.py": SIZES},
        "pkg/model.py",
        "import sys; sys.path.append(__file__[:-8] + 'src'); from pkg import W\n"
        "del sys.modules['pkg']",
    ),
    "a script whose sibling imports the package": (
        REGULAR | {"pkg/near.py": "from pkg.sizes import W"},
        "pkg/model.py",
        "from near import W",
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_target_finds_its_neighbours_from_any_folder(tmp_path, monkeypatch, layout):
    for library in ("colorsys", "wave"):
        monkeypatch.delitem(sys.modules, library, raising=False)
    files, name, source = LAYOUTS[layout]
    write(tmp_path, files | {name: source + TARGET})
    file, path = tmp_path / name, list(sys.path)
    assert width_of(file) == 64
    for folder in (tmp_path, file.parent):
        monkeypatch.chdir(folder)
        assert width_of(file.relative_to(folder)) == 64
    assert sys.path == path
    assert not {"pkg", "pkg.sizes", "sizes", "near", "other"} & sys.modules.keys()


def test_a_target_that_its_package_imports_runs_once(tmp_path, capsys):
    init, model = "from .model import target", "print('ran'); from .sizes import W" + TARGET
    write(tmp_path, BARE | {"pkg/__init__.py": init, "pkg/model.py": model})
    for file in ("pkg/model.py", "pkg/__init__.py"):
        assert width_of(tmp_path / file) == 64
        assert capsys.readouterr().err == "ran\n"


@pytest.mark.parametrize("module", [".sizes", "pkg.sizes", "sizes"])
def test_packages_of_one_name_stay_apart(tmp_path, monkeypatch, module):
    for width in (1, 2, 3):
        own = {"pkg/sizes.py": f"W = {width}", "pkg/model.py": f"from {module} import W" + TARGET}
        write(tmp_path / str(width), REGULAR | own)
    widths = lambda: [width_of(tmp_path / f"{width}/pkg/model.py") for width in (1, 2)]
    assert widths() == [1, 2]
    monkeypatch.syspath_prepend(tmp_path / "3")
    assert widths() == [1, 2]
    imported = importlib.import_module("pkg.sizes")
    try:
        assert widths() == [1, 2]
        assert sys.modules["pkg.sizes"] is imported
    finally:
        del sys.modules["pkg"], sys.modules["pkg.sizes"]


MODEL = """
import jax, numpy as np

def softmax(x):
    from ..sizes import W
    return jax.nn.softmax(x[:, :W])

def target(): return softmax, (np.arange(32 * 128, dtype="f").reshape(32, 128) % 7,)
"""


def test_profile_runs_an_import_inside_the_function(tmp_path, capsys):
    write(tmp_path, NESTED | {"pkg/sub/model.py": MODEL})
    ops = run_json(capsys, "profile", f"{tmp_path}/pkg/sub/model.py:target")["ops"]
    assert (ops[-1]["name"], ops[-1]["shape"]) == ("softmax", [32, 64])


@pytest.mark.extended
def test_tune_runs_an_import_inside_the_function(tmp_path, capsys):
    write(tmp_path, NESTED | {"pkg/sub/model.py": MODEL})
    assert run_json(capsys, "tune", f"{tmp_path}/pkg/sub/model.py:target", "--budget", "1")["holds"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"pkg/model.py": "from . import sizes\n1 / 0"}, "ZeroDivisionError at model.py:2: "),
        (
            {"pkg/model.py": "from . import sizes\n1 / 0", "pkg/__init__.py": "import pkg.model"},
            "ZeroDivisionError at model.py:2: ",
        ),
        ({"pkg/model.py": "\nfrom .none import W"}, "at model.py:2: No module named 'pkg.none'"),
        ({"pkg/sizes.py": "\n\n1 / 0"}, "at model.py:1, then at sizes.py:3: "),
        ({"pkg/sizes.py": "\ndef"}, "(sizes.py, line 2)"),
        ({"pkg/__init__.py": BROKEN}, "RuntimeError at __init__.py:1: no card"),
        ({"pkg/model.py": "from . import sizes\ndef other(): pass"}, "(it defines other)"),
    ],
)
def test_an_error_names_the_users_line(tmp_path, monkeypatch, capsys, files, message):
    write(tmp_path, REGULAR | {"pkg/model.py": "from .sizes import W" + TARGET} | files)
    monkeypatch.chdir(tmp_path)
    for command in ("profile", "tune"):
        assert message in error_line(capsys, command, "pkg/model.py:target")
    assert "pkg" not in sys.modules
