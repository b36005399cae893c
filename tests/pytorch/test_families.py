"""Transformers' models give PyTorch's results, and `offload` fuses their norms and attention."""

import jax
import models
import numpy as np
import pytest
import torch
import transformers

import tessella as ts

from support import require_model
from torch_models import FAMILIES, as_numpy, assert_imports, assert_same, inputs_of, launches, tiny

pytestmark = [pytest.mark.torch, pytest.mark.unoptimised]

IN_CI = """Bart BertForMasked Bloom CLIP ConvNext Dinov2 DistilBert GPT2 GPTNeoX Llama OPT ResNet
    Roberta Swin T5 ViT Wav2Vec2 Whisper"""
SLOW = pytest.mark.slow
POLICY = ts.Policy(weights="bfloat8_b", activations="bfloat16", math_fidelity="HiFi2", norm="ttnn")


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
        self.attentions += function.__name__ in ("scaled_dot_product_attention", "softmax")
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


@pytest.mark.parametrize(
    "name", ["T5ForConditionalGeneration", pytest.param("LlamaForCausalLM", marks=SLOW)]
)
def test_attention_that_is_written_out_is_fused_too(name):
    module = tiny(name, attn_implementation="eager")
    assert_imports_and_fuses(module, inputs_of(name, batch=1), 1e-4, POLICY)


def test_a_mixture_of_experts():
    assert_imports(tiny("MixtralForCausalLM"), tolerance=1e-4, **inputs_of("MixtralForCausalLM"))


def test_an_offloaded_models_gradient_is_torchs():
    module, inputs = tiny("BertForMaskedLM"), inputs_of("BertForMaskedLM")
    fn, weights = ts.from_torch(module, **inputs)
    port, name = ts.offload(fn, "p150"), "bert.embeddings.word_embeddings.weight"
    got = jax.jit(jax.grad(lambda w: (port(w, **as_numpy(inputs))["logits"] ** 2).sum()))(weights)
    module(**inputs).logits.square().sum().backward()
    assert_same(got[name], module.get_parameter(name).grad, 1e-3)


def published(name):
    require_model(name, "config.json", "model.safetensors")
    config = transformers.AutoConfig.from_pretrained(name)
    return getattr(transformers, config.architectures[0]).from_pretrained(name).eval()


@pytest.mark.parametrize(
    ("name", "like"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "text"),
        pytest.param("google/vit-base-patch16-224", "image", marks=SLOW),
        pytest.param("microsoft/resnet-50", "image", marks=SLOW),
        pytest.param("openai/whisper-tiny", "sound decoder", marks=SLOW),
        pytest.param("google-t5/t5-small", "text decoder", marks=SLOW),
        pytest.param("openai-community/gpt2", "text", marks=SLOW),
    ],
)
def test_published_weights(name, like):
    torch.manual_seed(0)
    ids, mask = torch.randint(1000, 20_000, (1, 32)), (torch.arange(32) < 27).long()[None]
    kinds = {
        "text": {"input_ids": ids, "attention_mask": mask},
        "decoder": {"decoder_input_ids": ids},
        "image": {"pixel_values": torch.randn(1, 3, 224, 224)},
        "sound": {"input_features": torch.randn(1, 80, 3000)},
    }
    inputs = {key: x for kind in like.split() for key, x in kinds[kind].items()}
    assert_imports_and_fuses(published(name), inputs, 1e-3, POLICY)


@pytest.mark.parametrize("optimize", [False, pytest.param(True, marks=SLOW)])
@pytest.mark.parametrize("name", ["vit_base", "resnet50"])
def test_a_network_costs_what_it_does_in_flax(name, optimize):
    cls = getattr(
        transformers, {"vit_base": "ViT", "resnet50": "ResNet"}[name] + "ForImageClassification"
    )
    with torch.device("meta"):
        module = cls(cls.config_class(num_labels=1000)).eval()
    image = jax.ShapeDtypeStruct((1, 3, 224, 224), np.float32)
    flax, channels_last = models.MODELS[name][0], models.images(1, 224)
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        theirs = flax.apply, jax.eval_shape(flax.init, jax.random.key(0), *channels_last)
        ours, wanted = (
            ts.profile(ts.offload(fn, "n150", policy=POLICY, optimize=optimize))(weights, x).cycles
            for (fn, weights), x in [
                (ts.from_torch(module, image), image),
                (theirs, *channels_last),
            ]
        )
    print(name, optimize, ours, wanted)
    assert ours == pytest.approx(wanted, rel=0.03)
