"""Runs a function on each chip's part of a batch that explicit mesh axes shard.

That is the same function only if no op mixes the chips' parts, and if Python did nothing else with
the batch's size. So it is traced for the whole batch and for one part, and the two are compared.
"""

import functools
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from tessella.chips._description import Device
from tessella.core import _meshes
from tessella.core._arguments import Arguments
from tessella.core._op import Op
from tessella.core.graph._from_jaxpr import from_jaxpr
from tessella.core.graph._graph import Graph, GraphNode, Value
from tessella.core.graph._vocabulary import ELEMENTWISE, RESHAPES, SAME
from tessella.errors import UnsupportedError
from tessella.ops.rows._op import RowOp

_SHOWN_BY_SHARDINGS = frozenset(
    (*ELEMENTWISE, *RESHAPES, *SAME, "compare", "select", "integer_pow", "name")
) | {"dot_general", "reduce", "argmax", "argmin", "call", "scan", "while", "cond"}
"""If one of these mixes the parts, its results or those in its body lose a mesh axis."""
_ALONG_ONE_AXIS = {
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"), "axis"),
    **dict.fromkeys(("split", "stack", "unstack", "top_k"), "axis"),
    **dict.fromkeys(("concatenate", "sort"), "dimension"),
    "rev": "dimensions",
}
"""The parameter that says along which axes each works."""
_SIZES = ("shape", "new_sizes", "limit_indices", "slice_sizes")
"""These parameters shrink with the batch. The results' shapes stand for them."""


def is_sharded(arguments: Arguments) -> bool:
    """Returns whether explicit axes cut any of them, in a mesh that has no other axes."""
    avals = [jax.typeof(x) for x in jax.tree.leaves(arguments) if not isinstance(x, jax.Ref)]
    return any(map(_cutting, avals)) and _meshes.mesh_of(avals).are_all_axes_explicit


def on_each_part(
    chip: Device,
    offloaded: Callable[[Arguments], Any],
    plain: Callable[[Arguments], Any],
    arguments: Arguments,
) -> Any:
    """Calls `offloaded` on each chip's part if that is right for `plain`, and else on the whole."""
    mesh = _meshes.mesh_of(map(jax.typeof, jax.tree.leaves(arguments)))
    if 0 < chip._system_chips < mesh.size:
        raise UnsupportedError(
            f"the arguments are sharded over {mesh.size} devices, and {chip._system} has "
            f"{chip._system_chips} chips; use a smaller mesh, or a larger system"
        )
    with jax.sharding.use_abstract_mesh(mesh):
        whole, shapes = jax.make_jaxpr(plain, return_shape=True)(arguments)
    in_specs = (jax.tree.map(lambda x: jax.typeof(x).sharding.spec, arguments),)
    on_parts = functools.partial(_meshes.per_chip, mesh=mesh, in_specs=in_specs)
    parts: list[Any] = []
    try:
        trace = on_parts(lambda own: parts.append(jax.make_jaxpr(plain)(own)), out_specs=None)
        jax.eval_shape(trace, arguments)
    except Exception:  # it may name the batch's size or a mesh axis, in any way
        return offloaded(arguments)
    (part,) = parts
    has_same_constants = len(whole.consts) == len(part.consts) and all(
        map(_are_equal, whole.consts, part.consts)
    )
    if not (has_same_constants and _is_part(from_jaxpr(part.jaxpr), from_jaxpr(whole.jaxpr))):
        return offloaded(arguments)
    specs = [aval.sharding.spec for aval in whole.out_avals]
    out_specs = jax.tree.unflatten(jax.tree.structure(shapes), specs)
    return on_parts(offloaded, out_specs=out_specs)(arguments)


def _cutting(aval: Any) -> set[str]:
    return set(_meshes.cutting(aval, range(aval.ndim))) if hasattr(aval, "sharding") else set()


def _cut_axes(x: Value) -> set[int]:
    return {axis for axis in range(len(x.shape)) if _meshes.cutting(x.origin.aval, [axis])}


