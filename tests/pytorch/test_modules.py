"""What `from_torch` makes of a module's weights, inputs and results, and what it refuses."""

import collections
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

import tessella as ts

from torch_models import (
    Calling,
    as_numpy,
    assert_imports,
    assert_same,
    inputs_of,
    launches,
    randomised,
    tiny,
)

pytestmark = [pytest.mark.torch, pytest.mark.unoptimised]


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(16, 8, padding_idx=3)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.GELU()) for _ in range(2))
        self.norm, self.head = nn.BatchNorm1d(8), nn.Linear(8, 16, bias=False)
        self.head.weight = self.words.weight
        self.register_buffer("order", torch.randperm(8))
        self.register_buffer("gain", torch.rand(8), persistent=False)
        self.shift = torch.rand(8)

    def forward(self, ids, *, scale=1.0, is_raw=False):
        x = self.words(ids)
        for block in self.blocks:
            x = block(x)
        x = self.norm(x.mT).mT[..., self.order] * self.gain + self.shift
        return x if is_raw else self.head(x) * scale


IDS = torch.tensor([[1, 3, 15, 3], [0, 7, 7, 2]])


def test_the_weights_are_the_state_dicts_floats_with_a_tied_one_once():
    module = randomised(Tied())
    fn, weights = assert_imports(module, IDS, scale=torch.tensor(2.0))
    assert set(module.state_dict()) - set(weights) == {
        "head.weight",
        "order",
        "norm.num_batches_tracked",
    }
    assert_same(weights, {name: module.state_dict()[name] for name in weights}, 0)

    before = as_numpy(module(IDS))
    randomised(module)
    assert_same(fn(weights, IDS), before)
    assert_same(fn(module.state_dict(), IDS), module(IDS))


def test_gradients_are_torchs_through_a_tie_and_a_padding_row():
    module = randomised(Tied())
    fn, weights = ts.from_torch(module, IDS)
    got = jax.jit(jax.grad(lambda weights: jnp.sin(fn(weights, IDS)).sum()))(weights)
    module(IDS).sin().sum().backward()
    wanted = {name: x.grad for name, x in module.named_parameters()}
    assert_same({name: got[name] for name in wanted}, wanted)


def test_what_has_no_gradient_in_torch_has_none_here():
    def partly(x):
        with torch.no_grad():
            scale = x.exp()
        return (x * scale + x.detach() ** 2).sum()

    x = torch.rand(3, requires_grad=True)
    with torch.inference_mode():
        fn, weights = ts.from_torch(Calling(partly), x)
    assert_same(jax.grad(fn, 1)(weights, as_numpy(x)), torch.autograd.grad(partly(x), x)[0])


def test_a_backward_of_the_modules_own_is_refused_and_not_replaced():
    class StraightThrough(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.round())
        backward = staticmethod(lambda _, cotangent: cotangent)

    fn, weights = assert_imports(Calling(lambda x: StraightThrough.apply(x).sum()), torch.rand(3))
    with pytest.raises(ts.UnsupportedError, match="StraightThrough has a backward of its own"):
        jax.grad(fn, 1)(weights, np.ones(3, np.float32))


def test_other_shapes_and_keywords_give_what_the_module_gives():
    module = randomised(Tied())
    fn, weights = ts.from_torch(module, IDS, scale=2.0, is_raw=False)
    assert_same(fn(weights, IDS.T, scale=3), module(IDS.T, scale=3))
    assert_same(fn(weights, ids=IDS, is_raw=True), module(IDS, is_raw=True))
    assert_same(jax.jit(fn)(weights, IDS.numpy(), scale=0.5), module(IDS, scale=0.5))
    assert_same(jax.vmap(fn, (None, 0))(weights, IDS.numpy()[:, None]), module(IDS)[:, None])
    with pytest.raises(ValueError, match=r"is_raw.* is traced.* static_argnames"):
        jax.jit(fn)(weights, IDS.numpy(), is_raw=False)


def test_one_tensor_given_twice_stays_two_inputs_and_a_dict_keeps_its_order():
    module, x = (
        Calling(lambda batch, **more: torch.cat([*batch.values(), *more.values()])),
        torch.ones(2),
    )
    fn, weights = ts.from_torch(module, {"z": x, "a": x}, y=x, b=x)
    z, a, y, b = np.arange(8, dtype=np.float32).reshape(4, 2)
    np.testing.assert_array_equal(jax.jit(fn)(weights, {"z": z, "a": a}, y=y, b=b), np.arange(8))


def test_results_keep_their_structure():
    pair, record = collections.namedtuple("Pair", "a b"), dataclasses.make_dataclass("Record", "c")
    module = Calling(lambda x: [pair(x, None), record(x + 1), {"n": 3, "same": x}])
    fn, weights = ts.from_torch(module, np.float32([1]))
    assert fn(weights, np.float32([5])) == [pair(5, None), {"c": 6}, {"n": 3, "same": 5}]


def test_each_submodule_is_a_scope_that_a_policy_can_name():
    fn, weights = ts.from_torch(Tied().eval(), IDS)
    narrow = {"blocks.1.0": ts.Policy(math_fidelity="LoFi")}
    port = ts.offload(fn, "n150", policy=ts.Policy(activations="bfloat16", overrides=narrow))
    products = [op for op in ts.profile(port)(weights, IDS.numpy()).ops if op.name == "matmul"]
    assert [op.scope for op in products] == ["blocks.0.0", "blocks.1.0", "head"]
    assert ["LoFi" in str(op.config) for op in products] == [False, True, False]


