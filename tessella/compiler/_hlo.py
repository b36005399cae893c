"""Small questions about StableHLO operations."""

import math
import typing
from typing import Any, TypeAlias

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy

from tessella._jax_versions import mesh_axis_sizes
from tessella.core import _tags

# MLIR's own classes, whose type stubs differ between JAX versions.
Block: TypeAlias = Any
Operation: TypeAlias = Any
Value: TypeAlias = Any

MEASURE_SCOPE = "tessella_measure"
"""The name of the jitted function that `measure` counts."""
SHADOW = "tessella.shadow"
"""The name that a tagged composite takes in a copy that must not be counted again."""

_NAMES = {
    "f32": "float32",
    "bf16": "bfloat16",
    "f16": "float16",
    "f64": "float64",
    "i1": "bool",
    **{
        f"f8{name.upper()}": f"float8_{name}" for name in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz")
    },
}
_ANNOTATIONS = ("sdy.sharding_constraint", "sdy.reshard")

CALLEE_ATTRIBUTES = {"func.call": "callee", "stablehlo.composite": "decomposition"}


def operations(block: Block) -> list[Operation]:
    return [op.operation for op in block.operations]


def blocks(op: Operation) -> list[Block]:
    return [block for region in op.regions for block in region]


def attribute(op: Operation, name: str, default: Any = None) -> Any:
    return op.attributes[name].value if name in op.attributes else default


def composite_name(op: Operation) -> str:
    return str(attribute(op, "name")) if op.name == "stablehlo.composite" else ""


def called_functions(custom_call: Operation) -> list[str]:
    if "called_computations" not in custom_call.attributes:
        return []
    return [symbol.value for symbol in custom_call.attributes["called_computations"]]


def shardings(shard_map: Operation, name: str) -> list[Any]:
    return list(sdy.TensorShardingPerValueAttr(shard_map.attributes[name]).shardings)


def mesh_of(shard_map: Operation) -> Any:
    first, *_ = shardings(shard_map, "in_shardings") + shardings(shard_map, "out_shardings")
    return sdy.TensorShardingAttr(first).mesh_or_ref


def manual_axes(shard_map: Operation) -> list[str]:
    axes: Any = sdy.ManualAxesAttr(shard_map.attributes["manual_axes"])
    return list(axes)


def callee(op: Operation) -> str:
    return str(attribute(op, CALLEE_ATTRIBUTES[op.name]))


def ops_of(composite: Operation, symbols: Any) -> str:
    """Returns the function with the ordinary ops of a tagged composite.

    If it has a kernel's values, those ops are kept apart, under a `Replaced` tag.
    """
    inside = (each.operation for each in blocks(symbols[callee(composite)].operation)[0].operations)
    tagged = (each for each in inside if composite_name(each) in (_tags.COMPOSITE, SHADOW))
    replaced = (each for each in tagged if isinstance(_tags.tag_of(each), _tags.Replaced))
    return callee(next(replaced, composite))


def has_its_ops(composite: Operation) -> bool:
    """Returns whether a tagged composite stands for ordinary ops, which `ops_of` then gives."""
    return _tags.STANDS_FOR in composite.attributes["composite_attributes"]


def direction(compare: Operation) -> str:
    return str(compare.attributes["comparison_direction"]).rstrip(">")[-2:]


def shape_and_dtype(kind: Any) -> tuple[tuple[int, ...], str]:
    """An unknown size is negative. A dtype that is rare, or under a byte, gives one of its size."""
    if not isinstance(kind, ir.RankedTensorType):  # such as a token
        return (-1,), "uint8"
    shape, element = tuple(kind.shape), typing.cast(Any, kind.element_type)
    if str(element).startswith("complex"):
        return shape, f"complex{2 * element.element_type.width}"
    sign = "int" if str(element).startswith("i") else "uint"
    return shape, _NAMES.get(str(element), f"{sign}{8 * math.ceil(element.width / 8)}")


def splat(constant: Operation) -> float | None:
    """The constant's value, if it is the same float or integer everywhere."""
    is_complex = "complex" in str(constant.results[0].type)  # jaxlib cannot read those
    values: Any = None if is_complex else constant.attributes["value"]
    if not getattr(values, "is_splat", False):
        return None
    return float(values.get_splat_value().value)


def is_token(value: Value) -> bool:
    return "token" in str(value.type)


def _producer(value: Value) -> Operation | None:
    return None if isinstance(value.owner, ir.Block) else value.owner.operation


def is_program_input(value: Value) -> bool:
    """Of the outermost function, or of one that is being measured."""
    name = "" if _producer(value) else attribute(value.owner.owner.operation, "sym_name", "")
    return name == "main" or MEASURE_SCOPE in name


def _bare(value: Value) -> Value:
    """Under explicit mesh axes, JAX annotates every value with its sharding."""
    op = _producer(value)
    return _bare(op.operands[0]) if op is not None and op.name in _ANNOTATIONS else value


def _operands_if(value: Value, name: str) -> list[Value]:
    op = _producer(_bare(value))
    return [] if op is None or op.name != name else [_bare(operand) for operand in op.operands]


def constant_integer(value: Value) -> int | None:
    op = _producer(value := _bare(value))
    if op is None or not isinstance(value.type.element_type, ir.IntegerType):
        return None
    if op.name == "stablehlo.constant":
        return int(ir.DenseIntElementsAttr(op.attributes["value"])[0])
    if op.name == "stablehlo.case":  # `platform_dependent` maps a platform to a branch with one
        ends = (
            operations(block)[-1].operands[list(op.results).index(value)] for block in blocks(op)
        )
        given = set(map(constant_integer, ends))
        return given.pop() if len(given) == 1 else None
    if op.name not in ("stablehlo.convert", "stablehlo.clamp"):
        return None
    known = [number for number in map(constant_integer, op.operands) if number is not None]
    if len(known) < len(op.operands):
        return None
    if op.name == "stablehlo.clamp":
        return min(max(known[:2]), known[2])
    largest = 2 ** max(value.type.element_type.width - 1, 1)
    return known[0] if 0 <= known[0] < largest else None


def trip_count(loop: Operation) -> int | None:
    """For a loop that counts up from a constant to a constant, as scan and fori_loop do."""
    condition, body = blocks(loop)
    decision = _bare(operations(condition)[-1].operands[0])
    compared = _operands_if(decision, "stablehlo.compare")
    if not compared or direction(decision.owner) != "LT":
        return None
    (counter, bound), carried = compared, list(condition.arguments)
    updated = [_bare(value) for value in operations(body)[-1].operands]
    if counter not in carried:
        return None
    if bound in carried and updated[carried.index(bound)] == body.arguments[carried.index(bound)]:
        bound = loop.operands[carried.index(bound)]
    slot = carried.index(counter)
    added = _operands_if(updated[slot], "stablehlo.add")
    if not added or added[0] != body.arguments[slot]:
        return None
    start, stop, stride = map(constant_integer, (loop.operands[slot], bound, added[1]))
    if start is None or stop is None or stride is None or stride < 1:
        return None
    return len(range(start, stop, stride))


def meshes(module: Operation, symbols: Any) -> list[dict[str, int]]:
    """Returns the sizes of the axes of each mesh that the module names."""
    named = (op for op in operations(blocks(module)[0]) if op.name == "sdy.mesh")
    return [mesh_axis_sizes(op.attributes["mesh"], symbols) for op in named]
