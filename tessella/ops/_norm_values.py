"""Computes one chip's norm kernel: compiled, interpreted, or so that JAX can differentiate it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tessella.kernels._norm_math import norm_results
from tessella.kernels._request import NormRequest
from tessella.kernels.stock._request import FIDELITIES
from tessella.numerics._matrix_unit import ttnn_norm
from tessella.numerics._smooth import evaluate_smoothly
from tessella.numerics._xla import evaluate_exactly
from tessella.ops._kcat_join import join_kcat
from tessella.ops._norm_call import NormCall, is_parameter
from tessella.planning._interpret import interpret, rehearse
from tessella.planning._plan import is_empty


def compiled(
    call: NormCall, operands: Sequence[jax.Array], *, on_cpu: bool, is_partitioned: bool
) -> list[Any]:
    exactly = functools.partial(
        evaluate_exactly,
        family=call.device.family,
        on_cpu=on_cpu,
        is_partitioned=is_partitioned,
    )
    return _evaluate(call, operands, exactly)


def differentiable(call: NormCall, operands: Sequence[jax.Array]) -> list[Any]:
    return _evaluate(call, operands, functools.partial(evaluate_smoothly, chip_axes=call.chip_axes))


def interpreted(call: NormCall, operands: Sequence[jax.Array]) -> list[jax.Array]:
    request = _request(call, operands)
    rehearse(request)
    types = [jax.ShapeDtypeStruct(call.shape_of(n, request.shape), t) for n, t in call.results]

    def run(*arrays: Any) -> list[np.ndarray]:
        results = interpret(request, [np.asarray(array) for array in arrays])
        return [result.astype(each.dtype) for result, each in zip(results, types, strict=True)]

    return list(jax.pure_callback(run, types, *operands))


def _request(call: NormCall, operands: Sequence[jax.Array]) -> NormRequest:
    return call.request([operand.dtype for operand in operands], operands[0].shape)


def _evaluate(
    call: NormCall, operands: Sequence[jax.Array], evaluate: Callable[..., list[jax.Array]]
) -> list[Any]:
    request = _request(call, operands)
    shape = request.shape
    if is_empty(request):
        return [_of_nothing(call, name, dtype, operands[0]) for name, dtype in call.results]

    def turned(name: str, array: jax.Array) -> jax.Array:
        return array.mT if call.is_transposed(name) else array

    row_axes = tuple(range(call.group_axes, len(shape) - 1))
    named = {
        name: jnp.expand_dims(array, row_axes) if is_parameter(name) else turned(name, array)
        for name, array in zip(call.operands, operands, strict=True)
    }
    if call.strategy == "ttnn":
        found = ttnn_norm(
            named,
            dtype=request.dtype,
            eps=call.eps,
            subtracts_mean=call.subtracts_mean,
            phases=FIDELITIES[call.math_fidelity],
            fp32_accumulate=call.fp32_accumulate,
        )
        return [found[name].astype(dtype) for name, dtype in call.results]
    nodes = norm_results(request)
    wanted = [(node, dtype) for name, dtype in request.results for node in nodes[name]]
    values = iter(evaluate(wanted, named, shape=shape, group_axes=call.group_axes))

    def result(name: str) -> jax.Array:
        if name == "y" and call.kcat_pages:
            return join_kcat([next(values) for _ in nodes[name]], call.kcat_pages)
        return turned(name, next(values)).reshape(call.shape_of(name, shape))

    return [result(name).astype(dtype) for name, dtype in call.results]


def _of_nothing(call: NormCall, name: str, dtype: str, x: jax.Array) -> jax.Array:
    if name == "y" and call.kcat_pages:
        return join_kcat([x] * 3, call.kcat_pages)
    return jnp.zeros_like(x, dtype, call.shape_of(name, x.shape))
