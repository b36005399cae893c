"""With `jax_enable_x64`, each part gives the bits and the dtypes that it gives without."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tessella as ts
from tessella import llm, precision, rows

from support import normal, pulled_back
from tiny_models import TOKENS, save_model

pytestmark = [pytest.mark.extended, pytest.mark.unoptimised]

X, WEIGHT = normal(5, 70), normal(70, 70, seed=1)


def norms(_):
    fn = lambda x, gamma: ts.residual_rms_norm(x, x, gamma, gate=0.5, device="bow")
    return pulled_back(fn, X, WEIGHT[0]), ts.measure(fn, "bow")(X, WEIGHT[0])


def own_kernels(_):
    softmax = rows.kernel(lambda x: (e := rows.exp(x - rows.max(x))) / rows.sum(e))
    placed = ts.tile_put_sharded(X, range(5), "bow")
    return pulled_back(softmax, X), ts.measure(lambda x: ts.tile_map(lambda a: a * 2 + 1, x))(
        placed
    )


def offloaded(_):
    fn = ts.offload(lambda x, w: jax.nn.standardize(jnp.tanh(x @ w)).sum())
    return ts.measure(jax.grad(fn))(X, WEIGHT)


def recipes(_):
    config = precision.fp16_with_fp8_mixed()
    scaling = precision.init_scaling(config)
    loss = lambda w, s: precision.norm_dense(X, None, None, w, config, s).astype("f").sum()
    gradient, amaxes = jax.grad(loss, (0, 1))(WEIGHT, scaling)
    optimiser = precision.loss_scaling(optax.sgd(np.float32(1)), config)
    quantizers = precision.Quantizer(scaling="mxfp8"), precision.Quantizer(ts.bfloat4_b)
    return (
        optimiser.update(gradient, optimiser.init(WEIGHT)),
        precision.update_scaling(config, scaling, amaxes),
        [precision.quantize(X, each).dequantize() for each in quantizers],
    )


def language_model(folder):
    model = llm.load_model(save_model(folder), "vendor")
    cache, warmup = llm.PagedKVCacheConfig(8, 8, ts.bfloat8_b), llm.WarmupConfig((128,), (1,))
    config = llm.Llama3ExecutorConfig(llm.TraceConfig("none"), warmup, cache, True)
    generator = llm.Generator(llm.Executor(model, config, max_batch_size=1))
    tokens = generator.generate([TOKENS], 6, llm.Sampling(temperature=1.0, top_p=0.9))
    return model(TOKENS), np.int32(tokens)


@pytest.mark.parametrize("part", [norms, own_kernels, offloaded, recipes, language_model])
def test_same_bits(part, tmp_path):
    with jax.enable_x64(False):
        without = part(tmp_path)
    with jax.enable_x64():
        ts.testing.assert_same_bits(part(tmp_path), without)
