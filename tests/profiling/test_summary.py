"""Scopes in each library, what a printed report leads with, and the difference of two."""

import concurrent.futures
import inspect
import re

import equinox as eqx
import flax.linen as nn
import jax
import pytest
from flax import nnx

import tessella as ts

from support import shaped

pytestmark = pytest.mark.unoptimised

X = shaped(64, 64)


@pytest.fixture(autouse=True)
def as_the_libraries_need():
    with jax.numpy_rank_promotion("allow"), jax.enable_x64(False):
        yield


def in_linen(depth):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(64, name="down")(nn.Dense(512, name="up")(x))

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            for i in range(depth):
                x = Block(name=f"blocks_{i}")(x)
            return x

    return Model().apply, jax.eval_shape(Model().init, jax.random.key(0), X)


def in_nnx(depth):
    class Block(nnx.Module):
        def __init__(self, rngs):
            self.up, self.down = nnx.Linear(64, 512, rngs=rngs), nnx.Linear(512, 64, rngs=rngs)

        def __call__(self, x):
            with jax.named_scope("own"):
                x = self.up(x)
            return self.down(x)

    class Model(nnx.Module):
        def __init__(self):
            self.blocks = nnx.List(Block(nnx.Rngs(0)) for _ in range(depth))

        def __call__(self, x):
            for block in self.blocks:
                x = block(x)
            return x

    return lambda model, x: model(x), nnx.eval_shape(Model)


def in_equinox(depth):
    class Block(eqx.Module):
        up: eqx.nn.Linear
        down: eqx.nn.Linear

        def __call__(self, x):
            return self.down(self.up(x))

    class Model(eqx.Module):
        blocks: list

        def __call__(self, x):
            for block in self.blocks:
                x = block(x)
            return x

    linear = lambda *sizes: eqx.nn.Linear(*sizes, key=jax.random.key(0))
    made = lambda: Model([Block(linear(64, 512), linear(512, 64)) for _ in range(depth)])
    return lambda model, x: jax.vmap(model)(x), eqx.filter_eval_shape(made)


def report_of(make, depth=2, device="p150", **options):
    fn, weights = make(depth)
    return ts.profile(ts.offload(fn, **options), device)(weights, X)


@pytest.mark.both_jax
@pytest.mark.parametrize("make", [in_linen, in_nnx, in_equinox])
def test_scopes_are_attribute_paths_that_a_policy_takes(make):
    policy = ts.Policy(overrides={"Model/blocks_1/down": ts.Policy(math_fidelity="LoFi")})
    ops = [op for op in report_of(make, policy=policy).ops if op.name == "matmul"]
    wanted = [f"Model/blocks_{i}/{name}" for i in range(2) for name in ("up", "down")]
    assert [op.scope.replace("/own", "") for op in ops] == wanted
    assert ["LoFi" in str(op.config) for op in ops] == [False, False, False, True]


@pytest.mark.parametrize(("make", "pattern"), [(in_nnx, "own"), (in_equinox, "eqx.nn.Linear")])
def test_a_pattern_may_leave_the_attributes_out(make, pattern):
    policy = ts.Policy(overrides={pattern: ts.Policy(math_fidelity="LoFi")})
    assert "LoFi" in str(report_of(make, policy=policy).ops[0].config)


def test_a_backward_pass_and_a_merged_model_have_scopes():
    structure, state = nnx.split(in_nnx(1)[1])
    loss = ts.offload(lambda state, x: nnx.merge(structure, state)(x).sum())
    ops = ts.profile(jax.grad(loss))(state, X).ops
    assert sum(op.scope == "Model/blocks_0/down" and op.name == "matmul" for op in ops) == 2


def test_classes_are_as_they_were_after_threads_and_errors():
    before = vars(nnx.Linear)["__call__"]

    def scopes(_):
        with jax.numpy_rank_promotion("allow"), jax.enable_x64(False):
            return set(report_of(in_nnx, 1).by_scope())

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert all("Model/blocks_0/down" in each for each in pool.map(scopes, range(2)))
    with pytest.raises(ZeroDivisionError):
        ts.profile(lambda: 1 / 0)()
    assert vars(nnx.Linear)["__call__"] is before


