"""`tessella profile` and `tessella tune`, on files such as users write."""

import html.parser
import json
import pathlib
import sys

import jax
import pytest

import tessella as ts
from tessella.cli import main

from support import error_line, run_json, shaped

pytestmark = pytest.mark.unoptimised

EXAMPLES = pathlib.Path(__file__).parent.parent / "examples/transformer.py"
NASTY = "<img src=x onerror=alert(1)>&amp;"
MODEL = f"""\ufeff
import jax, numpy as np, tessella as ts
from beside import WIDTH

print("loading")
x = np.random.default_rng(0).standard_normal((WIDTH, WIDTH), np.float32)

def mlp(weights, x):
    with jax.named_scope({NASTY!r}):
        x = jax.nn.relu(x @ weights[0])
    with jax.named_scope("head"):
        return x @ weights[1][:, :32]

def plain(): return mlp, ([x, x], x)
def flat(): return mlp, [x, x], x
def keywords(): return mlp, ([x, x],), {{"x": x}}
def offloaded(): return ts.offload(mlp), ([x, x], x)
def elsewhere(): return ts.offload(mlp, "n150"), ([x, x], x)
def exported(): return jax.export.export(jax.jit(ts.offload(mlp)))([x, x], x)
def narrow(): return ts.layer_norm, (x.astype("bfloat16"),)
def raises(): return 1 / 0
def exits(): raise SystemExit(3)
def nothing(): pass
def alone(): return mlp
def too_few(): return mlp, (x,)
def misshapen(): return mlp, ([x, x], x[:, :3])
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "model.py").write_text(MODEL, encoding="utf-8")
    (tmp_path / "beside.py").write_text("WIDTH = 64")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def mlp(weights, x):
    return jax.nn.relu(x @ weights[0]) @ weights[1][:, :32]


def cycles_of(device="p150", **options):
    x = shaped(64, 64)
    return ts.profile(ts.offload(mlp, **options), device)([x, x], x).cycles


@pytest.mark.parametrize("name", ["plain", "flat", "keywords", "offloaded", "exported"])
def test_each_form_of_target_has_the_cycles_of_profile(capsys, name):
    stored = run_json(capsys, "profile", f"model.py:{name}")
    assert ts.Report.from_json(json.dumps(stored)).cycles == cycles_of()
    assert stored["fits"] is True


def test_a_function_that_names_its_card(capsys):
    assert run_json(capsys, "profile", "model.py:elsewhere")["cycles"] == cycles_of("n150")


@pytest.mark.both_jax
@pytest.mark.filterwarnings("default:an export's norms")
def test_a_file_of_an_export(capsys, folder):
    x = shaped(64, 64)
    (folder / "mlp.jax").write_bytes(jax.export.export(jax.jit(mlp))([x, x], x).serialize())
    assert run_json(capsys, "profile", "mlp.jax", "--device", "n150")["cycles"] == cycles_of("n150")
    assert "no accuracy to tune" in error_line(capsys, "tune", "mlp.jax")


def test_an_export_for_another_platform(capsys, folder):
    x = shaped(64, 64)
    exported = jax.export.export(jax.jit(ts.offload(mlp)), platforms=["tpu"])([x, x], x)
    (folder / "mlp.bin").write_bytes(exported.serialize())
    assert run_json(capsys, "profile", "mlp.bin")["cycles"] == cycles_of()


SCRIPT = """
import argparse, os, jax
from flax import nnx

argparse.ArgumentParser().parse_args()
os.chdir("elsewhere")
x, rngs = jax.ShapeDtypeStruct((64, 64), "float32"), nnx.Rngs
make = lambda: nnx.Sequential(nnx.Linear(64, 64, rngs=rngs(0)), nnx.Dropout(0.5, rngs=rngs(0)))