def test_a_module_on_the_meta_device_is_priced_as_a_real_one():
    def cycles(device):
        with torch.device(device):
            module, x = nn.TransformerEncoderLayer(64, 2, 96).eval(), torch.ones(32, 2, 64)
        fn, weights = ts.from_torch(module, x)
        assert {each.device.type for each in module.parameters()} == {device}
        report = ts.profile(ts.offload(fn, "n150"))(weights, jax.ShapeDtypeStruct(x.shape, "f"))
        assert (launches(report)["attention"], launches(report)["layer_norm"]) == (1, 2)
        return report.cycles

    assert cycles("meta") == cycles("cpu")


def test_torchs_own_layers():
    class Layers(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.gru = nn.LSTM(8, 4, bidirectional=True), nn.GRU(8, 8)
            self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
            self.dense = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))

        def forward(self, x, is_padding):
            y = self.dense(self.gru(self.lstm(x)[0])[0])
            return self.attention(y, y, y, is_padding)

    assert_imports(randomised(Layers()), torch.randn(2, 3, 8), torch.eye(2, 3) > 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_sixteen_bit_checkpoint_keeps_its_type_and_its_fusions(dtype):
    module, inputs = tiny("BertForMaskedLM").to(dtype), inputs_of("BertForMaskedLM")
    fn, weights = assert_imports(module, tolerance=4 * torch.finfo(dtype).eps, **inputs)
    assert {f"torch.{x.dtype}" for x in weights.values()} == {str(dtype)}
    card = "n150" if dtype == torch.bfloat16 else "bow"
    counts = launches(ts.profile(ts.offload(fn, card))(weights, **as_numpy(inputs)))
    assert (counts["attention"], counts["layer_norm"], counts["cast"]) == (2, 6, 0)


@pytest.mark.parametrize(
    "function", [lambda i: i + 2**40, lambda i: i * 1_000_003 % 7, lambda i: (i << 20) > 0]
)
def test_integers_past_32_bits_are_refused_or_right(function):
    large = torch.tensor([5, 50_000])
    with jax.enable_x64(False), pytest.raises(ts.UnsupportedError, match="jax_enable_x64"):
        assert_imports(Calling(function), large)
    with jax.enable_x64(True):
        assert_imports(Calling(function), large, tolerance=0)


def test_an_input_past_32_bits_is_refused():
    fn, weights = ts.from_torch(Calling(lambda i: i + 1), IDS)
    with jax.enable_x64(False), pytest.raises(ts.UnsupportedError, match="4294967296"):
        fn(weights, IDS * 2**32)


class Gate(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return x + self.calls.add_(1)


@pytest.mark.parametrize(
    ("part", "message"),
    [
        (Gate(), r"^inner \(Gate\) at test_modules.py:\d+ has control flow .* torch.where"),
        (Calling(lambda x: x[x > 0]), r"^inner \(Calling\).* depends on data"),
        (Calling(torch.linalg.eigvalsh), r"linalg_eigh.* in inner \(Calling\).* no mapping"),
        (Calling(lambda x: x + torch.rand(2)), r"aten.rand.* in inner .* random numbers"),
        (Counter(), "changes inner.calls when it is called"),
        (nn.Linear(3, 3), r"^inner \(Linear\).* RuntimeError.* takes these inputs"),
        (Calling(lambda x: object()), "returns a object"),
    ],
)
def test_what_cannot_be_imported_is_named_in_one_line(part, message, capfd):
    module = nn.Sequential(collections.OrderedDict(inner=part)).eval()
    with pytest.raises(ts.TessellaError, match=message) as caught:
        ts.from_torch(module, torch.ones(2, 2))
    assert len(str(caught.value)) < 400
    assert capfd.readouterr() == ("", "")


def test_training_mode_and_quantised_modules_are_refused():
    module = Tied().eval()
    module.norm.train()
    with pytest.raises(ValueError, match=r"norm of Tied is in training mode; call .eval\(\)"):
        ts.from_torch(module, IDS)
    with pytest.warns((UserWarning, DeprecationWarning)):
        quantised = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(2, 2)))
    with pytest.raises(ts.UnsupportedError, match="0 of Sequential is quantised"):
        ts.from_torch(quantised.eval(), torch.ones(2, 2))


def test_wrong_weights_are_named():
    fn, weights = ts.from_torch(nn.Linear(2, 3).eval(), x := torch.ones(2))
    with pytest.raises(ValueError, match="the weights have no 'weight'"):
        fn(x, x)
    with pytest.raises(ValueError, match=r"'bias' has the shape \(1,\), not \(3,\)"):
        fn(weights | {"bias": np.ones(1)}, x)


@pytest.mark.parametrize(
    "use", [ts.offload, ts.profile, ts.tune, functools.partial(ts.port, folder="x")]
)
def test_a_function_of_tessellas_that_is_given_a_module_names_from_torch(use):
    module = nn.Linear(2, 2)
    for given in (module, module.forward):
        with pytest.raises(ValueError, match=r"Linear is a PyTorch module.*from_torch"):
            use(given)
