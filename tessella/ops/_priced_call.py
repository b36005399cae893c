"""A primitive whose values are a JAX function's, and whose cycles are a given stock kernel's."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import mlir

from tessella.errors import UnsupportedError
from tessella.kernels.stock._request import Array, StockRequest
from tessella.ops import _meshes
from tessella.ops._register import define_primitive
from tessella.ops._tags import Included, lower_tagged


@dataclasses.dataclass(frozen=True, eq=False)
class _Call:
    request: StockRequest | None
    jaxpr: Any

    def __repr__(self) -> str:
        return self.request.name if self.request else "included"


def priced(request: StockRequest | None, fn: Callable[..., Any], *args: Any) -> Any:
    """`fn(*args)`, which must close over no traced value. Its first leaves are the operands.

    Without a request, its cost is included in that of a neighbouring launch.
    """
    leaves, structure = jax.tree.flatten(args)
    jaxpr, shapes = jax.make_jaxpr(
        lambda *xs: fn(*jax.tree.unflatten(structure, xs)), return_shape=True
    )(*leaves)
    results = _priced_call_p.bind(*leaves, call=_Call(request, jaxpr))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _lowering(ctx: mlir.LoweringRuleContext, *args: Any, call: _Call) -> Any:
    aval: Any = ctx.avals_in[0]
    tag = _meshes.why_unpriced(ctx, range(aval.ndim)) or call.request or Included()
    return lower_tagged(ctx, args, tag, jaxpr_as_fun(call.jaxpr))


def _batch(operands: Sequence[Any], dims: Sequence[int | None], *, call: _Call) -> Any:
    request = call.request
    size = next(x.shape[dim] for x, dim in zip(operands, dims, strict=True) if dim is not None)

    def grown(array: Array) -> Array:
        first, *rest = array.shape or (1,)
        return dataclasses.replace(array, shape=(first * size, *rest))

    if request:  # a matmul's weights may be shared by the batch
        first, *others = request.operands
        own = (a if d is None else grown(a) for a, d in zip(others, dims[1:], strict=False))
        request = dataclasses.replace(
            request, operands=(grown(first), *own), result=grown(request.result)
        )
    results = priced(request, jax.vmap(jaxpr_as_fun(call.jaxpr), tuple(dims)), *operands)
    return results, [0] * len(results)


def _jvp(primals: Any, tangents: Any, *, call: _Call) -> Any:
    raise UnsupportedError(
        "a quantised value has no derivative. precision.matmul and precision.norm_dense have first "
        "derivatives; anywhere else, quantise the result of jax.lax.stop_gradient"
    )


_priced_call_p = define_primitive(
    "priced_call",
    impl=lambda *operands, call: jaxpr_as_fun(call.jaxpr)(*operands),
    abstract_eval=lambda *operands, call: call.jaxpr.out_avals,
    lowering=_lowering,
    batch=_batch,
    jvp=_jvp,
)
