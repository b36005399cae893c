"""Says which equations of a traced function are kernels, and how the values of each are known."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.core import ShapedArray

from tessella.core._op import Op
from tessella.core._priced import Priced
from tessella.core._scope import Settings, settings_of
from tessella.core._tags import MODELLED, XLA
from tessella.core.exact._exact import Exact
from tessella.core.graph._flow import Flow
from tessella.core.graph._from_jaxpr import from_jaxpr
from tessella.core.graph._graph import Graph, GraphNode, Value
from tessella.core.graph._vocabulary import COPIES, ELEMENTWISE, RESHAPES, SAME
from tessella.sim.machines._stock_prices import SIMPLE

_NAMES = {
    **ELEMENTWISE,
    **dict.fromkeys(("scatter-add", "scatter-sub", "scatter-mul"), "scatter"),
    **dict.fromkeys(("reduce_window_max", "reduce_window_min"), "max_pool"),
    "reduce_window_sum": "avg_pool",
    "select_and_scatter_add": "max_pool_backward",
    "dot_general": "matmul",
    "conv_general_dilated": "conv2d",
    "integer_pow": "mul",
    "argmin": "argmax",
}
"""What a report calls the kernel of each node that has another name."""
_WITHOUT_ARITHMETIC = {
    *(*SIMPLE, "simple", "gather", "scatter", "scatter-max", "scatter-min", "sort", "top_k"),
    *("argmax", "argmin", "reduce_window_max", "reduce_window_min"),
}
_REARRANGING = {*RESHAPES, *SAME, *COPIES, "optimization_barrier", "name", "pvary", "device_put"}


class ComparedKernel(NamedTuple):
    name: str
    shape: tuple[int, ...]
    bits: str


class ComparedKernels:
    """Lists each op on a chip that works on floats, unless it only rearranges them."""

    def __init__(self, jaxpr: Any) -> None:
        self._graph = graph = _with_ruled_bodies(from_jaxpr(jaxpr))
        self._flow = Flow(graph)
        varying = self._flow.after([*graph.arguments, *graph.constants], _is_no_weight)
        self._nodes = {
            node: kernel
            for node, settings in _with_settings(graph, None)
            if (kernel := _bound(node) or (settings and _unbound(node, settings, varying)))
        }
        self._equations = {id(node.origin): kernel for node, kernel in self._nodes.items()}

    def __len__(self) -> int:
        return len(self._nodes)

    def at(self, eqn: Any) -> ComparedKernel | None:
        return self._equations.get(id(eqn))

    def results_with_xlas_values(self) -> list[bool]:
        """Returns whether each of the function's results depends on an op with XLA's values."""
        made = (x for n, kernel in self._nodes.items() if kernel.bits == XLA for x in n.outputs)
        after = self._flow.after(made)
        return [each in after for each in self._graph.results]


def _with_ruled_bodies(graph: Graph) -> Graph:
    """Makes a call of each function that is kept whole for the sake of its derivative rule."""
    for node in graph.nodes:
        if isinstance(op := node.params.get("op"), Exact) and not op.kernel:
            node.name, node.regions = "call", [from_jaxpr(op.body.closed.jaxpr)]
        node.regions = list(map(_with_ruled_bodies, node.regions))
    return graph


def _with_settings(
    graph: Graph, settings: Settings | None
) -> Iterator[tuple[GraphNode, Settings | None]]:
    for node in graph.nodes:
        if node.name in ("call", "scan", "while", "cond"):
            for region in node.regions:
                own = settings_of(node.params.get("name", ""))
                yield from _with_settings(region, own or settings)
        else:
            yield node, settings


def _is_no_weight(node: GraphNode) -> bool:
    return not getattr(getattr(node.params.get("op"), "where", None), "is_weight", False)


def _bound(node: GraphNode) -> ComparedKernel | None:
    """Returns the kernel whose values the node has been given, if it has."""
    op = node.params.get("op")
    op = op.kernel.op if isinstance(op, Exact) and op.kernel else op
    if not isinstance(op, Op) or op.only_moves:
        return None
    return ComparedKernel(op.name, op.shape or node.inputs[0].shape, op.known_bits)


def _unbound(node: GraphNode, settings: Settings, varying: set[Value]) -> ComparedKernel | None:
    """Returns the kernel that an ordinary op of an offloaded function is priced as, if any."""
    op, arrays = node.params.get("op"), [x for x in (*node.inputs, *node.outputs) if x.size > 1]
    has_floats = any("float" in x.dtype for x in arrays)
    if varying.isdisjoint(node.inputs) or not has_floats or _has_state(node):
        return None
    if isinstance(op, Priced) and isinstance(op.price, Op):
        name, shape = op.price.name, op.price.shape
        is_known = op.price.known_bits != XLA or (settings.values == "chip" and not op.price.rounds)
    elif (op and not isinstance(op, Priced)) or node.name in _REARRANGING or not node.outputs:
        return None
    else:
        name, shape = _NAMES.get(node.name, node.name), node.outputs[0].shape
        only_chooses = node.name in _WITHOUT_ARITHMETIC or name == "simple"
        is_known = settings.values == "chip" and only_chooses
    return ComparedKernel(name, shape, MODELLED if is_known else XLA)


def _has_state(node: GraphNode) -> bool:
    """Returns whether it has an effect, as on a Ref, and so must not be run twice."""
    are_arrays = (isinstance(x.origin.aval, ShapedArray) for x in (*node.inputs, *node.outputs))
    return bool(node.origin.effects) or not all(are_arrays)
