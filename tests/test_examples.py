"""The notebooks, and the examples in the README and the docs, run."""

import importlib.util
import os
import pathlib
import re
import runpy
import shlex
import subprocess
import sys

import fused_kernels
import jax
import nbformat
import pytest
import train_recipes

import tessella as ts
from tessella.cli import main

from support import require_model

pytestmark = [pytest.mark.extended, pytest.mark.unoptimised]

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [
    page
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
    if "```python" in page.read_text()
]
WITH_TORCH = [
    pytest.mark.torch,
    pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="run make test-torch"),
]
# These show what to do as a program starts. The others share the tests' process, which is quicker.
NEED_A_NEW_PYTHON = ("README.md", "meshes.md", "tessellate-ipu.md")
RUN_NOTEBOOK = """
import os, sys, nbclient, nbformat
path = sys.argv[1]
print(nbformat.writes(nbclient.execute(nbformat.read(path, 4), os.path.dirname(path), timeout=600)))
"""


def run_python(*arguments):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    done = subprocess.run(
        [sys.executable, *arguments],
        capture_output=True,
        text=True,
        env=os.environ | {"PATH": path},
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def blocks_of(page, language):
    """The page's code blocks in that language, with each continued line joined to the next."""
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return [joined(each) for each in blocks]


def joined(commands):
    return re.sub(r" \\\n +", " ", commands)


def outputs_of(text):
    cells = nbformat.reads(text, 4).cells
    outputs = [output for cell in cells for output in cell.get("outputs", ())]
    return "".join(each.get("text") or each.data["text/plain"] for each in outputs)


def run_notebook(name):
    """What it prints, whose counts must be those that are stored in it."""
    path = ROOT / f"notebooks/{name}.ipynb"
    printed, stored = map(outputs_of, (run_python("-c", RUN_NOTEBOOK, path), path.read_text()))
    # What tune finds may turn on a processor's last bits.
    counts = [
        re.findall(r"\d+(?:,\d{3})+", x.partition("The best of")[0]) for x in (printed, stored)
    ]
    assert counts[0] == counts[1] != [], "run make notebooks"
    return printed


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_is_stored_with_its_outputs_and_is_small(path):
    assert outputs_of(path.read_text())
    assert path.stat().st_size < 300_000


def test_first_notebook():
    require_model()
    printed = run_notebook("01_first_steps")
    assert "p150: ' Berlin'" in printed
    assert "bow: ' Berlin'" in printed


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("02_fused_unfused_split", "256: 'split', 512: 'rows'"),
        ("03_profiling_a_transformer", "left out: ()"),
        ("04_a_fused_softmax", "softmax_backward"),
        ("07_a_dataflow_kernel", "race on page (0, 0) of y"),
        ("05_precision_recipes", "within 5% of float32: True"),
    ],
)
def test_other_notebooks(name, expected):
    assert expected in run_notebook(name)


@pytest.mark.slow
@pytest.mark.torch
def test_the_accuracy_notebook_has_the_manuals_figures():
    pytest.importorskip("torch")
    printed = run_notebook("06_the_accuracy_of_a_port")
    manual = (ROOT / "docs/models.md").read_text()
    found = re.findall(r"PCC (\S+) +(\S+) cycles", printed)
    stated = {cycles: pcc for pcc, cycles in re.findall(r"(0\.\d{4}) \| ([\d,]+) ", manual)}
    assert len(found) == len(stated) == 4
    for pcc, cycles in found:
        assert 1 - float(pcc) == pytest.approx(1 - float(stated[cycles]), rel=0.3)
    assert "the worst is encoder/layer.3/intermediate/dense" in printed
    assert "held-out sample" in printed and "it should give every bit" in printed


@pytest.mark.parametrize(
    "page",
    [pytest.param(x, marks=WITH_TORCH if x.stem == "pytorch" else ()) for x in sorted(PAGES)],
    ids=lambda page: page.name,
)
def test_examples(page, tmp_path, monkeypatch, capsys):
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    code = code.replace("\nexcept ", "\n    raise AssertionError('it was not refused')\nexcept ")
    if "distilgpt2" in code:
        require_model()
    monkeypatch.chdir(tmp_path)
    (script := tmp_path / "example.py").write_text(code)
    if page.name in NEED_A_NEW_PYTHON:
        printed = run_python(script)
    else:
        with (
            jax.numpy_dtype_promotion("standard"),
            jax.numpy_rank_promotion("allow"),
            jax.enable_x64(False),
        ):
            runpy.run_path(str(script), run_name="__main__")
        printed = capsys.readouterr().out
    assert printed
    # A block of text directly below an example is what that example prints.
    for shown in re.findall(r"```\n\n```text\n(.*?)```", page.read_text(), re.DOTALL):
        assert shown in printed
    assert page.name != "architecture.md" or f"```text\n{printed}```" in page.read_text()


