"""Tiny random models of Transformers' families, and a comparison of any module with its import."""

import collections

import jax
import numpy as np
import torch
import transformers

import tessella as ts

BERT = {
    "vocab_size": 128,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 96,
    "max_position_embeddings": 64,
}
LLAMA = BERT | {"num_key_value_heads": 1, "pad_token_id": 0}
VIT = {k: v for k, v in BERT.items() if "vocab" not in k and "position" not in k}
VIT |= {"image_size": 32, "patch_size": 8}
GPT = {
    "vocab_size": 128,
    "n_embd": 64,
    "n_layer": 2,
    "n_head": 2,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
T5 = {"vocab_size": 128, "d_model": 64, "d_kv": 32, "d_ff": 96, "num_layers": 1, "num_heads": 2}
T5 |= {"decoder_start_token_id": 0}
BART = {"vocab_size": 128, "d_model": 64} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 96}.items()
}
WHISPER = BART | {"num_mel_bins": 16, "max_source_positions": 32, "decoder_start_token_id": 3}
WHISPER |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
WAV2VEC2 = BERT | {"conv_dim": (32, 32), "conv_stride": (5, 2), "conv_kernel": (10, 3)}
WAV2VEC2 |= {"num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 2}
STAGES = {"hidden_sizes": [32, 64], "depths": [1, 1]}

FAMILIES = {
    "AlbertModel": (BERT | {"embedding_size": 32}, "text"),
    "BartForConditionalGeneration": (BART, "text decoder"),
    "BeitModel": (VIT | {"use_relative_position_bias": True}, "image"),
    "BertForMaskedLM": (BERT, "text"),
    "BloomForCausalLM": ({"vocab_size": 128, "hidden_size": 64, "n_head": 2}, "text"),
    "CLIPModel": (
        {"text_config": BERT | {"bos_token_id": 1, "eos_token_id": 2}, "vision_config": VIT},
        "text image",
    ),
    "ConvNextModel": (STAGES | {"num_stages": 2}, "image"),
    "DebertaV2Model": (BERT | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}, "text"),
    "Dinov2Model": (VIT | {"image_size": 48}, "image"),
    "DistilBertModel": ({"vocab_size": 128, "dim": 64, "n_layers": 2, "n_heads": 2}, "text"),
    "EfficientNetModel": (
        {"width_coefficient": 0.25, "depth_coefficient": 0.1, "hidden_dim": 320},
        "image",
    ),
    "FalconForCausalLM": (BERT, "text"),
    "GPT2LMHeadModel": (GPT, "text"),
    "GPTJForCausalLM": (GPT | {"rotary_dim": 16}, "text"),
    "GPTNeoXForCausalLM": (BERT, "text"),
    "Gemma2ForCausalLM": (LLAMA | {"head_dim": 32, "sliding_window": 8}, "text"),
    "LlamaForCausalLM": (LLAMA, "text"),
    "MPNetModel": (BERT, "text"),
    "MistralForCausalLM": (LLAMA | {"sliding_window": 8}, "text"),
    "MixtralForCausalLM": (LLAMA | {"num_local_experts": 4}, "text"),
    "MobileNetV2Model": ({"depth_multiplier": 0.25}, "image"),
    "ModernBertModel": (BERT | {"pad_token_id": 0, "local_attention": 8}, "text"),
    "OPTForCausalLM": (BERT | {"ffn_dim": 96, "word_embed_proj_dim": 64}, "text"),
    "PhiForCausalLM": (LLAMA, "text"),
    "Qwen3ForCausalLM": (LLAMA | {"head_dim": 32}, "text"),
    "ResNetForImageClassification": (STAGES, "image"),
    "RobertaModel": (BERT, "text"),
    "SegformerForSemanticSegmentation": ({"depths": [1] * 4, "sr_ratios": [4, 2, 1, 1]}, "image"),
    "SiglipVisionModel": (VIT, "image"),
    "SwinModel": (
        {
            "image_size": 32,
            "embed_dim": 32,
            "depths": [2, 1],
            "num_heads": [1, 2],
            "window_size": 4,
        },
        "image",
    ),
    "T5ForConditionalGeneration": (T5, "text decoder"),
    "ViTForImageClassification": (VIT, "image"),
    "Wav2Vec2ForCTC": (WAV2VEC2, "sound"),
    "WhisperForConditionalGeneration": (WHISPER, "spectrum decoder"),
}
"""Each class's config, and the kinds of input that it takes."""


def randomised(module):
    """Fresh norms scale by 1 and fresh biases add 0, which would hide a mistake in either."""
    with torch.no_grad():
        for name, tensor in module.state_dict().items():
            if tensor.is_floating_point() and tensor.ndim > 1:
                tensor.normal_(0, tensor[0].numel() ** -0.5)
            elif tensor.is_floating_point():
                tensor.uniform_(0.5, 1.5).sub_(int("bias" in name or "mean" in name))
    return module.eval()


def tiny(name, **changes):
    torch.manual_seed(0)
    cls = getattr(transformers, name)
    return randomised(cls(cls.config_class(**FAMILIES[name][0] | changes)))


def inputs_of(name, batch=2, tokens=32):
    """The last sentence is padded."""
    ids, mask = torch.randint(3, 128, (batch, tokens)), torch.ones(batch, tokens, dtype=torch.int64)
    mask[-1, -5:] = 0
    kinds = {
        "text": {"input_ids": ids, "attention_mask": mask},
        "decoder": {"decoder_input_ids": ids.flip(1)},
        "image": {"pixel_values": torch.randn(batch, 3, 32, 32)},
        "sound": {"input_values": torch.randn(batch, 400)},
        "spectrum": {"input_features": torch.randn(batch, 16, 64)},
    }
    return {key: x for kind in FAMILIES[name][1].split() for key, x in kinds[kind].items()}


class Calling(torch.nn.Module):
    """A module that calls a function, in eval mode."""

    def __init__(self, function):
        super().__init__()
        self.forward = function
        self.eval()


def as_numpy(tree):
    def converted(x):
        if isinstance(x, transformers.utils.ModelOutput):
            return as_numpy({k: y for k, y in x.items() if not isinstance(y, transformers.Cache)})
        if not isinstance(x, torch.Tensor):
            return x
        if x.dtype == torch.bfloat16:
            return x.detach().float().numpy().astype(jax.numpy.bfloat16)
        return x.detach().numpy().copy()

    return jax.tree.map(converted, tree)


def assert_same(got, wanted, tolerance=1e-5):
    """The types must be torch's, and the values within that share of each array's scale."""
    wanted = as_numpy(wanted)
    assert jax.tree.structure(got) == jax.tree.structure(wanted)
    for (path, x), y in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(wanted), strict=True):
        assert (x.shape, x.dtype) == (y.shape, jax.dtypes.canonicalize_dtype(y.dtype)), path
        x, y = (np.asarray(each).astype(np.complex128) for each in (x, y))
        scale = abs(y[np.isfinite(y)]).max(initial=0)
        np.testing.assert_allclose(x, y, 0, tolerance * scale, err_msg=str(path))


def assert_imports(module, *args, tolerance=1e-5, **kwargs):
    """Returns the function and the weights, once they have given torch's result under `jit`."""
    fn, weights = ts.from_torch(module, *args, **kwargs)
    got = jax.jit(fn)(weights, *as_numpy(args), **as_numpy(kwargs))
    with torch.no_grad():
        assert_same(got, module(*args, **kwargs), tolerance)
    return fn, weights


def launches(report):
    """Counts a norm with a residual add as a norm."""
    return collections.Counter(op.name.removeprefix("residual_") for op in report.ops)
