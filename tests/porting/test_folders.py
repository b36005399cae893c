"""What `port` writes, and what it refuses. None of this needs ttnn."""

import ast
import json
import keyword
import runpy
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tessella as ts
from tessella import cli
from tessella.porting import harness

import mock_cards
import ported_models
from support import shaped

pytestmark = pytest.mark.unoptimised
POLICY = ported_models.HALVES
RNG = np.random.default_rng(0)
X = RNG.standard_normal((32, 32), np.float32)
WEIGHTS = {"layers": [{"up": X / 4, "down": X.T / 4} for _ in range(3)]}


def stack(weights, x):
    for layer in weights["layers"]:
        x += jnp.tanh(x @ layer["up"]) @ layer["down"]
    return x


def written(fn, *args, folder, device="n150", policy=POLICY, **options):
    with mock_cards.without_values():
        return ts.port(ts.offload(fn, device, policy=policy, **options), folder)(*args)


def functions(folder):
    """Returns the names that each function of the model calls."""
    module = ast.parse((folder / "model.py").read_text())
    return {
        each.name: [ast.unparse(n.func) for n in ast.walk(each) if isinstance(n, ast.Call)]
        for each in module.body
        if isinstance(each, ast.FunctionDef)
    }


def test_the_folder_has_the_weights_and_the_results_that_offload_gives(tmp_path):
    fn = ts.offload(stack, "n150", policy=POLICY)
    folder = ts.port(fn, tmp_path / "new" / "port")(WEIGHTS, X)
    port = json.loads((folder / "port.json").read_text())
    with np.load(folder / "example.npz") as example, np.load(folder / "weights.npz") as weights:
        ts.testing.assert_same_bits(example["result_0"], np.asarray(fn(WEIGHTS, X)))
        ts.testing.assert_same_bits(example["input_0"], X)
        assert port["weights"][0] == {
            "keys": ["layers", "0", "up"],
            "dtype": "bfloat16",
            "layout": "tiled",
        }
        np.testing.assert_array_equal(
            weights["0"][0, 0].view(jnp.bfloat16), (X / 4).astype(jnp.bfloat16)
        )
        assert [*port["launches"][-1]["checksums"].values()] == [
            harness.checksum(example["result_0"])
        ]
    assert port["predicted_seconds"] == ts.profile(fn)(WEIGHTS, X).seconds
    assert port["inexact"] == [] and "ttnn 0.76.0" in (folder / "model.py").read_text()


def test_dotted_names_are_nested_so_that_a_layer_takes_its_own_weights(tmp_path):
    def model(weights, x):
        for layer in range(3):
            with jax.named_scope(f"layers.{layer}"):
                up, down = (weights[f"layers.{layer}.{name}.weight"] for name in ("up", "down"))
                x += jnp.tanh(x @ up) @ down
        return x

    flat = {f"layers.{i}.{name}.weight": X for i in range(3) for name in ("up", "down")}
    source = (written(model, flat, X, folder=tmp_path) / "model.py").read_text()
    assert "weights['up']['weight']" in source and "(weights['layers.2'], " in source


def test_it_imports_only_ttnn_numpy_and_the_standard_library(tmp_path):
    folder = written(stack, WEIGHTS, X, folder=tmp_path)
    nodes = [n for path in folder.glob("*.py") for n in ast.walk(ast.parse(path.read_text()))]
    imported = {name.name for n in nodes if isinstance(n, ast.Import) for name in n.names}
    imported |= {n.module for n in nodes if isinstance(n, ast.ImportFrom)}
    assert {name.split(".")[0] for name in imported} - sys.stdlib_module_names == {
        "harness",
        "numpy",
        "ttnn",
    }


def scanned(weights, x):
    step = lambda x, layer: (stack({"layers": [layer]}, x), None)
    return jax.lax.scan(step, x, weights)[0]


@pytest.mark.parametrize(
    ("fn", "weights"),
    [(stack, WEIGHTS), (scanned, jax.tree.map(lambda *xs: np.stack(xs), *WEIGHTS["layers"]))],
)
def test_layers_without_names_that_repeat_are_one_function(fn, weights, tmp_path):
    def model(weights, x):
        return -fn(weights, -x)

    calls = functions(written(model, weights, X, folder=tmp_path))
    assert calls["forward"].count("block") == 3 and calls["block"].count("ttnn.linear") == 2


