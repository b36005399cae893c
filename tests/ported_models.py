"""The models that the tests port: the benchmarks', two more, and three small ones."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import models
import numpy as np

import tessella as ts

BLOCKS = models.POLICY
HALVES = ts.Policy(weights=jnp.bfloat16, activations=jnp.bfloat16, norm="ttnn")
FUSED = ts.Policy(weights=jnp.bfloat16, activations=jnp.bfloat16)


class MobileNetV2(nn.Module):
    @nn.compact
    def __call__(self, x):
        def conv(x, width, size, stride=1, groups=1):
            options = {"use_bias": False, "feature_group_count": groups}
            x = nn.Conv(width, (size, size), stride, size // 2, **options)(x)
            return nn.BatchNorm(use_running_average=True)(x)

        x = nn.relu6(conv(x, 32, 3, 2))
        widths, counts = (16, 24, 32, 64, 96, 160, 320), (1, 2, 3, 4, 3, 3, 1)
        for width, count, stride in zip(widths, counts, (1, 2, 2, 2, 1, 2, 1), strict=True):
            for block in range(count):
                y = x if width == 16 else nn.relu6(conv(x, 6 * x.shape[-1], 1))
                y = nn.relu6(conv(y, y.shape[-1], 3, 1 if block else stride, y.shape[-1]))
                x = x + conv(y, width, 1) if block else conv(y, width, 1)
        return nn.Dense(1000)(nn.relu6(conv(x, 1280, 1)).mean((1, 2)))


def rotated(x):
    tokens, half = x.shape[1], x.shape[-1] // 2
    angles = np.tile(np.arange(tokens)[:, None] * 1e4 ** (-np.arange(half) / half), 2)
    cos, sin = (f(angles).astype(np.float32)[None, :, None] for f in (np.cos, np.sin))
    return x * cos + jnp.concatenate([-x[..., half:], x[..., :half]], -1) * sin


class DecoderLayer(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x):
        dense, size = functools.partial(nn.Dense, use_bias=False), x.shape[-1] // self.heads
        h, counts = nn.RMSNorm()(x), {"q": self.heads, "k": self.heads // 2, "v": self.heads // 2}
        q, k, v = (
            dense(count * size, name=name)(h).reshape(*x.shape[:2], count, size)
            for name, count in counts.items()
        )
        y = jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x += dense(x.shape[-1], name="out")(y.reshape(x.shape))
        h = nn.RMSNorm()(x)
        gate, up = (dense(3 * x.shape[-1], name=name)(h) for name in ("gate", "up"))
        return x + dense(x.shape[-1], name="down")(nn.silu(gate) * up)


class Decoder(nn.Module):
    """It has Llama's layers, with two heads of queries for each of keys."""

    layers: int
    width: int
    words: int

    @nn.compact
    def __call__(self, ids):
        x = nn.Embed(self.words, self.width)(ids)
        for _ in range(self.layers):
            x = DecoderLayer(self.width // 64)(x)
        return nn.Dense(self.words, use_bias=False)(nn.RMSNorm()(x))


class SmallEncoder(nn.Module):
    @nn.compact
    def __call__(self, ids, is_token):
        x = nn.LayerNorm()(nn.Embed(100, 64)(ids))
        for _ in range(2):
            x = models.Layer(2, norms_first=False)(x, is_token[:, None, None, :])
        return nn.Dense(32)(x)


class SmallConvolutions(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.BatchNorm(use_running_average=True)(nn.Conv(32, (3, 3), use_bias=False)(x)))
        x = nn.max_pool(x, (2, 2), (2, 2))
        x = nn.relu(x + nn.Conv(32, (1, 1))(nn.relu(nn.Conv(64, (3, 3))(x))))
        return nn.Dense(32)(x.mean((1, 2)))


def _ids(*shape):
    return [jax.ShapeDtypeStruct(shape, "int32")]


WHOLE = {
    "bert": (models.Bert(3, 768), models.sentences(8)),
    "vit": (models.Vit(3), models.images(8, 224)),
    "resnet50": (models.ResNet50(), models.images(16, 224)),
    "mobilenet_v2": (MobileNetV2(), models.images(8, 224)),
    "decoder": (Decoder(3, 1024, 8000), _ids(1, 512)),
}
"""The transformers have three layers, since further ones are planned as the second is."""
SMALL = {
    "encoder": (SmallEncoder(), [*_ids(2, 48), jax.ShapeDtypeStruct((2, 48), "bool")]),
    "decoder": (Decoder(2, 128, 96), _ids(1, 64)),
    "convolutions": (SmallConvolutions(), models.images(1, 16)),
}


def with_zeros(model, inputs):
    """Returns the model's function, and arguments that take no memory."""
    shapes = jax.eval_shape(model.init, jax.random.key(0), *inputs), *inputs
    return model.apply, jax.tree.map(
        lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape), shapes
    )


def with_values(model, inputs):
    """Returns the model's function, and arguments that are the same on every machine."""
    rng = np.random.default_rng(0)

    def drawn(path, x):
        if x.dtype == bool:  # each sentence is shorter than the last
            return np.arange(x.shape[1]) < x.shape[1] - 9 * np.arange(len(x))[:, None] - 3
        if "int" in x.dtype.name:
            return rng.integers(0, 96, x.shape, np.int32)
        name, values = jax.tree_util.keystr(path), rng.integers(-(2**15), 2**15, x.shape) / 2**14
        if name.endswith(("['scale']", "['var']")):
            return np.float32(1 + values / 8)
        return np.float32(values / (8 if name.endswith(("['kernel']", "['bias']")) else 1))

    shapes = jax.eval_shape(model.init, jax.random.key(0), *inputs), *inputs
    return model.apply, jax.tree.map_with_path(drawn, shapes)