def passed(): return lambda model, x: model(x), (make(), x)
def module(): return make(), (x,)
def shapes(): return nnx.eval_shape(make), (x,)
def method(): return make().__call__, (x,)
"""


@pytest.mark.parametrize("name", ["module", "shapes", "method"])
def test_a_script_that_returns_a_module(capsys, folder, name):
    (folder / "script.py").write_text(SCRIPT)
    (folder / "elsewhere").mkdir()
    with jax.numpy_rank_promotion("allow"):
        wanted = run_json(capsys, "profile", "script.py:passed")
        found = run_json(capsys, "profile", f"script.py:{name}", "--html", "page.html")
    assert found["cycles"] == wanted["cycles"]
    assert (folder / "page.html").exists()


def test_a_policy_in_utf_16(capsys, folder):
    policy = ts.Policy(weights=ts.bfloat8_b)
    (folder / "policy.json").write_text(policy.to_json(), encoding="utf-16")
    found = run_json(capsys, "profile", "model.py:plain", "--policy", "policy.json")
    assert found["cycles"] == cycles_of(policy=policy)


@pytest.mark.parametrize("text", ['{"weights": "bfp8"}', "weights=bfp8"])
def test_a_file_that_is_no_policy_is_named(text, capsys, folder):
    (folder / "other.json").write_text(text)
    line = error_line(capsys, "profile", "model.py:plain", "--policy", "other.json")
    assert f"in other.json, {text!r} is not a Tessella policy" in line
    assert "file's name" not in line


def test_a_policy_as_words_or_as_a_file(capsys, folder):
    policy = ts.Policy(weights=ts.bfloat8_b, math_fidelity="LoFi", fp32_accumulate=False)
    (folder / "policy.json").write_text(policy.to_json(), encoding="utf-8-sig")
    for text in ("policy.json", "weights=bfp8, math-fidelity=lofi,fp32_accumulate=False"):
        stored = run_json(capsys, "profile", "model.py:plain", "--optimize", "--policy", text)
        assert stored["cycles"] == cycles_of(policy=policy, optimize=True) != cycles_of()


def test_several_cards_with_their_traces_and_one_page(capsys, folder):
    words = ["--device", "n150, bow", "--trace", "t.json", "--html", "page.html"]
    stored = run_json(capsys, "profile", "model.py:plain", *words)
    assert [each["cycles"] for each in stored] == [cycles_of("n150"), cycles_of("bow")]
    for name in ("n150", "bow"):
        assert json.loads((folder / f"t.{name}.json").read_text())["traceEvents"]
    texts, tags, parser = [], [], html.parser.HTMLParser()
    parser.handle_data, parser.handle_starttag = texts.append, lambda *tag: tags.append(tag)
    parser.feed((folder / "page.html").read_text())
    assert NASTY in texts
    assert not {"img", "script", "link"} & {name for name, _ in tags}
    assert not {"src", "href"} & {key for _, attributes in tags for key, _ in attributes}
    labels = [dict(attributes)["aria-label"] for name, attributes in tags if name == "svg"]
    assert labels == ["timeline", "heat map"] * 2


def test_a_card_that_cannot_run_it_is_named_beside_the_others(capsys):
    assert main(["profile", "model.py:narrow", "--device", "bow,n150,p150"]) == 0
    printed = capsys.readouterr().out
    assert "bow: " in printed and "bfloat16" in printed
    assert "on n150 (8x8) -> " in printed


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("missing.py:plain", "no file 'missing.py'"),
        ("model.py", "needs a :NAME after it (it defines mlp, plain"),
        ("model.py:other", "has no 'other'"),
        ("model.py:mlp", "takes arguments"),
        ("model.py:raises", "ZeroDivisionError at model.py:21"),
        ("model.py:exits", "SystemExit"),
        ("model.py:nothing", "gives None"),
        ("model.py:alone", "gives function"),
        ("model.py:too_few", "the function takes (weights, x)"),
        ("model.py:misshapen", "TypeError at model.py:10"),
        ("broken.py:plain", "SyntaxError"),
        ("empty.jax", "not what jax.export"),
    ],
)
def test_a_bad_target_shows_a_good_one(capsys, folder, target, message):
    (folder / "broken.py").write_text("def")
    (folder / "empty.jax").touch()
    for command in ("profile", "tune"):
        assert main([command, target]) == 2
        (error,) = capsys.readouterr().err.replace("loading\n", "").splitlines()
        assert message in error and "model.py:target" in error and len(error) < 500


def test_the_target_that_errors_show_works(capsys, folder):
    source = error_line(capsys, "profile", "missing.py:f").split("model.py has: ")[1]
    (folder / "model.py").write_text(source)
    assert [op["name"] for op in run_json(capsys, "profile", "model.py:target")["ops"]] == [
        "softmax"
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("profile model.py:offloaded --optimize", "offloaded already"),
        ("profile model.py:plain --policy weight=bf16", "no setting 'weight'"),
        ("profile model.py:plain --policy none.json", "none.json"),
        ("profile model.py:plain --html no/page.html", "a folder that exists"),
        ("profile model.py:narrow --device bow", "bfloat16"),
        ("tune model.py:plain --device n150,p150", "one card"),
    ],
)
def test_bad_options(capsys, words, message):
    assert main(words.split()) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_progress_is_for_a_terminal(capsys, monkeypatch):
    main(["profile", "model.py:plain"])
    assert capsys.readouterr().err == "loading\n"
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    main(["profile", "model.py:plain"])
    assert "profiling on p150" in capsys.readouterr().err


@pytest.mark.extended
def test_a_tuned_policy_goes_back_into_profile(capsys):
    tuned = run_json(capsys, "tune", "model.py:plain", "--budget", "2", "--output", "best.json")
    assert tuned["holds"] and tuned["pcc"] >= 0.99
    again = run_json(capsys, "profile", "model.py:plain", "--optimize", "--policy", "best.json")
    assert again["cycles"] == tuned["cycles"]


@pytest.mark.slow
def test_the_example_tunes(capsys):
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        assert run_json(capsys, "tune", f"{EXAMPLES}:small", "--min-pcc", "0.999")["holds"]