def test_modules_are_functions_of_their_own_names(tmp_path):
    """The first and last layers differ from the others in what they take and give."""
    _, tokens = ported_models.SMALL["decoder"]
    fn, args = ported_models.with_zeros(ported_models.Decoder(4, 128, 96), tokens)
    calls = functions(folder := written(fn, *args, folder=tmp_path))
    assert calls["forward"].count("decoder_layer_2") == 2
    assert "weights['DecoderLayer_1']" in (folder / "model.py").read_text()


@pytest.mark.parametrize(
    "name",
    [
        '"""\nimport os #',
        "'] or exit(3) or ['",
        "ttnn",
        "lambda",
        "9 lives",
        "\\",
        "ü\u202e",
        "device",
    ],
)
def test_a_modules_name_cannot_become_code(name, tmp_path):
    def model(weights, **inputs):
        with jax.named_scope(name):
            x = stack(weights[name], inputs[name])
        return -x

    with mock_cards.without_values():
        fn = ts.offload(model, "n150", policy=POLICY)
        folder = ts.port(fn, tmp_path)({name: WEIGHTS}, **{name: X})
    nodes = list(ast.walk(ast.parse((folder / "model.py").read_text())))
    made = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    made |= {n.name for n in nodes if isinstance(n, ast.FunctionDef)}
    assert made.isdisjoint({"ttnn", "device", *keyword.kwlist}) and all(map(str.isascii, made))
    called = {call for calls in functions(folder).values() for call in calls}
    assert not [call for call in called if "." not in call and call not in made]
    assert {n.names[0].name for n in nodes if isinstance(n, ast.Import)} == {"harness", "ttnn"}
    assert name in {n.value for n in nodes if isinstance(n, ast.Constant)}


def on_two_chips(x):
    mesh, spec = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,)), jax.P("x")
    return jax.shard_map(jnp.tanh, mesh=mesh, in_specs=spec, out_specs=spec)(x)


@pytest.mark.parametrize(
    ("fn", "x", "message"),
    [
        (ts.offload(jnp.sort, "n150"), X, "no call for the sort"),
        (ts.offload(lambda x: x.at[0].set(x[1] * 2), "n150"), X, "no call for the scatter"),
        (ts.offload(lambda x: x @ X, "n150"), X[:0], "an array is empty"),
        (ts.offload(jnp.tanh, "bow"), X, "bow is an IPU"),
        (ts.offload(on_two_chips, "n300"), X, "for one chip"),
        (ts.offload(jnp.tanh, "n150"), shaped(32, 32), "only shapes"),
        (jnp.tanh, X, "takes an offloaded function"),
        (lambda x: ts.offload(jnp.tanh, "n150")(x) + 1, X, "also has add"),
        (
            ts.offload(lambda x: jax.lax.fori_loop(0, x[1], lambda _, y: -y, x[0]), "n150"),
            (X, np.array(3, np.int32)),
            "data decides",
        ),
    ],
)
def test_what_cannot_be_ported_is_refused_and_nothing_is_written(fn, x, message, tmp_path):
    with pytest.raises(ts.TessellaError, match=message):
        ts.port(fn, tmp_path / "new" / "port")(x)
    assert not list(tmp_path.iterdir())


def test_only_a_port_that_nobody_has_changed_is_replaced(tmp_path):
    folder = written(jnp.tanh, X, folder=tmp_path / "port")
    assert "ttnn.neg" in (written(jnp.negative, X, folder=folder) / "model.py").read_text()
    with pytest.raises(ts.UnsupportedError):
        written(jnp.sort, X, folder=folder)
    edited = (folder / "model.py").read_text() + "# mine\n"
    (folder / "model.py").write_text(edited)
    for path, message in ((folder, "changed since .'model.py'."), (tmp_path, "did not write")):
        with pytest.raises(ts.TessellaError, match=message):
            written(jnp.tanh, X, folder=path)
    with pytest.raises(ts.TessellaError, match="is a file"):
        written(jnp.tanh, X, folder=folder / "model.py" / "port")
    assert (folder / "model.py").read_text() == edited and len(list(folder.iterdir())) == 5


