"""`report.plan`: what it lists, and what its verifier refuses."""

import copy
import dataclasses
import functools
import pickle

import jax
import jax.numpy as jnp
import pytest
import spellings
from jax import lax

import tessella as ts
from tessella.compiler.plan._ir import Free, Launch
from tessella.compiler.plan._verifying import MalformedPlanError, verify
from tessella.core._tensor import interleaved_l1

from plans import plan_of
from support import shaped

pytestmark = pytest.mark.unoptimised

half = functools.partial(shaped, dtype="bfloat16")
SQUARE, HEADS, IMAGE = half(256, 256), half(1, 64, 2, 64), half(1, 32, 16, 16)
ROW, IDS, MASK = half(1, 256), shaped(64, dtype="int32"), shaped(1, 1, 64, 64, dtype=bool)
attend = jax.nn.dot_product_attention


def padded(padding):
    return lambda x, w: lax.conv(x, w, (1, 1), [padding] * 2)


def standardised(eps):
    return lambda x: jax.nn.standardize(x.reshape(1, 4, 8, 256), (2, 3), epsilon=eps)


def turned(sign):
    def fn(x, cos, sin):
        first, second = jnp.split(x, 2, -1)
        return x * cos + jnp.concatenate([-sign * second, sign * first], -1) * sin

    return fn


PAIRS = {
    "offsets": (lambda x: x[:128], lambda x: x[128:], SQUARE),
    "axes of a flip": (lambda x: x[::-1], lambda x: x[:, ::-1], SQUARE),
    "exp and sinh": (jnp.exp, jnp.sinh, SQUARE),
    "arcsin and arctan": (jnp.arcsin, jnp.arctan, SQUARE),
    "comparisons": (jnp.greater, jnp.less, SQUARE, SQUARE),
    "sum and mean": (lambda x: x.sum(1), lambda x: x.mean(1), SQUARE),
    "sum and max": (lambda x: x.sum(1), lambda x: x.max(1), SQUARE),
    "mean and max": (lambda x: x.mean(1), lambda x: x.max(1), SQUARE),
    "axes of a sum": (lambda x: x.sum(0), lambda x: x.sum(1), SQUARE),
    "argmax and argmin": (lambda x: x.argmax(1), lambda x: x.argmin(1), SQUARE),
    "scalars": (lambda x: x * 2, lambda x: x * 3, SQUARE),
    "close scalars": (lambda x: x * 0.1, lambda x: x * 0.1000001, shaped(64, 64)),
    "attention's scale": (attend, functools.partial(attend, scale=0.5), *[HEADS] * 3),
    "a mask and its opposite": (
        lambda q, k, v, m: attend(q, k, v, mask=m),
        lambda q, k, v, m: attend(q, k, v, mask=~m),
        *[HEADS] * 3,
        MASK,
    ),
    "padding": (padded((1, 1)), padded((0, 2)), IMAGE, half(32, 32, 3, 3)),
    "operands": (lambda a, b: jnp.vstack([a, b]), lambda a, b: jnp.vstack([b, a]), *[SQUARE] * 2),
    "transposes": (jnp.matmul, lambda a, b: a.T @ b, SQUARE, SQUARE),
    "broadcasts": (lambda x, r: x + r, lambda x, r: x + r.T, SQUARE, ROW),
    "biases": (lambda x, r: x @ x + r, lambda x, r: x @ x - r, SQUARE, ROW),
    "axes of a softmax": (jax.nn.softmax, functools.partial(jax.nn.softmax, axis=0), SQUARE),
    "a scale before or after a mask": (
        lambda x, y: jax.nn.softmax((x + y) * 2),
        lambda x, y: jax.nn.softmax(x * 2 + y),
        *[SQUARE] * 2,
    ),
    "a mask's axis": (
        lambda x, r: jax.nn.softmax(x + r),
        lambda x, r: jax.nn.softmax(x + r.reshape(-1, 1)),
        SQUARE,
        ROW,
    ),
    "groups": (
        lambda x: jax.nn.standardize(x.reshape(2, 32, 4, 8), (1, 3)).reshape(x.shape),
        lambda x: jax.nn.standardize(x.reshape(2, 32, 8, 4), (1, 2)).reshape(x.shape),
        shaped(2, 32, 32),
    ),
    "fills": (*(functools.partial(jnp.take, axis=0, fill_value=n) for n in (0, 1)), SQUARE, IDS),
    "temperatures": (jax.nn.softmax, lambda x: jax.nn.softmax(x / 2), SQUARE),
    "eps": (jax.nn.standardize, functools.partial(jax.nn.standardize, epsilon=0.1), SQUARE),
    "a GroupNorm's eps": (standardised(1e-5), standardised(0.1), shaped(1, 32, 256)),
    "directions of a scan": (lambda x: x.cumsum(0), lambda x: x.cumsum(1), SQUARE),
    "directions of a turn": (turned(1), turned(-1), SQUARE, ROW, ROW),
    "axes of a lookup": (lambda x, i: x[i].T, lambda x, i: x[:, i], SQUARE, IDS),
}


