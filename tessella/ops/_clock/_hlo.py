"""Small questions about StableHLO operations."""

from typing import Any, TypeAlias

from jax.extend.mlir import ir

# MLIR's own classes, whose type stubs differ between JAX versions.
Block: TypeAlias = Any
Operation: TypeAlias = Any
Value: TypeAlias = Any

SHADOW = "tessella.shadow"
"""The name that a tagged composite takes in a copy that must not be counted again."""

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


def is_token(value: Value) -> bool:
    return "token" in str(value.type)


def producer(value: Value) -> Operation | None:
    return None if isinstance(value.owner, ir.Block) else value.owner.operation


def constant_integer(value: Value) -> int | None:
    op = producer(value)
    if op is None or not isinstance(value.type.element_type, ir.IntegerType):
        return None
    if op.name == "stablehlo.constant":
        return int(ir.DenseIntElementsAttr(op.attributes["value"])[0])
    if op.name == "stablehlo.convert":
        number = constant_integer(op.operands[0])
        return number if number is not None and 0 <= number < 2**7 else None  # fits any integer
    return None


def trip_count(loop: Operation) -> int | None:
    """For a loop that counts up from a constant to a constant, as scan and fori_loop do."""
    condition, body = blocks(loop)
    test = producer(operations(condition)[-1].operands[0])
    if test is None or test.name != "stablehlo.compare":
        return None
    if "LT" not in str(test.attributes["comparison_direction"]):
        return None
    carried, updated = list(condition.arguments), operations(body)[-1].operands
    counter, bound = test.operands
    if counter not in carried:
        return None
    if bound in carried and updated[carried.index(bound)] == body.arguments[carried.index(bound)]:
        bound = loop.operands[carried.index(bound)]
    slot = carried.index(counter)
    step = producer(updated[slot])
    if step is None or step.name != "stablehlo.add" or step.operands[0] != body.arguments[slot]:
        return None
    start, stop, stride = map(constant_integer, (loop.operands[slot], bound, step.operands[1]))
    if start is None or stop is None or stride is None or stride < 1:
        return None
    return len(range(start, stop, stride))