def _are_equal(a: Any, b: Any) -> bool:
    is_traced = isinstance(a, jax.core.Tracer) or isinstance(b, jax.core.Tracer)
    return a is b or (not is_traced and np.array_equal(a, b))


def _is_part(part: Graph, whole: Graph) -> bool:
    """Returns whether `part` does to each chip's arrays what `whole` does to all of them."""
    twins: dict[Value, Value] = {}

    def are_twins(own: list[Value], others: list[Value]) -> bool:
        return len(own) == len(others) and all(
            twins.setdefault(y, x) is x and _is_shard(x, y)
            for x, y in zip(own, others, strict=True)
        )

    def is_like(own: GraphNode, other: GraphNode) -> bool:
        return (
            (own.name, _plain(own.params)) == (other.name, _plain(other.params))
            and are_twins([*own.inputs, *own.outputs], [*other.inputs, *other.outputs])
            and _keeps_parts_apart(other)
            and len(own.regions) == len(other.regions)
            and all(map(_is_part, own.regions, other.regions))
        )

    return (
        len(part.nodes) == len(whole.nodes)
        and are_twins([*part.arguments, *part.constants], [*whole.arguments, *whole.constants])
        and all(map(is_like, part.nodes, whole.nodes))
        and are_twins(part.results, whole.results)
    )


def _is_shard(own: Value, whole: Value) -> bool:
    shape = _meshes.shape_on_chip(whole.origin.aval) if whole.shape else ()
    literals = (np.asarray(getattr(x.origin, "val", 0)).tobytes() for x in (own, whole))
    return (own.shape, own.dtype) == (shape, whole.dtype) and len(set(literals)) == 1


def _plain(params: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the parameters that are no shardings, functions or sizes."""

    def is_plain(value: Any) -> bool:
        kinds = (numbers.Number, str, Op)
        return all(isinstance(leaf, kinds) for leaf in jax.tree.leaves(value))

    named = ((name, value) for name, value in params.items() if "sharding" not in name)
    return {name: value for name, value in named if name not in _SIZES and is_plain(value)}


def _keeps_parts_apart(node: GraphNode) -> bool:
    """Returns whether no chip needs another's part, or to know which part it has."""
    read = set[str]().union(*(_cutting(x.origin.aval) for x in node.inputs))
    written = [_cutting(y.origin.aval) for y in node.outputs]
    if not read and not any(written):
        return True
    if node.name == "iota":
        return node.params["dimension"] not in _cut_axes(node.outputs[0])
    if node.origin.primitive.name == "custom_vjp_call":  # its backward pass has not been traced
        return False
    if not node.regions and node.name != "broadcast_in_dim" and any(w != read for w in written):
        return False
    if node.name in ("reshard", "sharding_constraint"):
        return len({x.origin.aval.sharding.spec for x in (*node.inputs, *node.outputs)}) == 1
    if node.name in _SHOWN_BY_SHARDINGS:
        return True
    x, y, params = node.inputs[0], node.outputs[0], node.params
    cut = _cut_axes(x)
    if node.name in _ALONG_ONE_AXIS:
        along = np.atleast_1d(params[_ALONG_ONE_AXIS[node.name]])
        return _cut_axes(y if node.name == "stack" else x).isdisjoint(along)
    if node.name == "gather":
        return cut <= set(params["dimension_numbers"].operand_batching_dims)
    if node.name == "conv_general_dilated":
        is_of_examples = cut == {params["dimension_numbers"].lhs_spec[0]}
        return is_of_examples and not _cut_axes(node.inputs[1]) and params["batch_group_count"] == 1
    if isinstance(params.get("op"), RowOp):
        return all(len(each.shape) - 1 not in _cut_axes(each) for each in node.inputs)
    if node.name.startswith("reduce_window_") or node.name in ("slice", "dynamic_slice", "pad"):
        padding = params.get("padding_config") or params.get("padding")
        return all(x.shape[i] == y.shape[i] and not (padding and any(padding[i])) for i in cut)
    return False
