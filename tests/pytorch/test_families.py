"""Transformers' models give PyTorch's results, and `offload` fuses their norms and attention."""

import hub_models
import jax
import pytest
import torch

import tessella as ts

from support import require_model
from torch_models import FAMILIES, as_numpy, assert_imports, assert_same, inputs_of, launches, tiny

pytestmark = [pytest.mark.torch, pytest.mark.unoptimised]

IN_CI = "Bart Bloom CLIP ConvNext DistilBert GPTNeoX Llama OPT Roberta Swin Wav2Vec2 Dinov2"
SLOW = pytest.mark.slow
ATTENTIONS = "scaled_dot_product_attention", "multi_head_attention_forward", "softmax"


class Calls(torch.overrides.TorchFunctionMode):
    """Counts the attentions and the norms that torch runs, from outside the importer."""

    def __init__(self, module, inputs):
        super().__init__()
        self.attentions = self.norms = 0
        kinds = ("LayerNorm", "RMSNorm", "GroupNorm")
        norms = [each for each in module.modules() if type(each).__name__.endswith(kinds)]
        hooks = [each.register_forward_hook(self._count_norm) for each in norms]
        with self, torch.no_grad():
            module(**inputs)
        for hook in hooks:
            hook.remove()

    def _count_norm(self, *_):
        self.norms += 1

    def __torch_function__(self, function, _, args=(), kwargs=None):
        self.attentions += function.__name__ in ATTENTIONS
        return function(*args, **kwargs or {})


def assert_imports_and_fuses(module, inputs, tolerance, policy=None):
    fn, weights = assert_imports(module, tolerance=tolerance, **inputs)
    report = ts.profile(ts.offload(fn, "n150", policy=policy))(weights, **as_numpy(inputs))
    counts, calls = launches(report), Calls(module, inputs)
    assert report.host_ops == ()
    assert (counts["attention"], counts["softmax"]) == (calls.attentions, 0)
    assert sum(counts[f"{kind}_norm"] for kind in ("layer", "rms", "group")) == calls.norms


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(x, marks=() if x.startswith(tuple(IN_CI.split())) else SLOW)
        for x in FAMILIES
        if "Mixtral" not in x
    ],
)
def test_a_tiny_model_of_each_family(name):
    assert_imports_and_fuses(tiny(name), inputs_of(name), 1e-4)


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", pytest.param("LlamaForCausalLM", marks=SLOW)])
def test_attention_that_is_written_out_is_fused_too(name):
    module = tiny(name, attn_implementation="eager")
    assert_imports_and_fuses(module, inputs_of(name, batch=1), 1e-4, hub_models.POLICY)


@SLOW
def test_a_mixture_of_experts():
    assert_imports(tiny("MixtralForCausalLM"), tolerance=1e-4, **inputs_of("MixtralForCausalLM"))


def test_an_offloaded_models_gradient_is_torchs():
    module, inputs = tiny("BertForMaskedLM"), inputs_of("BertForMaskedLM")
    fn, weights = ts.from_torch(module, **inputs)
    port, name = ts.offload(fn, "p150"), "bert.embeddings.word_embeddings.weight"
    got = jax.jit(jax.grad(lambda w: (port(w, **as_numpy(inputs))["logits"] ** 2).sum()))(weights)
    module(**inputs).logits.square().sum().backward()
    assert_same(got[name], module.get_parameter(name).grad, 1e-3)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if "MiniLM" in x else SLOW) for x in hub_models.PUBLISHED]
)
def test_published_weights(name):
    require_model(name, "config.json", "model.safetensors")
    assert_imports_and_fuses(*hub_models.published(name), 1e-3, hub_models.POLICY)


@SLOW
def test_compare_finds_the_narrow_layer_of_a_real_model():
    require_model(name := "sentence-transformers/all-MiniLM-L6-v2")
    module, inputs = hub_models.published(name)
    fn, weights = ts.from_torch(module, **inputs)
    narrow = {"encoder/layer.3/intermediate/dense": ts.Policy(weights=ts.bfloat4_b)}
    policy = ts.Policy(weights="bfloat16", activations="bfloat16", overrides=narrow)
    found = ts.compare(ts.offload(fn, "n150", policy=policy))(weights, **as_numpy(inputs))
    assert [op.scope for op in found.ops if op.local_pcc < 0.999] == list(narrow)
    assert 0.99 < found.pcc < 0.9995


@pytest.mark.parametrize("optimize", [False, pytest.param(True, marks=SLOW)])
@pytest.mark.parametrize("name", [pytest.param("vit_base", marks=SLOW), "resnet50"])
def test_a_network_costs_what_it_does_in_flax(name, optimize):
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        assert hub_models.against_flax(name, optimize) == pytest.approx(1, rel=0.03)