@pytest.mark.parametrize("name", PAIRS)
def test_two_functions_are_two_plans(name):
    first, second, *args = PAIRS[name]
    assert str(plan_of(first, *args)) != str(plan_of(second, *args))


SPELLINGS = {
    "softmax": (spellings.SOFTMAX, SQUARE),
    "gelu": (spellings.GELU, SQUARE),
    "product": (spellings.PRODUCT, half(64, 256), half(128, 256)),
    "attention": (
        [functools.partial(fn, causal=False, window=None) for fn in spellings.ATTENTION],
        *[HEADS] * 3,
    ),
    "nothing twice": ([jnp.exp, lambda x: jnp.exp(x.T).T, lambda x: jnp.exp(x * 1) + 0], SQUARE),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_one_function_is_one_plan(name):
    functions, *args = SPELLINGS[name]
    plans = [str(plan_of(lambda *xs, fn=fn: fn(*xs).astype("bfloat16"), *args)) for fn in functions]
    assert plans == plans[:1] * len(plans)


def test_an_embedding_has_its_table_and_its_indices():
    plan = plan_of(lambda table, ids: jnp.take(table, ids, axis=0), half(30522, 256), IDS)
    (launch,) = plan.launches()
    assert launch.inputs == plan.arguments
    assert "%0: bfloat16[30522, 256]" in str(plan) and "gather(%0, %1, " in str(plan)


def test_the_work_on_weights_is_in_the_prelude():
    fn = lambda w, x: (x @ w["kernel"].T - w["mean"]) * lax.rsqrt(w["variance"])
    plan = plan_of(fn, {"kernel": SQUARE, "mean": ROW, "variance": ROW}, half(64, 256))
    prelude, body = str(plan).split("prelude:")[1].split("body:")
    assert all(f"host {name}(" in prelude for name in ("transpose", "rsqrt", "fold_scales", "bias"))
    assert "matmul(" in body and "host" not in body


def test_an_image_arrives_row_major():
    plan = plan_of(padded((1, 1)), half(1, 3, 1, 1), half(32, 3, 3, 3))
    assert "%0: bfloat16[1, 3, 1, 1] row-major" in str(plan)


def test_a_report_has_a_plan_only_of_what_it_has_just_offloaded():
    offloaded = ts.offload(lambda x: jnp.sin(x @ x).sum())
    report = ts.profile(offloaded)(SQUARE)
    assert str(report.plan) == str(ts.profile(jax.jit(offloaded))(SQUARE).plan)
    assert str(ts.profile(jax.grad(offloaded))(SQUARE).plan).count("arguments:") == 2
    assert ts.profile(ts.layer_norm)(SQUARE).plan is None
    stored = ts.Report.from_json(report.to_json())
    for other in (stored, pickle.loads(pickle.dumps(report)), copy.deepcopy(report)):
        assert other == report and other.plan is None


def without_first_launch(plan):
    return dataclasses.replace(plan, body=plan.body[1:])


def freed_early(plan):
    first = plan.body[0]
    return dataclasses.replace(plan, body=(first, Free(inputs=first.outputs), *plan.body[1:]))


def never_freed(plan):
    return plan.with_steps(lambda step: [] if isinstance(step, Free) else [step])


def moved(plan):
    return plan.with_arrays({plan.body[0].outputs[0]: {"home": interleaved_l1(plan.device)}})


def narrowed(plan):
    return plan.with_arrays({plan.body[0].outputs[0]: {"narrowed_to": "bfloat8_b"}})


def in_rows(plan):
    return plan.with_arrays({plan.arguments[0]: {"is_tiled": False}})


def all_in_l1(plan):
    made = (y for step in plan.body if isinstance(step, Launch) for y in step.outputs)
    return plan.with_arrays({y: {"home": interleaved_l1(plan.device)} for y in made}).fitted()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without_first_launch, "has not been made"),
        (freed_early, "has been freed"),
        (never_freed, "never freed"),
        (moved, "looks for an array at None"),
        (narrowed, "takes an array for bfloat16, and it is bfloat8_b"),
        (in_rows, "lies otherwise"),
        (all_in_l1, "bytes of a core's L1"),
    ],
)
def test_the_verifier_finds_each_fault(change, message):
    plan = plan_of(lambda x: jnp.sin(x) * jnp.cos(x), half(4096, 4096))
    with pytest.raises(MalformedPlanError, match=message):
        verify(change(plan))
