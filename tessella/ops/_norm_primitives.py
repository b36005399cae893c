"""The norm primitives: two forward kernels, their tangent, and its transpose, the backward kernel.

Full-size operands have shape [*groups, *rows, width]; gamma, beta and the gate [*groups, width].
"""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from jax.interpreters import ad, mlir

from tessella.kernels._norm_math import extent_of, norm_results
from tessella.kernels._request import Mode, NormOptions, NormRequest
from tessella.numerics._expression import Extent
from tessella.numerics._smooth import evaluate_smoothly
from tessella.numerics._xla import evaluate_exactly
from tessella.ops import _meshes
from tessella.ops._arrays import is_symbolic
from tessella.ops._register import define_primitive, is_zero, zero_like
from tessella.ops._tags import lower_tagged
from tessella.ops._unpriced import unpriced
from tessella.planning._interpret import interpret, operand_shape, rehearse
from tessella.planning._plan import check_fit, is_empty


@dataclasses.dataclass(frozen=True, kw_only=True)
class NormCall(NormOptions):
    """A norm primitive's one parameter."""

    operands: tuple[str, ...]
    interpret: bool

    def request(self, operands: Sequence[Any], shape: Sequence[int]) -> NormRequest:
        options = {f.name: getattr(self, f.name) for f in dataclasses.fields(NormOptions)}
        typed = tuple((n, x.dtype.name) for n, x in zip(self.operands, operands, strict=True))
        return NormRequest(operands=typed, shape=tuple(shape), **options)

    def bind(self, *operands: Any) -> list[jax.Array]:
        forward = residual_layer_norm_p if "residual" in self.operands else layer_norm_p
        primitive = {"forward": forward, "tangent": _tangent_p, "backward": _backward_p}[self.mode]
        return list(primitive.bind(*operands, call=self))

    def derive(
        self, mode: Mode, operands: Mapping[str, Any], results: Mapping[str, str]
    ) -> dict[str, jax.Array]:
        """Binds a related kernel, with the same options."""
        call = dataclasses.replace(
            self, mode=mode, operands=tuple(operands), results=tuple(results.items())
        )
        return dict(zip(results, call.bind(*operands.values()), strict=True))


_PRIMALS = ("x", "residual", "gate", "gamma")
"""What a derivative needs of the forward kernel's operands."""
_PARTS_OF_DH = ("dx", "dresidual", "dgate")


def _is_full(name: str) -> bool:
    return extent_of(name) == Extent.FULL


def _whole_axes(call: NormCall, rank: int) -> list[int]:
    """The axes that one chip must have all of."""
    sums_rows = not all(_is_full(name) for name, _ in call.results)
    tile_axis = [] if call.tiles is None else [call.tile_axis]
    return [*range(call.group_axes if sums_rows else rank - 1, rank), *tile_axis]


def _result_types(*operands: Any, call: NormCall) -> list[Any]:
    x = operands[0]
    parameter = x.update(
        shape=(*x.shape[: call.group_axes], x.shape[-1]),
        sharding=_meshes.parameter_sharding(x, call.group_axes),
    )
    return [
        (x if _is_full(name) else parameter).update(dtype=jnp.dtype(dtype), weak_type=False)
        for name, dtype in call.results
    ]


def _checked_abstract_eval(*operands: Any, call: NormCall) -> list[Any]:
    results = _result_types(*operands, call=call)
    x = operands[0]
    on_chip = _meshes.shape_on_chip(x)
    keeps_its_tiles = call.tiles is None or on_chip[call.tile_axis] == len(call.tiles)
    if keeps_its_tiles and not is_symbolic(x.shape):
        check_fit(call.request(operands, on_chip))
    return results


def _evaluate(call: NormCall, operands: Sequence[jax.Array], on_cpu: bool | None) -> list[Any]:
    """With the chip's bits, or differentiably if `on_cpu` is None."""
    request = call.request(operands, operands[0].shape)
    shape, groups = request.shape, call.group_axes
    if is_empty(request):
        return [
            jnp.zeros_like(operands[0], dtype, operand_shape(request, name))
            for name, dtype in call.results
        ]
    row_axes = tuple(range(groups, len(shape) - 1))
    named = {
        name: array if _is_full(name) else jnp.expand_dims(array, row_axes)
        for name, array in zip(call.operands, operands, strict=True)
    }
    nodes, family = norm_results(request), call.device.family
    if on_cpu is None:
        results = evaluate_smoothly(nodes, named, shape=shape, group_axes=groups)
    else:
        results = evaluate_exactly(
            nodes, named, shape=shape, group_axes=groups, family=family, on_cpu=on_cpu
        )
    return [
        result if _is_full(name) else result.reshape(operand_shape(request, name))
        for (name, _), result in zip(call.results, results, strict=True)
    ]


def _interpreted(call: NormCall, operands: Sequence[jax.Array]) -> list[jax.Array]:
    request = call.request(operands, operands[0].shape)
    rehearse(request)
    types = [jax.ShapeDtypeStruct(operand_shape(request, n), dtype) for n, dtype in call.results]

    def run(*arrays: Any) -> list[np.ndarray]:
        return interpret(request, [np.asarray(array) for array in arrays])

    return list(jax.pure_callback(run, types, *operands))


