import json
import pickle

import jax
import jax.numpy as jnp
import pytest
from flax import linen

import tessella as ts
from tessella.cli._policies import read_policy

from support import DATA, assert_close, halved, normal, shaped, unrounded

pytestmark = [pytest.mark.both_jax, pytest.mark.unoptimised]

NARROW = ts.Policy(weights=ts.bfloat8_b, activations=ts.bfloat8_b, math_fidelity="LoFi")
NESTED = ts.Policy(
    weights=jnp.bfloat16,
    approximate=True,
    norm="ttnn",
    overrides={
        "*mlp*": ts.Policy(
            weights=ts.bfloat4_b,
            overrides={"*/down": ts.Policy(math_fidelity="HiFi4", norm="fused")},
        )
    },
)


class Mlp(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dense(256, name="down")(linen.gelu(linen.Dense(512, name="up")(x)))


class Model(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.Dense(256, name="first")(x)
        return x + Mlp(name="mlp")(linen.LayerNorm()(x))


X = shaped(128, 256)
WEIGHTS = jax.eval_shape(Model().init, jax.random.key(0), X)


def ops_under(policy, transform=lambda fn: fn):
    return ts.profile(transform(ts.offload(Model().apply, "n150", policy=policy)))(WEIGHTS, X).ops


def matmuls(ops):
    """Each one's weights and fidelity, by its module."""
    own = ((op.scope.split("/")[-1], op._request) for op in ops if op.name == "matmul")
    return {name: (op.operands[1].dtype, op.math_fidelity) for name, op in own}


def test_a_policy_sets_the_formats_and_the_fidelity():
    ops = ops_under(NARROW)
    assert set(matmuls(ops).values()) == {("bfloat8_b", "LoFi")}
    assert [op._request.results[-1].dtype for op in ops] == ["bfloat8_b"] * 5
    assert sum(op.cycles for op in ops) < 0.8 * sum(op.cycles for op in ops_under(None))


def test_none_is_ttnns_default():
    assert set(matmuls(ops_under(ts.Policy())).values()) == {("float32", "HiFi4")}
    narrow = ts.Policy(weights=jnp.bfloat16, activations=jnp.bfloat16)
    assert set(matmuls(ops_under(narrow)).values()) == {("bfloat16", "HiFi2")}


def test_an_override_inherits_what_it_leaves_out():
    ops = ops_under(NESTED)
    assert matmuls(ops) == {
        "first": ("bfloat16", "HiFi2"),
        "up": ("bfloat4_b", "HiFi2"),
        "down": ("bfloat4_b", "HiFi4"),
    }
    assert [op.strategy for op in ops if "norm" in op.name] == ["ttnn"]
    exact = ts.Policy(weights=ts.bfloat4_b)
    up = lambda ops: next(op.cycles for op in ops if op.scope.endswith("up"))
    assert up(ops) < up(ops_under(exact))


def test_overrides_hold_in_a_scan_under_grad_and_in_an_export():
    def fn(w, x):
        def layer(x, w):
            with jax.named_scope("mlp"):
                return jnp.tanh(x @ w), None

        return jax.lax.scan(layer, x @ w["first"], w["layers"])[0].sum()

    policy = ts.Policy(math_fidelity="HiFi3", overrides={"mlp": ts.Policy(math_fidelity="LoFi")})
    args = {"first": normal(32, 32), "layers": normal(2, 32, 32) / 8}, normal(32, 32)
    step = jax.jit(jax.grad(ts.offload(fn, policy=policy)))
    assert_close(unrounded(step, *args), jax.grad(fn)(*args))
    exported = jax.export.deserialize(jax.export.export(step)(*args).serialize())
    for each in (step, exported.call):
        found = [
            op._request.math_fidelity for op in ts.profile(each)(*args).ops if op.name == "matmul"
        ]
        assert (found.count("HiFi3"), found.count("LoFi")) == (2, 6)


def test_it_is_frozen_hashable_and_stored_whole():
    assert NESTED == ts.Policy.from_json(NESTED.to_json()) == pickle.loads(pickle.dumps(NESTED))
    for version in (1, 2):
        assert ts.Policy.from_json((DATA / f"policy_format_{version}.json").read_text()) == NESTED
    assert len({NESTED, NARROW, ts.Policy(), ts.Policy(norm="fused"), ts.Policy(weights=None)}) == 3
    assert ts.Policy(weights="bfloat16", math_fidelity="lofi") == ts.Policy(
        weights=jnp.bfloat16, math_fidelity="LoFi"
    )
    with pytest.raises((AttributeError, TypeError)):
        NESTED.overrides["*"] = NARROW


def test_only_an_override_that_names_a_norm_imposes_one():
    silent, fused = (
        ts.Policy(norm="ttnn", overrides={"*": ts.Policy(norm=norm)}) for norm in (None, "fused")
    )
    assert silent != fused and ts.Policy.from_json(fused.to_json()) == fused
    is_ttnns = lambda policy: [
        op.strategy == "ttnn" for op in ops_under(policy) if "norm" in op.name
    ]
    assert (is_ttnns(silent), is_ttnns(fused), is_ttnns(ts.Policy())) == ([True], [False], [False])


def test_offload_without_options_is_hifi4_with_narrow_sums():
    def config(**options):
        (op,) = ts.profile(ts.offload(lambda x: x @ x, "n150", **options))(shaped(64, 64)).ops
        return op.config

    named = config(math_fidelity="HiFi4", fp32_accumulate=False)
    assert config() == config(math_fidelity=None, fp32_accumulate=None) == named
    assert config(values="chip") == config(values="chip", fp32_accumulate=True) != named


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ts.Policy(weights="int4"), "weights='int4' is not a format"),
        (lambda: ts.Policy(math_fidelity="HiFi5"), "unknown math_fidelity"),
        (lambda: ts.Policy(norm="torch"), "unknown norm"),
        (lambda: ts.Policy(overrides={"*": ts.bfloat4_b}), "does not map patterns to policies"),
        (
            lambda: ts.Policy.from_json('{"format": "tessella.policy", "version": 1, "colour": 1}'),
            "damaged",
        ),
        (lambda: ts.offload(jnp.exp, policy="LoFi"), "is not a Policy"),
        (
            lambda: ts.offload(jnp.exp, policy=NARROW, math_fidelity="HiFi4"),
            "replaces math_fidelity",
        ),
        (
            lambda: ts.offload(jnp.exp, policy=NARROW, fp32_accumulate=True),
            "replaces math_fidelity",
        ),
        (lambda: ts.offload(jnp.exp, values="ttsim"), "unknown values 'ttsim'.*chip"),
        (
            lambda: ts.offload(jnp.exp, "bow", policy=ts.Policy(packer_l1_acc=True))(normal(4)),
            "IPU",
        ),
        (lambda: ts.offload(jnp.exp, "bow", policy=NARROW)(normal(4)), "not supported on bow"),
        (lambda: ts.offload(jnp.exp, "bow", policy=ts.Policy(norm="ttnn"))(normal(4)), "is an IPU"),
        (lambda: ts.offload(jnp.exp, weight_argnums=1)(normal(4)), "has 1 positional"),
        (
            lambda: ops_under(ts.Policy(overrides={"*MLP*": NARROW})),
            r"'\*MLP\*' matches no scope.*Model/first",
        ),
    ],
)
def test_a_bad_policy_is_named(call, message):
    with pytest.raises(ts.TessellaError, match=message):
        call()