@pytest.mark.parametrize("page", ["profiling.md", "usage.md", "layouts.md", "llm.md"])
def test_the_documented_table_is_what_the_command_prints(page, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    (block,) = [each for each in blocks_of(f"docs/{page}", "text") if each.startswith("$ ")]
    command, table = block.removeprefix("$ ").split("\n", 1)
    program, *words = command.split()
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):  # for Flax
        assert (program, main(words)) == ("tessella", 0)
    assert capsys.readouterr().out == table


def test_the_documented_generate_command(capsys):
    (command,) = blocks_of("docs/llm.md", "sh")
    program, *words = shlex.split(command)
    require_model(words[1])
    assert (program, main(words)) == ("tessella", 0)
    assert "simulated on p150" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.torch
def test_the_readme_takes_a_model_from_its_name_to_a_port(tmp_path, monkeypatch, capsys):
    pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    for block in blocks_of("README.md", "console"):
        command, shown = block.removeprefix("$ ").split("\n", 1)
        program, *words = shlex.split(command)
        require_model(words[1])
        assert (program, main(words)) == ("tessella", 0)
        assert capsys.readouterr().out.startswith(shown.removesuffix("...\n"))
    assert (tmp_path / "minilm/model.py").exists()


@pytest.mark.slow
def test_the_documented_port_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    write, run = map(shlex.split, blocks_of("docs/porting.md", "sh"))
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):  # for Flax
        assert (write[0], main(write[1:])) == ("tessella", 0)
    assert (tmp_path / run[1]).exists()


def test_the_commands_for_a_hub_model_are_those_that_its_notebook_runs():
    cells = nbformat.read(ROOT / "notebooks/06_the_accuracy_of_a_port.ipynb", 4).cells
    run = joined("\n".join(cell.source for cell in cells if cell.cell_type == "code"))
    assert [each.strip() in run for each in blocks_of("docs/pytorch.md", "sh")] == [True] * 3


@pytest.mark.parametrize(
    "module",
    ["", ".reference", ".testing", ".rows", ".ttl", ".planning", ".precision", ".llm", ".compat"],
)
def test_the_api_reference_has_every_public_name(module):
    section = (ROOT / "docs/api.md").read_text().split(f"## `tessella{module}`")[1].split("## ")[0]
    public = importlib.import_module(f"tessella{module}")
    names = set(public.__all__) - set(getattr(public, "RECIPES", ()))
    assert {name for name in names if f"`{name}`" not in section} <= {"planning", "reference"}


@pytest.mark.parametrize("width", [4096, 8192])
def test_the_strategies_cycles_are_current(width):
    row = jax.ShapeDtypeStruct((1, width), "float32")
    cells = []
    for device, alone, tiles in (("p150", "stream", "cores"), ("bow", "rows", "tiles")):
        profile = ts.profile(ts.layer_norm, device)
        whole, split = (profile(row, row, row, strategy=x).ops[0] for x in (alone, "split"))
        cells += [f"{whole.cycles:,}", f"{split.cycles:,} on {split.num_tiles} {tiles}"]
    assert f"| {width} | {' | '.join(cells)} |" in (ROOT / "docs/cycles.md").read_text()


def test_the_fused_kernels_times_are_current():
    assert fused_kernels.table() in (ROOT / "docs/fused-kernels.md").read_text()


@pytest.mark.parametrize("name", ["bf16_mixed", "bf16_with_nvfp4_mixed"])
def test_the_recipes_cycles_are_current(name):
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        cycles = train_recipes.cycles(ts.precision.RECIPES[name](), "p150")
    stated = re.search(
        rf"`{name}`(?: \| \S+){{2}} \| ([\d.]+)", (ROOT / "docs/precision.md").read_text()
    )
    assert stated[1] == f"{int(cycles[:-1].replace(',', '')) / 1e6:.1f}"
