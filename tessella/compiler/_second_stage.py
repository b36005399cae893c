"""The second stage, after vmap, grad and remat: from a function's StableHLO to its plan."""

from typing import Any

from tessella.compiler._from_stablehlo import from_stablehlo
from tessella.compiler.passes._absorbing import arranged, grouped
from tessella.compiler.passes._formats import with_formats
from tessella.compiler.passes._freeing import with_frees
from tessella.compiler.passes._fusing import fused, simplified, without_dead_nodes
from tessella.compiler.passes._head_launches import with_head_launches
from tessella.compiler.passes._heads import with_heads
from tessella.compiler.passes._layouts import with_layouts
from tessella.compiler.passes._masks import with_masks
from tessella.compiler.passes._padding import with_clean_padding
from tessella.compiler.passes._pages import with_pages
from tessella.compiler.passes._pictures import with_pictures
from tessella.compiler.passes._selecting import selected
from tessella.compiler.plan._ir import Host, Plan
from tessella.core._scope import Settings
from tessella.core._tags import XLA
from tessella.core.graph._orders import ordered


def planned(symbols: Any, function: str, settings: Settings) -> Plan:
    """Returns the plan of one of a module's functions."""
    device = settings.device
    graph = from_stablehlo(symbols, function, settings)
    graph = fused(simplified(graph, device), device)
    graph = arranged(without_dead_nodes(grouped(graph, device)), device)
    graph = without_dead_nodes(with_heads(ordered(graph, is_lowered=True), device))
    plan = selected(graph, settings)
    plan = with_formats(with_pictures(plan) if device.family == "tensix" else plan, settings)
    if device.family == "tensix":
        plan = with_pages(with_head_launches(with_masks(plan)))
        plan = with_clean_padding(with_layouts(plan) if settings.optimize else plan)
    return with_frees(plan)


def lacking_kernels(plan: Plan) -> str:
    """Says which ops are left to the host, if any that work on arrays are."""
    steps = (step for body in plan.nested() for step in body.body if isinstance(step, Host))
    lacking = (s for s in steps if s.lacks_kernel and any(y.size > 1 for y in s.outputs))
    names = ", ".join(sorted(set(map(_name, lacking))))
    return names and (
        f"offload has no kernel for {names}, so the count leaves that out as host work; write it "
        "with other ops, or call it outside offload"
    )


def lacking_bits(plan: Plan) -> str:
    """Says which kernels keep XLA's values, if any do."""
    launches = (each for each in plan.launches() if each.can_move or each.bound)
    # The transposes around a scan have its bits, but no arithmetic.
    kernels = (
        op for each in launches for op in each.kernels if op.rounds or type(op) is type(each.op)
    )
    names = ", ".join(sorted({op.name for op in kernels if op.known_bits == XLA}))
    return names and (
        f"the chip's arithmetic for {names} is not known, so the values are XLA's; write it with "
        "other ops, or leave out strict=True"
    )


def _name(step: Host) -> str:
    attributes = step.site.op.attributes if step.site else {}
    is_custom = "call_target_name" in attributes
    return str(attributes["call_target_name"].value) if is_custom else step.meaning.name