def test_a_pattern_reaches_into_a_function_with_its_own_derivative():
    @jax.custom_vjp
    def layer(x):
        with jax.named_scope("mlp"):
            return x @ x.T

    layer.defvjp(lambda x: (layer(x), x), lambda x, dy: (dy @ x,))
    policy = ts.Policy(overrides={"mlp": ts.Policy(math_fidelity="LoFi")})
    _, op = ts.profile(ts.offload(layer, "p150", policy=policy), "p150")(X).ops
    assert "LoFi" in op.config["compute_kernel_config"]


def test_a_scope_may_hold_a_collective():
    def total(x):
        with jax.named_scope("sum"):
            return jax.lax.psum(jnp.tanh(x), "chips")

    spec, x = jax.sharding.PartitionSpec, normal(4, 8)
    mesh = jax.make_mesh((2,), ("chips",), (jax.sharding.AxisType.Auto,))
    mapped = jax.shard_map(total, mesh=mesh, in_specs=spec("chips"), out_specs=spec())
    policy = ts.Policy(overrides={"sum": ts.Policy(math_fidelity="LoFi")})
    assert_close(ts.offload(mapped, "p150", policy=policy)(x), jax.jit(mapped)(x))


OVERLAPPING = halved(
    fp32_accumulate=False,
    overrides={"mlp*": ts.Policy(weights="bfloat4_b"), "*'up\"": ts.Policy(weights="bfloat8_b")},
)


def test_a_policy_is_the_same_once_it_is_printed_or_its_keys_are_sorted():
    assert read_policy(repr(OVERLAPPING)) == OVERLAPPING
    resaved = json.dumps(json.loads(OVERLAPPING.to_json()), sort_keys=True, indent=2)
    assert ts.Policy.from_json(resaved) == OVERLAPPING


def test_sorted_keys_are_refused_if_they_lost_an_order_that_counts():
    def resaved(overrides):
        stored = {"format": "tessella.policy", "version": 1, "overrides": overrides}
        return json.dumps(stored, sort_keys=True)

    narrow, wide = {"weights": "bfloat4_b"}, {"weights": "bfloat16"}
    assert len(ts.Policy.from_json(resaved({"up": narrow, "down": wide})).overrides) == 2
    with pytest.raises(ts.TessellaError, match=r"sorted, so which of '\*up' and 'mlp\*' wins"):
        ts.Policy.from_json(resaved({"mlp*": narrow, "*up": wide}))


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        (",\n}", "remove the last comma of line 3"),
        ('\n"weights": 1}', "line 4 is not"),
        (".0}", "is 2.0; write a whole"),
    ],
)
def test_a_mistake_in_a_policys_file_is_given_its_line(ending, message):
    with pytest.raises(ts.TessellaError, match=message):
        ts.Policy.from_json(f'{{\n"format": "tessella.policy",\n"version": 2{ending}'.encode())


@pytest.mark.parametrize("text", ["Policy(weights=", "Policy(1)", "Policy(weights=exit())"])
def test_a_printed_policy_is_never_run(text):
    with pytest.raises(ts.TessellaError):
        read_policy(text)
