"""StableHLO's collectives: what each asks of a chip."""

import math
from typing import Any

from jax.extend.mlir import ir

from tessella._jax_versions import replica_group_size
from tessella.chips._description import Device
from tessella.compiler import _hlo
from tessella.compiler._hlo import Operation
from tessella.core._tags import Included, Tag, Unpriced
from tessella.ops.collective._op import Collective
from tessella.ops.collective._programs import Kind
from tessella.ops.collective._routes import hops_and_load

_PRICED: dict[str, Kind] = {
    "stablehlo.all_gather": "all_gather",
    "stablehlo.reduce_scatter": "reduce_scatter",
    "stablehlo.all_reduce": "all_reduce",
    "stablehlo.collective_permute": "permute",
    "stablehlo.all_to_all": "all_to_all",
}
_UNPRICED = ("stablehlo.collective_broadcast",)
_AXES = ("all_gather_dim", "scatter_dimension", "split_dimension")
_MUTED = "tessella.muted"


def is_collective(op: Operation) -> bool:
    is_ragged = _hlo.attribute(op, "call_target_name") == "ragged_all_to_all"
    return (op.name in _PRICED or op.name in _UNPRICED or is_ragged) and _MUTED not in op.attributes


def mute(op: Operation) -> None:
    """Hides one of the clock's own collectives from the clock."""
    op.attributes[_MUTED] = ir.BoolAttr.get(True)


def tag(op: Operation, symbols: Any, device: Device) -> Tag:
    """Returns the op's kernel. It has none if it involves no other chip, or cannot be priced."""
    name = _PRICED.get(op.name)
    chips = 2
    if "replica_groups" in op.attributes:
        chips = replica_group_size(op.attributes["replica_groups"], symbols)
    hops, load = _permuted(op, symbols, device) if name == "permute" else (1, 1)
    if chips == 1 or not hops:
        return Included()
    if name is None or len(op.operands) != 1 or not op.operands[0].type.has_static_shape:
        kind = _hlo.attribute(op, "call_target_name", op.name.partition(".")[2])
        return Unpriced(
            f"this {kind} has no tile program; use measure() on the parts around it. all_gather, "
            "psum_scatter, psum, ppermute and all_to_all of fixed shapes are priced"
        )
    shape, dtype = _hlo.shape_and_dtype(op.operands[0].type)
    return Collective(
        name=name,
        shape=shape,
        dtype=dtype,
        axis=next((_hlo.attribute(op, each) for each in _AXES if each in op.attributes), 0),
        joined_axis=_hlo.attribute(op, "concat_dimension", 0),
        hops=hops,
        load=load,
        is_open=True,
        chips=chips,
        device=device,
    ).routed()


def _permuted(op: Operation, symbols: Any, device: Device) -> tuple[int, int]:
    """Its pairs count the devices of the whole mesh, in row-major order."""
    stored: Any = ir.DenseIntElementsAttr(op.attributes["source_target_pairs"])
    ends = list(stored)
    if ends[::2] == ends[1::2]:
        return 0, 0
    root = op
    while root.parent is not None:
        root = root.parent
    meshes = (tuple(sizes.values()) for sizes in _hlo.meshes(root, symbols))
    mesh = next((each for each in meshes if math.prod(each) > max(ends)), (max(ends) + 1,))
    pairs = list(zip(ends[::2], ends[1::2], strict=True))
    return hops_and_load(pairs, mesh, device)


def inside(function: Operation, symbols: Any) -> Operation | None:
    """The collective that a tagged one is made of."""
    for block in _hlo.blocks(function):
        for op in _hlo.operations(block):
            key = _hlo.CALLEE_ATTRIBUTES.get(op.name)
            callee = symbols[_hlo.attribute(op, key)].operation if key else op
            if found := op if op.name in _PRICED else inside(callee, symbols):
                return found
    return None
