"""The norm primitives: the forward kernels, their tangent, and its transpose, the backward kernel.
A user's row kernel has the same rules, apart from its derivatives.

Full-size operands have shape [*groups, *rows, width]; gamma, beta and the gate [*groups, width].
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn
from jax.interpreters import ad, mlir

from tessella._integers import ceil_div
from tessella.errors import UnsupportedError
from tessella.kernels._request import Mode
from tessella.ops import _formula_rules, _meshes
from tessella.ops import _norm_across_chips as across_chips
from tessella.ops import _norm_values as values
from tessella.ops._arrays import is_symbolic
from tessella.ops._kcat_join import join_kcat
from tessella.ops._mesh_reshard import conformed
from tessella.ops._norm_call import NormCall, is_parameter
from tessella.ops._outline import is_outline, placeholders
from tessella.ops._register import define_primitive, is_zero, zero_like
from tessella.ops._tags import emit_tagged, lower_tagged
from tessella.ops._unpriced import unpriced
from tessella.planning._plan import check_fit, is_empty, why_not_linked

_PRIMALS = ("x", "residual", "gate", "gamma")
"""What a derivative needs of the forward kernel's operands."""
_PARTS_OF_DH = ("dx", "dresidual", "dgate")
_PARTS_OF_DY = ("dy", "dy again")
"""A kcat operand holds y_hi twice. y_lo, like any rounding error, has no derivative."""


def bind(call: NormCall, *operands: Any) -> list[jax.Array]:
    forward = _FORWARD[call.subtracts_mean, "residual" in call.operands]
    primitive = {"forward": forward, "tangent": _tangent_p, "backward": _backward_p}[call.mode]
    return list((_row_kernel_p if call.formula else primitive).bind(*operands, call=call))


def _derive(
    call: NormCall, mode: Mode, operands: Mapping[str, Any], results: Mapping[str, str]
) -> dict[str, jax.Array]:
    """Binds a related kernel, with the same options. ttnn has none, so it gets a fused one."""
    call = dataclasses.replace(call, strategy="auto") if call.strategy == "ttnn" else call
    related = dataclasses.replace(
        call, mode=mode, operands=tuple(operands), results=tuple(results.items())
    )
    return dict(zip(results, bind(related, *operands.values()), strict=True))


def _tile_axes(call: NormCall) -> list[int]:
    return [] if call.tiles is None else [call.tile_axis]


def _result_types(*operands: Any, call: NormCall) -> list[Any]:
    return call.result_types(operands[0])


def _smallest_shape_on_chip(call: NormCall, x: Any) -> tuple[int, ...]:
    """Rows are whole. Under auto axes, the compiler may cut the longest other axis."""
    leading, mesh = list(_meshes.shape_on_chip(x)[:-1]), x.sharding.mesh
    if leading and call.tiles is None and not call.homes:
        ways = math.prod(mesh.shape[axis] for axis in mesh.auto_axes)
        leading[leading.index(max(leading))] = ceil_div(max(leading), ways)
    return *leading, x.shape[-1]


def _checked_abstract_eval(*operands: Any, call: NormCall) -> list[Any]:
    x = operands[0]
    if call.chip_axes and (reason := why_not_linked(call.device, call.chips)):
        raise UnsupportedError(reason)
    if not _meshes.cutting(x, _tile_axes(call)) and not is_symbolic(x.shape):
        shape = _smallest_shape_on_chip(call, x)
        for request in across_chips.phase_requests(call, [a.dtype for a in operands], shape):
            check_fit(request)
    return call.result_types(x)


def _lowering(ctx: mlir.LoweringRuleContext, *args: Any, call: NormCall) -> Any:
    avals: Any = ctx.avals_in
    request = call.request([aval.dtype for aval in avals], _meshes.shape_on_chip(avals[0]))
    tag = _meshes.why_unpriced(ctx, _tile_axes(call)) or request
    if call.chip_axes:
        return mlir.lower_fun(functools.partial(across_chips.in_phases, bind, call))(ctx, *args)
    if tag is request and across_chips.cuts_a_sum(call, avals[0]):
        return mlir.lower_fun(functools.partial(across_chips.on_each_chip, bind, call))(ctx, *args)
    if tag is request:
        check_fit(request)
        if is_outline(ctx) and not call.interpret:
            return emit_tagged(ctx, args, tag, lambda *_: placeholders(ctx))
    on_cpu = tuple(ctx.platforms or ctx.module_context.platforms) == ("cpu",)
    is_partitioned = _meshes.is_left_to_compiler(ctx)

    def compute(*operands: jax.Array) -> list[jax.Array]:
        if call.interpret and not is_empty(request):
            return values.interpreted(call, operands)
        return values.compiled(call, operands, on_cpu=on_cpu, is_partitioned=is_partitioned)

    return lower_tagged(ctx, args, tag, _meshes.with_free_sharding(ctx, compute))