def test_a_trace_gives_no_scopes_to_other_threads_and_undoes_no_one_elses_change():
    class Negated(nnx.Module):
        def __call__(self, x):
            return -x

    def scope_of_a_call():
        (eqn,) = jax.make_jaxpr(lambda x: Negated()(x))(X).eqns
        return str(eqn.source_info.name_stack)

    scopes, replacement = [], lambda self, x: x

    def fn():
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            scopes.extend([scope_of_a_call(), pool.submit(scope_of_a_call).result()])
        Negated.__call__ = replacement

    ts.profile(fn)()
    assert "Negated" in scopes[0] and not scopes[1]
    assert vars(Negated)["__call__"] is replacement


def test_24_layers_fit_on_a_screen_and_lead_with_the_answer():
    report = report_of(in_linen, 24)
    lines, total = str(report).splitlines(), sum(op.cycles for op in report.ops)
    assert len(lines) <= 30 and max(map(len, lines)) <= 100
    assert f"{report.cycles:,} cycles" in lines[0] and lines[1].startswith("It fits")
    calibrated = sum(op.cycles for op in report.ops if op.basis == "calibrated")
    assert lines[2].startswith(f"Calibrated: {calibrated / total:.0%}")
    largest = max(report.ops, key=lambda op: op.cycles)
    share, where = 24 * largest.cycles / total, largest.scope.rpartition("/")[2]
    assert re.match(
        rf" *{share:.0%} +matmul \S+ +blocks_{{0..23}}/{where} +{largest.bound}", lines[6]
    )


def test_only_layers_that_are_alike_are_folded():
    model = nn.Sequential([nn.Dense(width) for width in (512, 64, 512, 64, 512, 64, 32)])
    weights = jax.eval_shape(model.init, jax.random.key(0), X)
    printed = str(ts.profile(ts.offload(model.apply))(weights, X))
    assert set(re.findall(r"layers_\S+", printed)) == {
        "layers_{0,2..4}",
        "layers_{1,3..5}",
        "layers_6",
    }


def test_a_layer_that_repeats_its_matmul_is_not_folded():
    def model(x):
        for layer, repeats in enumerate((1, 1, 1, 3)):
            with jax.named_scope(f"layer_{layer}"):
                for _ in range(repeats):
                    x = x @ x
        return x

    assert "layer_{0..2}" in str(ts.profile(ts.offload(model))(X))


def test_a_difference_adds_up_and_names_what_changed():
    first, second = report_of(in_linen, device="n150"), report_of(in_linen, max_cores=2)
    difference = first.diff(second)
    assert difference.speedup == first.seconds / second.seconds
    kernels = [sum(op.cycles for op in x.ops) / x.device.clock_hz for x in (first, second)]
    assert sum(difference.by_kernel().values()) == pytest.approx(kernels[1] - kernels[0])
    assert f"{difference.speedup:.2f}x faster" in str(difference)
    assert f"{difference.speedup:.2f}x slower" in str(second.diff(first))
    assert "-> 2 tiles" in str(difference)
    stored = ts.Report.from_json(first.to_json())
    assert "No kernel changed" in first.diff(stored)._repr_html_()
    with pytest.raises(ts.TessellaError, match="takes a Report"):
        first.diff(first.cycles)


def test_a_page_of_a_report_with_no_kernels(tmp_path):
    ts.profile(jax.numpy.sin)(X).save_html(tmp_path / "page.html")
    assert "No kernels." in (tmp_path / "page.html").read_text()


def test_help_opens_with_a_short_signature():
    functions = list(filter(inspect.isfunction, (getattr(ts, name) for name in ts.__all__)))
    assert not [each for each in functions if "jax.Array" in str(inspect.signature(each))]
    assert max(len(str(inspect.signature(each))) for each in functions) < 400
