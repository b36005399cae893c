"""One operation on each element, or one of the chains that the vendors have a kernel for."""

from collections.abc import Iterator, Sequence

from tessella.core._stock import StockOp
from tessella.core.graph._graph import GraphNode, Match
from tessella.core.graph._passes import scaled_array
from tessella.core.programs._streams import elementwise_program
from tessella.ops.elementwise._activations import activations
from tessella.sim._program import Program
from tessella.sim.machines._stock_prices import SIMPLE

_TIMED = ("add", "sub", "mul", "div", "scaled_add", "exp", "relu", "sqrt", "silu", "gelu_tanh")
_UNTIMED = ("square", "fma", "rsqrt", "tanh", "sigmoid", "gelu", "reciprocal", "power", *SIMPLE)
_LIKE_EXP = ("log", "log_plus_one", "exponential_minus_one", "erf", "erfc", "sine", "cosine")


class Elementwise(StockOp):
    kind, computes = "elementwise", ("cast", *_TIMED, *_UNTIMED, *_LIKE_EXP)

    @classmethod
    def fusions(cls, nodes: Sequence[GraphNode]) -> Iterator[Match]:
        yield from activations(nodes)
        for add in (n for n in nodes if n.name == "add" and n.settings.device.family == "ipu"):
            for a, product in (add.inputs, add.inputs[::-1]):
                if (multiply := product.stored.producer) and (b := scaled_array(multiply)):
                    yield Match(add, [a, b], [multiply], "scaled_add")
                    break

    @property
    def published_kind(self) -> str:
        return super().published_kind if self.name in ("cast", *_TIMED) else ""

    def tensix(self) -> list[Program]:
        return [elementwise_program(self)]
