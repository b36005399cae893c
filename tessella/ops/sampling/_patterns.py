"""Selects the kernel of a sort, a top-k or an argmax."""

from collections.abc import Iterator

from tessella.core._patterns import NodeRequest, Selection, selection
from tessella.core.graph._graph import GraphNode, Subject
from tessella.ops.sampling._op import Ranking


@selection("top_k", "sort")
def _ranking(request: NodeRequest) -> Selection:
    x, axis = request.inputs[0], request.params.get("dimension", -1)
    width, kept = x.shape[axis], request.outputs[0].shape[axis]
    first, *more = (each.tensor((x.size // max(width, 1), kept)) for each in request.outputs)
    arrays = {"operands": (x.tensor((first.shape[0], width)),), "result": first}
    return Selection(
        Ranking.open(request.device, name=request.name, more_results=tuple(more), **arrays)
    )


def searches_in(found: Subject) -> Iterator[GraphNode]:
    """Yields the reductions that are JAX's argmax or argmin, and of which only that is read."""
    for node in found.named("reduce"):
        if node.params.get("by") in ("argmax", "argmin") and len(axes := node.params["axes"]) == 1:
            counter = node.inputs[1].producer
            counts = counter and counter.name == "iota" and counter.params["dimension"] == axes[0]
            if counts and not found.readers[node.outputs[0]]:
                yield node


@selection("argmax")
def _search(request: NodeRequest) -> Selection:
    return argmax(request)


def argmax(request: NodeRequest) -> Selection:
    """Returns the kernel for a search, or for any reduction of values with their indices."""
    x, indices = request.inputs[0], request.outputs[-1]
    rows = indices.size
    arrays = {
        "operands": (x.tensor((rows, x.size // max(rows, 1))),),
        "result": indices.tensor((rows, 1)),
    }
    name = "argmin" if request.params.get("is_least") else "argmax"
    is_of_pages = request.name == "argmax" and not x.stored.is_placed
    op = Ranking.open(request.device, name=name, is_of_pages=is_of_pages, **arrays)
    return Selection(op, results=(len(request.outputs) - 1,))
