"""Everything that differs between the supported JAX versions, or leans on their internals."""

import math
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
from jax.extend.core import JaxprEqn, Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo
from jax.interpreters import mlir
from jax.interpreters import partial_eval as pe

_T = TypeVar("_T")

REMAT_PRIMITIVES = ("remat2", "checkpoint")
SAVED_AS_A_DOT = "scaled_matmul_wrapper"
"""JAX's dot policies save the results of any primitive of this name."""

DceRule = Callable[[list[bool], JaxprEqn], tuple[list[bool], JaxprEqn | None]]


def is_jitted() -> bool:
    return isinstance(jax.lax.add(0, 0), jax.core.Tracer)


def names_in_stack(eqn: JaxprEqn, kind: str) -> list[str]:
    """Returns the names of each `Scope` around the equation, or of each `Transform`."""
    stack: Any = eqn.source_info.name_stack.stack
    return [each.name for each in stack if type(each).__name__ == kind]


def is_unspecified(sharding: object) -> bool:
    """Returns whether a jit leaves that sharding to the compiler."""
    return type(sharding).__name__ == "UnspecifiedValue"


def is_checkify_effect(effect: object) -> bool:
    return type(effect).__name__ == "ErrorEffect"


def fusion_barrier(arrays: _T) -> _T:
    """Before JAX 0.12, XLA drops a barrier before it fuses, but keeps a loop of no trips."""
    if jax.__version_info__ >= (0, 12):
        return jax.lax.optimization_barrier(arrays)  # type: ignore[no-any-return]

    def never(state: tuple[Any, _T]) -> tuple[Any, _T]:
        runs, held = state
        return ~runs, jax.tree.map(lambda x: jax.numpy.where(runs, x.dtype.type(0), x), held)

    start = jax.lax.optimization_barrier(False), arrays
    return jax.lax.while_loop(lambda state: state[0], never, start)[1]


def register_dce(primitive: Primitive, rule: DceRule) -> None:
    """JAX 0.10 calls a rule with (used, eqn), and 0.12 with (used, live inputs, eqn)."""

    def adapted(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
        return rule(used, rest[-1])

    pe.dce_rules[primitive] = adapted


def size_mapped_first(leaf: Any) -> int | None:
    """The size of the axis that `vmap` has taken from the front of `leaf`, if it has."""
    is_mapped = isinstance(leaf, jax.core.Tracer) and getattr(leaf, "batch_dim", None) == 0
    return leaf.val.shape[0] if is_mapped else None


def scan_carries(scan: JaxprEqn) -> range:
    """Their places among its operands."""
    if "ft_in" not in scan.params:
        return range(
            scan.params["num_consts"], scan.params["num_consts"] + scan.params["num_carry"]
        )
    consts, carries, _ = map(len, scan.params["ft_in"].unpack())
    return range(consts, consts + carries)


def once_per_module(ctx: mlir.LoweringRuleContext, key: Hashable, make: Callable[[], _T]) -> _T:
    """State that lives as long as the lowering of one program."""
    cache: dict[Any, Any] = ctx.module_context.cached_primitive_lowerings
    if ("tessella", key) not in cache:
        cache["tessella", key] = make()
    value: _T = cache["tessella", key]
    return value


def device_count(ctx: mlir.LoweringRuleContext) -> int:
    """How many JAX devices the program being lowered runs on."""
    context: Any = ctx.module_context.axis_context
    return int(context.mesh.size if hasattr(context, "mesh") else context.num_devices)


def is_for_export(ctx: mlir.LoweringRuleContext) -> bool:
    return bool(ctx.module_context.lowering_parameters.for_export)


def mesh_axis_sizes(mesh: Any, symbols: Any) -> dict[str, int]:
    """Of an MLIR attribute that is a mesh, or the name of one."""
    if isinstance(mesh, ir.FlatSymbolRefAttr):
        mesh = symbols[mesh.value].mesh
    # JAX 0.12 puts a StableHLO mesh in replica groups, until the whole module has been lowered.
    dialect: Any = stablehlo if str(mesh).startswith("#stablehlo.") else sdy
    return {axis.name: axis.size for axis in map(dialect.MeshAxisAttr, dialect.MeshAttr(mesh).axes)}


def replica_group_size(groups: Any, symbols: Any) -> int:
    """JAX 0.10 lists each group's devices, and 0.12 names mesh axes."""
    if isinstance(groups, ir.DenseElementsAttr):
        return int(ir.ShapedType(groups.type).shape[1])
    dialect: Any = stablehlo
    named = dialect.ReplicaGroupMeshAxesAttr(groups)
    sizes = mesh_axis_sizes(named.mesh, symbols)
    return math.prod(sizes[dialect.AxisRefAttr(axis).name] for axis in named.axes)
