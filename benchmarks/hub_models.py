"""Hugging Face models against PyTorch and Flax, and the time that `tessella profile` takes on them.

    python benchmarks/hub_models.py

It needs the `torch` extra, and downloads six models. Exits 1 if a target is missed.
"""

import os
import subprocess
import sys
import tempfile
import time

import jax
import models
import numpy as np
import torch
import transformers

import tessella as ts

POLICY = ts.Policy(weights="bfloat8_b", activations="bfloat16", math_fidelity="HiFi2", norm="ttnn")
PUBLISHED = {
    "sentence-transformers/all-MiniLM-L6-v2": "text",
    "google/vit-base-patch16-224": "image",
    "microsoft/resnet-50": "image",
    "openai/whisper-tiny": "sound decoder",
    "google-t5/t5-small": "text decoder",
    "openai-community/gpt2": "text",
}
"""The kinds of input that each takes."""
LIKE_FLAX = {"vit_base": "ViTForImageClassification", "resnet50": "ResNetForImageClassification"}


def published(name):
    """Returns the module, and random inputs: one sample, of 32 tokens of which 5 are padding."""
    torch.manual_seed(0)
    ids, mask = torch.randint(1000, 20_000, (1, 32)), (torch.arange(32) < 27).long()[None]
    kinds = {
        "text": {"input_ids": ids, "attention_mask": mask},
        "decoder": {"decoder_input_ids": ids},
        "image": {"pixel_values": torch.randn(1, 3, 224, 224)},
        "sound": {"input_features": torch.randn(1, 80, 3000)},
    }
    cls = getattr(transformers, transformers.AutoConfig.from_pretrained(name).architectures[0])
    inputs = {key: x for kind in PUBLISHED[name].split() for key, x in kinds[kind].items()}
    return cls.from_pretrained(name).eval(), inputs


def against_pytorch(name):
    """Returns the largest error as a share of its result's scale, and the report on n150."""
    module, inputs = published(name)
    fn, weights = ts.from_torch(module, **inputs)
    arrays = {key: x.numpy() for key, x in inputs.items()}
    with torch.no_grad():
        wanted = module(**inputs)
    pairs = ((x, wanted[key].numpy()) for key, x in jax.jit(fn)(weights, **arrays).items())
    error = max(np.abs(x - y).max() / np.abs(y).max() for x, y in pairs)
    return error, ts.profile(ts.offload(fn, "n150", policy=POLICY, optimize=True))(
        weights, **arrays
    )


def against_flax(name, optimize):
    """Returns the cycles of Transformers' network over those of the same one in Flax."""

    def cycles(fn, *args):
        return ts.profile(ts.offload(fn, "n150", policy=POLICY, optimize=optimize))(*args).cycles

    cls, image = getattr(transformers, LIKE_FLAX[name]), jax.ShapeDtypeStruct((1, 3, 224, 224), "f")
    with torch.device("meta"):
        module = cls(cls.config_class(num_labels=1000)).eval()
    flax, (channels_last,) = models.MODELS[name][0], models.images(1, 224)
    weights = jax.eval_shape(flax.init, jax.random.key(0), channels_last)
    return cycles(*ts.from_torch(module, image), image) / cycles(flax.apply, weights, channels_last)


def profiled(target):
    """Returns the seconds and the gigabytes that the command takes in a process of its own."""
    words = "-m", "tessella", "profile", target, "--device", "n150,p150", "--optimize"
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *words], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"profiling {target} failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - start, peak / 1e9


def figures():
    """Each with its target, or None. The commands come first: a child's peak has its parent's."""
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"}  # 7B is the default
        transformers.LlamaConfig(**sizes).save_pretrained(folder)
        for name, target, most in (
            ("ViT-base", "google/vit-base-patch16-224", (20, 1.5)),
            ("Llama 7B", folder, (60, 2)),
        ):
            yield from zip(
                (f"seconds for {name}", "gigabytes"), profiled(target), most, strict=True
            )
    for name in LIKE_FLAX:
        for optimize in (False, True):
            difference = abs(against_flax(name, optimize) - 1)
            yield f"{name}'s difference from Flax's cycles, {optimize=}", difference, 0.03
    for name in PUBLISHED:
        error, report = against_pytorch(name)
        yield f"{name}'s error against PyTorch", error, 1e-3
        yield "its host ops", len(report.host_ops), 0
        yield "its milliseconds on n150", report.seconds * 1e3, None


def main():
    print(f"JAX {jax.__version__}, torch {torch.__version__}")
    missed = False
    for name, value, target in figures():
        wanted = "" if target is None else f"(target: at most {target})"
        print(f"  {name}: {value:.3g}", wanted, flush=True)
        missed |= target is not None and not value <= target
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