def test_a_description_that_is_edited_or_somebody_elses_is_kept(tmp_path):
    path = written(jnp.tanh, X, folder=tmp_path / "port") / "port.json"
    path.write_text(path.read_text().replace("0.05", "0.01"))
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "port.json").write_text('{"files": []}')
    for name in ("port", "other"):
        with pytest.raises(ts.TessellaError, match=r"changed since \('port.json'\)"):
            written(jnp.tanh, X, folder=tmp_path / name)


def test_a_broken_link_is_refused_at_once(tmp_path):
    (tmp_path / "port").symlink_to(tmp_path / "gone")
    with pytest.raises(ts.TessellaError, match="broken link"):
        ts.port(jnp.tanh, tmp_path / "port")


def test_upload_refuses_an_input_whose_axes_are_in_another_order(tmp_path, monkeypatch):
    x = X.reshape(1, 16, 64)
    folder = written(lambda image: -image, x, folder=tmp_path)
    monkeypatch.setitem(sys.modules, "ttnn", mock.Mock())
    monkeypatch.setitem(sys.modules, "harness", harness)
    monkeypatch.setattr(harness, "to_device", lambda device, array, *options: array)
    upload = runpy.run_path(str(folder / "model.py"))["upload"]
    for given in (x, x[0], x.tolist()):
        np.testing.assert_array_equal(upload(None, given)[0].ravel(), x.ravel())
    with pytest.raises(ValueError, match=r"image has shape \(1, 64, 16\).* for \(1, 16, 64\)"):
        upload(None, x.mT)


def test_the_command(tmp_path, capsys):
    source = "import jax, numpy as np\ntarget = lambda: (jax.nn.relu, (np.ones((4, 8), 'f'),))"
    (tmp_path / "net.py").write_text(source)
    words = ["port", f"{tmp_path / 'net.py'}:target", "-o", str(tmp_path / "port")]
    for device, message in (
        ("t3k", "for one chip"),
        ("bow", "is an IPU"),
        ("n150,p150", "one card"),
    ):
        assert cli.main([*words, "--device", device]) == 2 and message in capsys.readouterr().err
    assert cli.main([*words, "--device", "n150", "--policy", "activations=bf16", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert (printed["device"], printed["calls"]) == ("n150", 1)
    assert "ttnn.relu(x, memory_config" in (tmp_path / "port" / "model.py").read_text()
    assert cli.main([*words[:-1], str(tmp_path / "my port")]) == 0
    printed = capsys.readouterr().out
    assert "Wrote 1 ttnn call for p150, which is predicted" in printed
    assert f"run: python '{tmp_path / 'my port' / 'model.py'}'" in printed


def test_the_harness_rounds_inputs_as_tessella_does():
    x = np.append(RNG.standard_normal(1000), [1 + 2**-8, 1 + 3 * 2**-8, np.inf, -3.4e38]).astype(
        "f"
    )
    rounded = ts.offload(lambda x: x[None], "n150", policy=POLICY)(x)[0]
    ts.testing.assert_same_bits(harness._nearest_bfloat16(x), np.asarray(rounded))


def test_the_harness_takes_negative_indices_and_refuses_those_past_the_table():
    assert harness.indices(np.array([-1, 0, 4]), 5).tolist() == [4, 0, 4]
    with pytest.raises(IndexError, match="table of 5 rows"):
        harness.indices(np.array([5]), 5)


@pytest.mark.parametrize(
    ("found", "tolerance", "agrees"),
    [
        (X, 0, True),
        (X * 1.01, 0, False),
        (X * 1.01, 0.05, True),
        (X * 1.1, 0.05, False),
        (X * np.nan, 0.05, False),
        (X[:1], 0.05, False),
    ],
)
def test_the_harness_compares_bits_or_else_the_error(found, tolerance, agrees):
    assert harness.agree([found], [X], tolerance) is agrees


@pytest.mark.parametrize("masked", [-1e4, -1e9, -3e38, -np.inf])
def test_masked_logits_hide_no_error_from_the_harness(masked):
    wanted, near, far = (np.where(X.T > 0, X * scale, masked) for scale in (1, 1.01, 2))
    assert harness.agree([near], [wanted], 0.05) and not harness.agree([far], [wanted], 0.05)
