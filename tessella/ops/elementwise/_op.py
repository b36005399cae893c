"""One operation on each element, or one of the chains that the vendors have a kernel for."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Self

from tessella.core._body import Body
from tessella.core._op import Op
from tessella.core._stock import StockOp
from tessella.core._tags import Included
from tessella.core._tensor import Home, Tensor
from tessella.core.exact._chip import Recipe
from tessella.core.graph._algebra import arrays, behind
from tessella.core.graph._graph import GraphNode, Match, Subject
from tessella.core.graph._vocabulary import ELEMENTWISE
from tessella.core.programs._products import activation_of
from tessella.core.programs._streams import elementwise_program
from tessella.numerics.tensix._unary import TABULATED
from tessella.ops.elementwise._matches import Chain, activations, dropouts
from tessella.ops.elementwise._values import BINARY, UNARY, elementwise
from tessella.sim._program import Program
from tessella.sim.machines._stock_prices import SIMPLE

_TIMED = ("add", "sub", "mul", "div", "scaled_add", "exp", "relu", "sqrt", "silu", "gelu_tanh")
_WITH_RECIPES = (
    *(*BINARY, "add_any", "square", "integer_pow", "cast"),
    *("exp", "sqrt", "tanh", "sigmoid"),
)
_EXACT = ("simple", "cast", "copy", "relu", "relu6")
_KEYS = ("random_seed", "random_split", "random_fold_in")


class Elementwise(StockOp):
    """Its `activation` is taken of the first operand of a product, or of the result of a sum."""

    kind, computes = "elementwise", tuple(ELEMENTWISE)
    computes_exactly = (*ELEMENTWISE, "integer_pow")

    @classmethod
    def select(cls, node: GraphNode, **fields: Any) -> StockOp | None:
        """It works on arrays as they are stored, whatever shape they are seen in."""
        (result,), shape = node.outputs, node.outputs[0].view.shape
        whole = [each for each in node.inputs if each.tensor().size > 1]
        if "operands" not in fields and all(each.view.shape == shape for each in whole) and whole:
            shape = whole[0].stored_shape()
            operands = tuple(x.tensor(shape if x in whole else None) for x in node.inputs)
            fields |= {"operands": operands, "result": result.tensor(shape)}
        return super().select(node, **fields)

    @classmethod
    def fusions(cls, found: Subject) -> Iterator[Match]:
        for chain in itertools.chain(activations(found), dropouts(found), _scaled_adds(found)):
            (result,), operands = chain.last.outputs, tuple(x.tensor() for x in chain.inputs)
            fields = {"name": chain.name, "activation": chain.activation, "operands": operands}
            price = cls.open(found.device, result=result.tensor(), **fields)
            yield Match(chain.last, chain.inputs, chain.inner, price)
        for node in found.named("random_bits"):
            made = node.outputs[0].tensor()
            yield Match(
                node, [], [], cls.open(found.device, name="random", operands=(), result=made)
            )
        # The host works out keys.
        yield from (Match(node, [], [], Included()) for node in found.named(*_KEYS))

    @classmethod
    def exact_match(cls, node: GraphNode, found: Subject) -> Match | None:
        """Under a policy's format, the model's own casts do nothing."""
        is_free = node.name == "cast" and (
            node.settings.activations or node.inputs[0].dtype == node.outputs[0].dtype
        )
        if is_free or not node.inputs or "float" not in node.inputs[0].dtype:
            return None
        op = cls.select(node, name=ELEMENTWISE.get(node.name, "mul"))
        is_known = node.name in _WITH_RECIPES and node.params.get("y", 2) == 2
        return Match(node, node.inputs, [], op, function=elementwise if is_known else None)

    def recipe(self, body: Body) -> Recipe | None:
        is_known = self.name in (*UNARY, "mul") and len(body.closed.in_avals) == len(self.operands)
        return elementwise if is_known else None

    @property
    def rounds(self) -> bool:
        return super().rounds and self.name not in (*SIMPLE, *_EXACT)

    @property
    def is_like_ttsims(self) -> bool:
        if self.name == "cast":
            return self.device.family == "tensix" and self.result.dtype in self.device.dtypes
        has_scalar = self.name != "mul" and any(each.size == 1 for each in self.operands)
        is_compared = self.name in (*BINARY[:3], *TABULATED) and not self.activation
        return self.is_bfloat16 and is_compared and not has_scalar

    def backward(self, varied: Sequence[bool]) -> Op | None:
        op = None if self.is_backward else self.differentiated(varied[: len(self.operands)])
        return op.relocated(op.operands[:1], op.results) if op and self.name == "dropout" else op

    def for_members(self, size: int, mapped: Sequence[bool]) -> Self:
        def member(tensor: Tensor, is_own: bool = True) -> Tensor:
            return dataclasses.replace(tensor, shape=(size if is_own else 1, *tensor.shape))

        operands = [member(*each) for each in zip(self.operands, mapped, strict=False)]
        return self.relocated(operands, list(map(member, self.results)))

    def sharded(self, homes: Sequence[Home]) -> Iterator[Self]:
        """All its arrays are cut alike, and worked on in place."""
        if all(each.size in (1, self.result.size) for each in self.operands):
            for home in homes:
                operands = [x.at(home) if x.size > 1 else x for x in self.operands]
                yield self.relocated(operands, [each.at(home) for each in self.results])

    @property
    def operations(self) -> list[str]:
        """A derivative takes the function again, and a little arithmetic for each gradient."""
        name = self.name.removesuffix("_backward")
        own = ["random", "select"] if name == "dropout" else [activation_of(self, name)]
        if self.activation and self.activation != "relu":  # the packer does that
            own.append(activation_of(self, self.activation))
        is_smooth = self.is_backward and name not in ("relu", "relu6", "dropout")
        return [*own, *["fma", "mul"] * is_smooth, *["mul"] * len(self.more_results)]

    @property
    def published_kind(self) -> str:
        return super().published_kind if self.name in ("cast", *_TIMED) else ""

    def tensix(self) -> list[Program]:
        return [elementwise_program(self)]


def _scaled_adds(found: Subject) -> Iterator[Chain]:
    """a + s * b is one vertex on an IPU."""
    for add in found.named("add") if found.is_lowered and found.device.family == "ipu" else ():
        for a, product in (add.inputs, add.inputs[::-1]):
            if (multiply := product.producer) and multiply.name == "mul":
                factors = [x for x in arrays(multiply) if behind(x, []).size > 1]
                if len(factors) == 1:
                    yield Chain("scaled_add", add, [a, *factors], [multiply])
