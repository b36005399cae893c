"""DistilBERT and ResNet-18 in plain JAX, with their published weights and a sample input."""

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from matplotlib import cbook
from PIL import Image
from safetensors.numpy import load_file

import tessella as ts

DISTILBERT, RESNET = "distilbert/distilbert-base-uncased", "timm/resnet18.a1_in1k"
TEXT = """The lighthouse keeper climbed the stairs each evening, trimmed the wick, and wrote the
weather in a green ledger. Ships that passed the headland rarely thought of him, but their captains
steered by his lamp. In winter the supply boat came only twice, bringing flour, oil, newspapers and
letters from his sister, who taught mathematics in the capital. He read every page slowly, because
there would be nothing new until spring. When the automatic beacon was installed, he packed his
books, locked the door, and rowed across the bay for the last time. Years later a museum asked for
the ledgers, and scientists found in them the longest record of storms on that whole coast."""


def weights_of(model):
    return jax.tree.map(jnp.asarray, load_file(hf_hub_download(model, "model.safetensors")))


def tokens(count):
    *ids, separator = ts.llm.load_tokenizer(DISTILBERT).encode(TEXT)
    return jnp.array([[*ids[: count - 1], separator]])


def photograph():
    """Matplotlib's sample portrait, scaled as for ImageNet."""
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        pixels = np.asarray(Image.open(file).crop((0, 0, 512, 512)).resize((224, 224))) / 255
    return jnp.float32((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])[None]


def distilbert(weights, ids):
    """The last hidden states."""

    def dense(name, x):
        with jax.named_scope(name):
            return x @ weights[f"{prefix}.{name}.weight"].T + weights[f"{prefix}.{name}.bias"]

    def norm(name, x):
        with jax.named_scope(name):
            x = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-12)
            return x * weights[f"{prefix}.{name}.weight"] + weights[f"{prefix}.{name}.bias"]

    prefix = "distilbert.embeddings"
    positions = weights[f"{prefix}.position_embeddings.weight"][: ids.shape[1]]
    x = norm("LayerNorm", weights[f"{prefix}.word_embeddings.weight"][ids] + positions)
    for layer in range(6):
        prefix = f"distilbert.transformer.layer.{layer}"
        with jax.named_scope(f"layer{layer}"):
            q, k, v = (dense(f"attention.{n}_lin", x).reshape(*ids.shape, 12, 64) for n in "qkv")
            with jax.named_scope("attention"):
                attended = jax.nn.dot_product_attention(q, k, v).reshape(x.shape)
            x = norm("sa_layer_norm", x + dense("attention.out_lin", attended))
            hidden = jax.nn.gelu(dense("ffn.lin1", x), approximate=False)
            x = norm("output_layer_norm", x + dense("ffn.lin2", hidden))
    return x


def resnet18(weights, images):
    """ImageNet's logits."""

    def conv(name, norm, x, stride=1):
        kernel, axes = weights[f"{name}.weight"].transpose(2, 3, 1, 0), ("NHWC", "HWIO", "NHWC")
        mean, variance = weights[f"{norm}.running_mean"], weights[f"{norm}.running_var"]
        with jax.named_scope(name):
            padding = [(len(kernel) // 2,) * 2] * 2
            x = jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, None, None, axes)
            scale = weights[f"{norm}.weight"] * jax.lax.rsqrt(variance + 1e-5)
            return (x - mean) * scale + weights[f"{norm}.bias"]

    x = jax.nn.relu(conv("conv1", "bn1", images, 2))
    padding = (0, 0), (1, 1), (1, 1), (0, 0)
    x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
    for block in (f"layer{stage}.{i}" for stage in range(1, 5) for i in range(2)):
        halves = f"{block}.downsample.0.weight" in weights
        y = jax.nn.relu(conv(f"{block}.conv1", f"{block}.bn1", x, 1 + halves))
        y = conv(f"{block}.conv2", f"{block}.bn2", y)
        x = conv(f"{block}.downsample.0", f"{block}.downsample.1", x, 2) if halves else x
        x = jax.nn.relu(x + y)
    with jax.named_scope("fc"):
        return x.mean((1, 2)) @ weights["fc.weight"].T + weights["fc.bias"]
