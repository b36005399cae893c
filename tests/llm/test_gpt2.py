import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import tessella as ts
from tessella import llm

from support import FAMILIES, normal, require_distilgpt2

PROMPT = "The capital of France is Paris, and the capital of Germany is"


@pytest.fixture(scope="module")
def distilgpt2():
    require_distilgpt2()
    return llm.load_gpt2(), jnp.array(llm.load_tokenizer().encode(PROMPT))


def test_tokenizer_round_trip(distilgpt2):
    assert llm.load_tokenizer().decode(distilgpt2[1]) == PROMPT


@functools.partial(jax.jit, static_argnums=2)
def logits_and_gradients(model, tokens, ops):
    def loss(model):
        logits = model(tokens, ops=ops)
        likelihoods = jax.nn.log_softmax(logits)[np.arange(len(tokens) - 1), tokens[1:]]
        return -likelihoods.mean(), logits

    gradients, logits = jax.grad(loss, has_aux=True)(model)
    return logits, gradients


@pytest.mark.parametrize("device", FAMILIES)
def test_distilgpt2_matches_the_reference(distilgpt2, device):
    wanted_logits, wanted_gradients = logits_and_gradients(*distilgpt2, ts.reference)
    with ts.default_device(device):
        logits, gradients = logits_and_gradients(*distilgpt2, ts)
        report = ts.profile(llm.GPT2.__call__)(*distilgpt2)
    np.testing.assert_allclose(logits, wanted_logits, rtol=0, atol=1e-3)
    for name, wanted in wanted_gradients.weights.items():
        error = jnp.linalg.norm(gradients.weights[name] - wanted) / jnp.linalg.norm(wanted)
        assert error < 1e-3, name
    assert [op.name for op in report.ops] == ["layer_norm"] + ["residual_layer_norm"] * 12

    # The five likeliest next tokens by transformers 5.27.1 on PyTorch; the first is " Berlin".
    values, ids = jax.lax.top_k(logits[-1], 5)
    assert ids.tolist() == [11307, 31970, 262, 6342, 22418]
    np.testing.assert_allclose(
        values, [-58.0155, -58.7657, -59.2995, -59.6661, -60.2413], atol=1e-3
    )


@pytest.fixture
def folder(tmp_path):
    sizes = {
        "attn.c_attn": (8, 24),
        "attn.c_proj": (8, 8),
        "mlp.c_fc": (8, 32),
        "mlp.c_proj": (32, 8),
    }
    sizes = {f"h.0.{name}": size for name, size in (sizes | {"ln_1": (8,), "ln_2": (8,)}).items()}
    weights = {"wte.weight": normal(11, 8), "wpe.weight": normal(6, 8, seed=1)}
    for name, size in (sizes | {"ln_f": (8,)}).items():
        weights |= {f"{name}.weight": normal(*size), f"{name}.bias": normal(size[-1])}
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"n_layer": 1, "n_head": 2}))
    return tmp_path


def test_is_causal_and_takes_batches(folder):
    first, second = llm.load_gpt2(folder)([[1, 2, 3], [1, 2, 9]])
    np.testing.assert_allclose(first[:2], second[:2], atol=1e-5)
    assert np.abs(first[2] - second[2]).max() > 0.01


@pytest.mark.parametrize("tokens", [[11], [-1], [0.5], [0] * 7, 3])
def test_bad_tokens(folder, tokens):
    with pytest.raises(ValueError, match="ids"):
        llm.load_gpt2(folder)(tokens)


@pytest.mark.parametrize("unknown", [11, -1])
def test_an_unknown_token_under_jit_gives_nan(folder, unknown):
    assert np.isnan(jax.jit(llm.GPT2.__call__)(llm.load_gpt2(folder), jnp.array([unknown]))).all()


@pytest.mark.parametrize(
    ("config", "message"), [({"model_type": "llama"}, "llama"), ({"n_layer": 2}, "h.1.ln_1")]
)
def test_bad_checkpoint(folder, config, message):
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ts.TessellaError, match=message):
        llm.load_gpt2(folder)
