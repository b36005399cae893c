"""The LayerNorms that Tessella's is timed against."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import tessella as ts

EPS = 1e-5


def copy(x, gamma, beta):
    """Reads and writes x once, which no norm can beat."""
    return x * 2


def flax_norm(x, gamma, beta):
    return nn.LayerNorm(epsilon=EPS).apply({"params": {"scale": gamma, "bias": beta}}, x)


def flax_add_and_norm(x, residual, gamma, beta):
    h = x + residual
    return h, flax_norm(h, gamma, beta)


def tensors(*arrays):
    return [torch.tensor(np.float32(x), dtype=getattr(torch, x.dtype.name)) for x in arrays]


def torch_norm(x, gamma, beta):
    return torch.nn.functional.layer_norm(x, x.shape[-1:], gamma, beta, EPS)


def torch_gated_norm(x, residual, gamma, beta, gate):
    h = torch.addcmul(x, residual, gate)
    return h, torch_norm(h, gamma, beta)


def pallas_norm(x, gamma, beta, *, block_rows):
    """A TPU kernel over blocks of rows, in the interpreter that simulates its memories and DMAs."""

    def kernel(x, gamma, beta, y):
        y[...] = ts.reference.layer_norm(x[...], gamma[0], beta[0], eps=EPS)

    rows, width = x.shape
    block = pl.BlockSpec((block_rows, width), lambda i: (i, 0))
    parameter = pl.BlockSpec((1, width), lambda i: (0, 0))
    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct(x.shape, jnp.float32),
        grid=(rows // block_rows,),
        in_specs=[block, parameter, parameter],
        out_specs=block,
        interpret=pltpu.InterpretParams(),
    )(x, gamma[None], beta[None])