def _lowering(ctx: mlir.LoweringRuleContext, *args: Any, call: NormCall) -> Any:
    x: Any = ctx.avals_in[0]
    request = call.request(ctx.avals_in, _meshes.shape_on_chip(x))
    on_cpu = tuple(ctx.platforms or ctx.module_context.platforms) == ("cpu",)

    def compute(*operands: jax.Array) -> list[jax.Array]:
        if call.interpret and not is_empty(request):
            return _interpreted(call, operands)
        return _evaluate(call, operands, on_cpu)

    tag = _meshes.why_unpriced(ctx, _whole_axes(call, x.ndim)) or request
    if tag is request:
        check_fit(request)
    return lower_tagged(ctx, args, tag, _meshes.with_free_sharding(ctx, compute))


def _batch(operands: Sequence[Any], dims: Sequence[int | None], *, call: NormCall) -> Any:
    """A batch is more rows, unless each member has parameters, or their gradients, of its own."""
    named_dims = zip(call.operands, dims, strict=True)
    new_group = any(dim is not None and not _is_full(name) for name, dim in named_dims)
    new_group |= not all(_is_full(name) for name, _ in call.results)
    axis = 0 if new_group else call.group_axes
    out_axes = tuple(axis if new_group or _is_full(name) else None for name in call.operands)
    operands = jax.vmap(lambda *xs: xs, in_axes=tuple(dims), out_axes=out_axes)(*operands)
    batched = dataclasses.replace(
        call,
        group_axes=call.group_axes + new_group,
        tile_axis=call.tile_axis + (call.tiles is not None and call.tile_axis >= axis),
    )
    return batched.bind(*operands), [axis] * len(call.results)


def _forward_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: NormCall) -> Any:
    results = call.bind(*primals)
    named = dict(zip(call.operands, primals, strict=True))
    changes = {f"d{n}": t for n, t in zip(call.operands, tangents, strict=True) if not is_zero(t)}
    h_changes = not changes.keys().isdisjoint(_PARTS_OF_DH)
    wanted = {f"d{name}": dtype for name, dtype in call.results if name == "y" or h_changes}
    needed = {name: named[name] for name in _PRIMALS if name in named}
    found = call.derive("tangent", needed | changes, wanted) if changes else {}
    names = (f"d{name}" for name, _ in call.results)
    return results, [found.get(n, zero_like(r)) for n, r in zip(names, results, strict=True)]


def _derivative_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: NormCall) -> Any:
    """Higher derivatives are ordinary JAX: right in value, but not the chip's bits or cycles."""
    tangents = [ad.instantiate_zeros(tangent) for tangent in tangents]
    _, changes = jax.jvp(lambda *xs: _evaluate(call, xs, None), list(primals), tangents)
    return call.bind(*primals), [unpriced(change) for change in changes]


def _transpose(cotangents: Sequence[Any], *operands: Any, call: NormCall) -> list[Any]:
    """The tangent and backward kernels are each other's transpose."""
    named = dict(zip(call.operands, operands, strict=True))
    given = {n: c for (n, _), c in zip(call.results, cotangents, strict=True) if not is_zero(c)}
    wanted = {n: x.aval.dtype.name for n, x in named.items() if ad.is_undefined_primal(x)}
    if given.keys().isdisjoint(_PARTS_OF_DH):
        wanted.pop("dh", None)
    if call.mode == "tangent" and "dy" not in given:
        wanted = {name: dtype for name, dtype in wanted.items() if name not in ("dgamma", "dbeta")}
    # Without a gate, x and the residual have one gradient, which is written once.
    shared = "gate" not in named and "dx" in wanted and wanted["dx"] == wanted.get("dresidual")
    if shared:
        del wanted["dresidual"]
    found = {}
    if given and wanted:
        needed = {name: named[name] for name in _PRIMALS if name in named}
        found = call.derive(
            "backward" if call.mode == "tangent" else "tangent", needed | given, wanted
        )
    return [found.get("dx" if shared and name == "dresidual" else name) for name in named]


def _drop_dead_results(used: list[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    """A derivative that nobody uses is not computed. The forward kernels obey `write_h` instead."""
    if not any(used):
        return [False] * len(eqn.invars), None
    call = eqn.params["call"]
    pruned = dataclasses.replace(call, results=tuple(itertools.compress(call.results, used)))
    outvars = list(itertools.compress(eqn.outvars, used))
    return [True] * len(eqn.invars), eqn.replace(outvars=outvars, params={"call": pruned})


_define = functools.partial(
    define_primitive, abstract_eval=_checked_abstract_eval, lowering=_lowering, batch=_batch
)
layer_norm_p = _define("layer_norm", jvp=_forward_jvp)
residual_layer_norm_p = _define("residual_layer_norm", jvp=_forward_jvp)
_define_derivative = functools.partial(
    _define, jvp=_derivative_jvp, transpose=_transpose, dce=_drop_dead_results
)
_backward_p = _define_derivative("layer_norm_backward")
# Under grad the tangent kernel is traced but never launched, so its fit is checked when lowered.
_tangent_p = _define_derivative("layer_norm_tangent", abstract_eval=_result_types)
