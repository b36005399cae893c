"""The table's rules give what torch's own ops give, on odd arguments."""

import math

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tessella as ts

from torch_models import Calling, as_numpy, assert_imports, assert_same

pytestmark = [pytest.mark.torch, pytest.mark.unoptimised]


def floats(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def integers(*shape, low=-9, high=9):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(sum(shape)))


def check(function, *inputs, tolerance=1e-5):
    assert_imports(Calling(function), *inputs, tolerance=tolerance)


def test_division_rounds_as_it_is_told():
    def divisions(a, b, x, y):
        pairs = (a, b), (x, y), (a, -4), (x, 0.3), (a, 2.5), (x, b), (x, 0.0)
        modes = [
            torch.div(*each, rounding_mode=m) for each in pairs for m in (None, "trunc", "floor")
        ]
        return (
            modes,
            [(p % q, torch.fmod(p, q), p // q) for p, q in pairs[:6]],
            7 // b,
            7 / b,
            7 % b,
        )

    check(divisions, integers(4, 5), torch.tensor([-4, -1, 2, 3, 7]), floats(4, 5) * 5, floats(5))


def test_types_are_promoted_as_in_torch():
    def mixed(i, x, half, byte, flag, one):
        return [
            *(i * 0.5, i + flag, flag + flag, flag * 2.5, i / 2, i**2, 2 ** i.abs(), i**0.5),
            *(half * one, half + x, half * i, byte + i, byte + 200, byte * byte, byte - one),
            *(i > 0.5, i == x, byte > 100, half == 0.1, half < one, i >= one, flag == 1),
            *(torch.where(flag, i, 0.5), torch.where(flag, half, one), torch.cat([i, x])),
            *(i.sigmoid(), i.sqrt(), flag.sum(), byte.sum(), byte.cumsum(0), i.clamp(-0.5, 2.5)),
            *(x.long(), x.bool(), ~flag, ~i, i & 6, flag & True, i >> 1, torch.sub(i, x, alpha=2)),
            *(torch.maximum(i, x), i.clamp(max=2**62), x.masked_fill(flag, one), 1 - half),
        ]

    half, byte = floats(6, dtype=torch.float16), integers(6, low=0, high=256).byte()
    half[0] = 0.1
    inputs = integers(6), floats(6) * 3, half, byte, floats(6) > 0, torch.tensor(1.5)
    check(mixed, *inputs, tolerance=1e-3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_sixteen_bit_floats_overflow_only_where_torchs_do(dtype):
    def wide(x, large, scale):
        rows = large[None, None]
        return [
            *(large * 1e-8 * 1e3, x / 1e3 * 7e4, large / 1e5, large * scale, large.abs() ** 0.3),
            *(F.layer_norm(large, [4096]), F.rms_norm(large, [4096]), F.group_norm(rows[0], 1)),
            *(
                large.mean(-1),
                large.std(-1),
                x.abs().cumsum(-1),
                F.avg_pool2d(rows.abs(), (2, 512)),
            ),
            *(x.abs() @ x.abs().T, large.softmax(-1), F.rms_norm(x / 100, [4096]), F.gelu(large)),
            *(F.scaled_dot_product_attention(rows, rows, rows), F.normalize(x), F.silu(large)),
            *(F.conv1d(x.abs()[:1], x.abs()[:, None]), F.gelu(large, approximate="tanh")),
        ]

    x, tolerance = floats(2, 4096, dtype=dtype), 2 * torch.finfo(dtype).eps
    check(wide, x, x * 1000, torch.tensor(1e-8 * 777), tolerance=tolerance)


def test_activations():
    def activations(x):
        plain = F.relu, F.relu6, F.gelu, F.silu, F.mish, F.elu, F.selu, F.celu, F.softplus, F.glu
        more = F.hardswish, F.hardsigmoid, F.leaky_relu, F.logsigmoid, F.softsign, F.hardshrink
        return [
            *(each(x) for each in (*plain, *more, torch.erf, torch.sign, torch.round, torch.frac)),
            *(F.gelu(x, approximate="tanh"), F.softplus(x, 2, 1), F.elu(x, 0.3), F.celu(x, 2.0)),
            *(F.prelu(x, x[0]), x.round(decimals=1), x.clamp(1, -1), x**3, x**-2.0, x.abs() ** x),
        ]

    check(activations, torch.tensor([[-30, -2.5, -0.5, 0.25], [0.5, 1.5, 4.44, 30]]))


def test_reductions_on_negative_several_and_no_axes():
    def reductions(x, one):
        plain = torch.sum, torch.mean, torch.amax, torch.var, torch.std, torch.logsumexp
        return [
            *(f(x, dim, keepdim=k) for f in plain for dim, k in ((-1, True), ((0, -2), False))),
            *(x.sum([]), x.prod(-2), x.max(), x.argmin(), x.argmax(-2, True), one.sum(-1)),
            *(tuple(x.max(-3)), tuple(x.min(1, True)), tuple(x.sort(-2, True)), x.argsort(0)),
            *(tuple(x.topk(2, 1)), tuple(x.topk(2, -1, False)), x.cumsum(-2), x.cumprod(0)),
            *((x > 1).any(-1), (x > -1).all((0, 2)), x.var(1, correction=0), x.norm(3, -1)),
            *(x.softmax(0), x.log_softmax(-2), one.softmax(0), torch.var_mean(x, -1, correction=2)),
            *(torch.bucketize(x, x[0, 0].sort()[0]), torch.histc(x, 4, -1, 1), x.diff(dim=1)),
        ]

    check(reductions, floats(3, 4, 5), torch.tensor(2.0))


def test_views_and_pads():
    def views(x):
        return [
            *(
                x[:, -3:],
                x[..., 1:100:2],
                x[:, 3:1],
                x[-1, :, -2],
                x[:, -100:2],
                x.narrow(-1, -2, 2),
            ),
            *(x.permute(-1, 0, -2), x.transpose(-1, 0).flatten(1), x.unflatten(-2, (2, -1)), x.mT),
            *(x[:1].expand(2, -1, -1, -1), x.repeat(2, 1, 2, 1), x.squeeze(1), x.movedim(0, -1)),
            *(x.split(3, -1), x.chunk(3, 1), x.unbind(-3), x.flip(-1, 0), x.roll((1, -7), (0, -1))),
            *(x.roll(4), x.tril(-1), x.triu(2), x.diagonal(1, -1, 0), x.unfold(-1, 3, 2)),
            *(
                torch.stack([x, x], -2),
                torch.cat([torch.empty(0), x], -2),
                x.repeat_interleave(2, 1),
            ),
            *(F.pad(x, (2, -1, 0, 1), value=-math.inf), F.pixel_unshuffle(x[:, :, :4], 2)),
            *(F.pad(x, (2, 1, 1, 0), mode) for mode in ("reflect", "replicate", "circular")),
            *(x.mT.as_strided((3, 2), (7, 2), 4), x[1:].as_strided((4,), (3,)), F.unfold(x, 2)),
        ]

    check(views, floats(3, 4, 5))


def test_gathers_and_scatters():
    def indexed(x, i, mask):
        rows, places = torch.arange(3), i[None, None].expand(2, 3, 2) % 4
        return [
            *(x[i], x[:, i, i], x[i, :, i], x[..., i[:, None]], x[[2, 0]], x[rows, rows]),
            *(x[rows[:, None], torch.arange(1, 4)], x[rows, torch.arange(4)[:, None]]),
            *(x[rows[:, None], :, torch.arange(5)], x[rows - 1], x.index_select(-1, rows + 1)),
            *(x.gather(-1, places), x.scatter(-1, places, 7), x.scatter_add(1, places, x)),
            *(x.scatter_reduce(1, places, x, r, include_self=False) for r in ("amax", "mean")),
            *(x.index_put((i % 1,), x[0], True), x.index_add(-1, i % 5, x[..., :2], alpha=2)),
            *(x.masked_scatter(mask[..., None], x), x.index_put((mask,), x[0, 0])),
            *(F.embedding(i % 3, x[0]), F.one_hot(i % 3, 4), x.select_scatter(x[:, 0], -2, -1)),
        ]

    check(indexed, floats(3, 4, 5), torch.tensor([-1, 2]), floats(3, 4) > 0)


def test_updates_in_place_reach_every_view():
    def updated(x, mask):
        y = x * 2
        row, before, turned = y[1], y.clone(), y.T
        y[:, 1::2] += 1
        row.mul_(-3)
        turned[0] = x[:, 2]
        y.view(-1)[-2:].zero_()
        y[mask] = 5
        y[[0, 2], [3, 1]] = torch.tensor([8.0, 9.0])
        y.diagonal().add_(0.5)
        for part in y.chunk(2, 1):
            part.sub_(part.mean())
        counts = torch.zeros(3, 4, dtype=torch.int64)
        counts[:, :2] = x[:, :2] * 4
        return y, row, before, turned, counts, F.relu(x, inplace=True), x + 1

    check(updated, floats(3, 4), floats(3, 4) > 0.5)


def test_products():
    def products(a, b, v):
        spoiled = torch.full((3, 3), math.nan)
        return [
            *(a @ b.mT, a[:, :1] @ b.mT, a @ v, v @ b.mT, v @ v, a @ b[0, 0].T, F.linear(a, v)),
            *(torch.addmm(spoiled, a[0, 0], a[0, 1].T, beta=0, alpha=2), torch.cdist(a, b, 1)),
            *(torch.baddbmm(v[0], a[0], b[0].mT, beta=0.5), torch.einsum("...ij,...kj->ik", a, b)),
            *(torch.einsum("abij, abkj", a, b), torch.einsum("abij,abij->ia", a, a[:1])),
            *(F.bilinear(v, v, a.reshape(3, 4, 4)), torch.outer(v, v)),
        ]

    check(products, floats(2, 2, 3, 4), floats(2, 2, 5, 4), floats(4))


def test_norms():
    def norms(x, w):
        mean, variance, gamma = w[0, :4], w[1, :4].abs(), w[2, :4]
        return [
            *(F.layer_norm(x, (3, 5), w, w + 1, 0.1), F.layer_norm(x, (5,), None, w[0])),
            *(F.rms_norm(x, (3, 5), w), F.group_norm(x, 2, gamma), F.group_norm(x[..., 0, 0], 1)),
            *(F.batch_norm(x, mean, variance, gamma, eps=0.5), F.instance_norm(x, bias=gamma)),
            *(F.batch_norm(x, None, None, training=True), F.local_response_norm(x, 3)),
        ]

    check(norms, floats(2, 4, 3, 5) + 3, floats(3, 5))


@pytest.mark.filterwarnings("ignore:Using padding=.same.")
def test_convolutions():
    def convolutions(x, k, b):
        return [
            F.conv2d(x, k, b, (2, 1), (0, 3), (1, 2), 2),
            F.conv2d(x[0], k, padding="same", groups=2),
            F.conv1d(x[..., 0], k[..., 0], b, 3, 1, groups=2),
            F.conv3d(x[:, :2, None], k[:, :, None], b, 2, 1),
            F.conv_transpose2d(x, k, b, (3, 2), (2, 0), (1, 1), 2, (1, 2)),
            F.conv_transpose1d(x[..., 0], k[..., 0], stride=2, padding=3),
        ]

    check(convolutions, floats(2, 4, 7, 8), floats(4, 2, 2, 3), floats(4))


def test_pools_with_ceil_mode():
    def pools(x):
        windows = [((3, 2), 2, 1), (2, 3, 0), (2, 2, 1), (3, None, 0)]
        return [
            *(F.max_pool2d(x, *each, ceil_mode=True) for each in windows),
            *(F.avg_pool2d(x, *each, True, counts) for each in windows for counts in (True, False)),
            *(F.max_pool2d(x, 2, 2, 1, 3, True), F.max_pool1d(x[0], 3, 2), F.max_pool3d(x, 2)),
            *(F.avg_pool2d(x[0], 3, 2, 1, divisor_override=5), F.avg_pool1d(x[0], 3, 2, 1, True)),
            *(F.adaptive_avg_pool2d(x, size) for size in (1, (3, 5), (7, 2), (9, None))),
            *(F.adaptive_max_pool2d(x, (3, 3)), F.adaptive_avg_pool1d(x[0], 3)),
            *(F.avg_pool2d(x, 1280, None, pad, True) for pad in (0, 2)),
            *(F.max_pool2d(x, (9, 2), 4, 0, (1, 9), True), F.avg_pool2d(x, (9, 2), 4, 0, True)),
            F.max_pool2d(x, 2, ceil_mode=True, return_indices=True),
        ]

    check(pools, floats(2, 3, 7, 8) - 3)


def test_resizing():
    def resized(x):
        def both(mode, **options):
            targets = {"size": (3, 13)}, {"scale_factor": (1.7, 2)}
            return [F.interpolate(x, mode=mode, **each, **options) for each in targets]

        return [
            *(both("nearest"), both("nearest-exact"), both("area"), both("bilinear")),
            *(both("bicubic", align_corners=True), both("bicubic", antialias=True)),
            F.interpolate(x[0], scale_factor=2.5, mode="linear"),
            F.grid_sample(x, x[:, :, :, :2] / 2, align_corners=False),
        ]

    check(resized, floats(1, 2, 7, 6))


def test_attention_with_rows_that_see_nothing():
    def attentions(q, k, v, sees, bias):
        attend, hidden = F.scaled_dot_product_attention, bias.masked_fill(~sees, -math.inf)
        blind = torch.ones(3, 5, dtype=torch.bool).tril(-1)
        masks = sees, hidden, bias, blind, ~blind, torch.zeros(3, 5).masked_fill(~blind, -math.inf)
        return [
            *(attend(q, k[:, :1], v[:, :1], mask) for mask in masks),
            *(attend(q, k, v, is_causal=True, enable_gqa=True), attend(k, k, v, scale=-2.0)),
            *(attend(k[0, 0], q[0, 0], q[0, 0], is_causal=True), hidden.softmax(-1)),
            attend(q, q, q, torch.zeros(3, 3, dtype=torch.bool)),
        ]

    sees = floats(2, 1, 3, 5) > 0
    sees[0, 0, 1] = False
    inputs = floats(2, 4, 3, 8), floats(2, 2, 5, 8), floats(2, 2, 5, 6), sees, floats(4, 3, 5)
    check(attentions, *inputs)

    fn, weights = ts.from_torch(Calling(attentions), *inputs)
    q, *others = as_numpy(inputs)
    got = jax.jit(jax.grad(lambda q: sum(y.sum() for y in fn(weights, q, *others)[:2])))(q)
    leaf = inputs[0].requires_grad_()
    assert_same(got, torch.autograd.grad(sum(y.sum() for y in attentions(*inputs)[:2]), leaf)[0])


def test_constants_have_torchs_own_values():
    def buckets(x):
        distances = torch.arange(1, 4097)
        steps = (torch.log(distances / 8) / math.log(16) * 8).long()
        return x + steps, torch.linspace(4.3, 1, 50, dtype=torch.int64), -torch.zeros(2)

    fn, weights = assert_imports(Calling(buckets), integers(4096), tolerance=0)
    assert np.signbit(fn(weights, integers(4096))[2]).all()


def test_a_mask_too_large_to_store_is_made_by_jax():
    def masked(x):
        return (x * torch.ones(2100, 2100).tril()).sum(-1)

    fn, weights = assert_imports(Calling(masked), floats(2100))
    traced = jax.make_jaxpr(fn)(weights, np.ones(2100, np.float32))
    assert sum(np.size(each) for each in traced.consts) < 10_000


def test_torchs_own_branches_and_loops():
    def flow(x):
        y = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x * 2, (x,))
        grown = torch.while_loop(lambda y: y.abs().sum() < 50, lambda y: (y * 2,), (y,))
        return grown[0]

    x = floats(4).abs()
    fn, weights = ts.from_torch(Calling(flow), x)
    for given, start in ((x, x.sin()), (-x, -2 * x)):
        doublings = math.ceil(math.log2(50 / start.abs().sum()))
        assert_same(fn(weights, given), start * 2**doublings)