def _batch(operands: Sequence[Any], dims: Sequence[int | None], *, call: NormCall) -> Any:
    """A batch is more rows, unless each member has parameters, or their gradients, of its own."""
    named_dims = zip(call.operands, dims, strict=True)
    new_group = call.sums_rows or any(d is not None and is_parameter(n) for n, d in named_dims)
    axis = 0 if new_group else call.group_axes
    out_axes = tuple(None if is_parameter(n) and not new_group else axis for n in call.operands)
    operands = jax.vmap(lambda *xs: xs, in_axes=tuple(dims), out_axes=out_axes)(*operands)
    size = _meshes.shape_on_chip(jax.typeof(operands[0]))[axis]
    batched = dataclasses.replace(
        call,
        group_axes=call.group_axes + new_group,
        tile_axis=call.tile_axis + (call.tiles is not None and call.tile_axis >= axis),
        homes=tuple(
            (name, home if is_parameter(name) and not new_group else home.batched(size))
            for name, home in call.homes
        ),
    )
    return bind(batched, *operands), [axis] * len(call.results)


def _forward_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: NormCall) -> Any:
    results = bind(call, *primals)
    named = dict(zip(call.operands, primals, strict=True))
    changes = {f"d{n}": t for n, t in zip(call.operands, tangents, strict=True) if not is_zero(t)}
    h_changes = not changes.keys().isdisjoint(_PARTS_OF_DH)
    wanted = {f"d{name}": dtype for name, dtype in call.results if name == "y" or h_changes}
    wanted |= dict.fromkeys(_PARTS_OF_DY, wanted["dy"]) if call.kcat_pages else {}
    needed = {name: named[name] for name in _PRIMALS if name in named}
    found = _derive(call, "tangent", needed | changes, wanted) if changes else {}
    if found and call.kcat_pages:
        parts = [*(found[name] for name in _PARTS_OF_DY), jnp.zeros_like(primals[0])]
        parts = conformed(parts, [jax.typeof(results[-1]).sharding] * len(parts), call.device)
        found["dy"] = join_kcat(parts, call.kcat_pages, ones=0)
    names = (f"d{name}" for name, _ in call.results)
    return results, [found.get(n, zero_like(r)) for n, r in zip(names, results, strict=True)]


def _derivative_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: NormCall) -> Any:
    """Higher derivatives are ordinary JAX: right in value, but not the chip's bits or cycles."""
    tangents = [ad.instantiate_zeros(tangent) for tangent in tangents]
    _, changes = jax.jvp(lambda *xs: values.differentiable(call, xs), list(primals), tangents)
    return bind(call, *primals), [unpriced(change) for change in changes]


def _transpose(cotangents: Sequence[Any], *operands: Any, call: NormCall) -> list[Any]:
    """The tangent and backward kernels are each other's transpose."""
    named = dict(zip(call.operands, operands, strict=True))
    given = {n: c for (n, _), c in zip(call.results, cotangents, strict=True) if not is_zero(c)}
    wanted = {n: x.aval.dtype.name for n, x in named.items() if ad.is_undefined_primal(x)}
    if given.keys().isdisjoint(_PARTS_OF_DH):
        wanted.pop("dh", None)
    if call.mode == "tangent" and given.keys().isdisjoint(_PARTS_OF_DY):
        wanted = {name: dtype for name, dtype in wanted.items() if name not in ("dgamma", "dbeta")}
    # Without a gate, x and a residual that is stored like it have one gradient, written once.
    x, residual = (
        (wanted.get(n), call.stored_as(n, bool), call.is_transposed(n), call.home(n))
        for n in _PARTS_OF_DH[:2]
    )
    shared = "gate" not in named and "dx" in wanted and x == residual
    if shared:
        del wanted["dresidual"]
    found = {}
    if given and wanted:
        needed = {name: named[name] for name in _PRIMALS if name in named}
        mode: Mode = "backward" if call.mode == "tangent" else "tangent"
        found = _derive(call, mode, needed | given, wanted)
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
rms_norm_p = _define("rms_norm", jvp=_forward_jvp)
residual_rms_norm_p = _define("residual_rms_norm", jvp=_forward_jvp)
_FORWARD = {
    (True, False): layer_norm_p,
    (True, True): residual_layer_norm_p,
    (False, False): rms_norm_p,
    (False, True): residual_rms_norm_p,
}
"""By whether the mean is subtracted, and whether there is a residual."""

_define_derivative = functools.partial(
    _define, jvp=_derivative_jvp, transpose=_transpose, dce=_drop_dead_results
)
_backward_p = _define_derivative("norm_backward")
# Under grad the tangent kernel is traced but never launched, so its fit is checked when lowered.
_tangent_p = _define_derivative("norm_tangent", abstract_eval=_result_types)
_row_kernel_p = _define(
    "row_kernel",
    abstract_eval=lambda *xs, call: (
        _result_types if call.mode == "tangent" else _checked_abstract_eval
    )(*xs, call=call),
    jvp=functools.partial(_formula_rules.jvp, bind),
    transpose=functools.partial(_formula_rules.transpose, bind),
    dce=_drop_dead_results,
)
