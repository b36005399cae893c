"""The one protocol of all that a chip can be asked to launch.

The clock, the compiler and the reports know an op only through these members:

- `name`, `strategy`, `device`, `shape`, `dtype`, `operands` and `results` serve reports, and say
  where its arrays lie.
- `programs`, `variants` and `way_out` give its timing and its fit. Variants have the same bits.
- `values`, `result_types`, `sized`, `batched`, `jvp`, `transpose` and `pruned` are the rules of its
  primitive, which `_primitive.py` registers.
- `substitutes` and `fusions` find it in an offloaded function, and `backward` prices a derivative.
- `exact_match`, `recipe` and `known_bits` give the chip's values, and say how they are known.
- `expanded`, `sharded`, `tuned` and `config` are the launches that it stands for, the choices of a
  plan, and their names in ttnn.

`RowOp` (`ops/rows/`), `Linear` (`_primitive.py`) and `StockOp` (`_stock.py`) supply most of them.
`tile_map` implements `Op` itself.
"""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

from jax.interpreters import mlir

from tessella.chips._description import Device
from tessella.core import _meshes
from tessella.core._body import Body
from tessella.core._plans import check_fit
from tessella.core._primitive import Rules
from tessella.core._scope import Settings
from tessella.core._tags import MODELLED, TTSIM, XLA, Tag, registered
from tessella.core._tensor import Home, Tensor
from tessella.core._ttnn_text import memory_options
from tessella.core.graph._graph import Graph, GraphNode, Match, Subject
from tessella.sim._program import Program


class Op(Tag, Rules):
    """Holds all that its timing depends on, and no data.

    It is also the parameter of its primitive. Until it is `sized`, it need not know its shapes.
    """

    if TYPE_CHECKING:  # each may be a field, a constant or a property

        @property
        def name(self) -> str: ...
        @property
        def strategy(self) -> str: ...
        @property
        def device(self) -> Device: ...
        @property
        def shape(self) -> tuple[int, ...]: ...
        @property
        def dtype(self) -> str: ...
        @property
        def operands(self) -> tuple[Tensor, ...]: ...
        @property
        def results(self) -> tuple[Tensor, ...]: ...

    # Timing

    has_large_programs: ClassVar[bool] = False
    """Then few of them are cached."""
    only_moves: ClassVar[bool] = False
    """Then no format is foreign to the chip."""
    joins_chips: ClassVar[bool] = False
    """Then it waits for the chips of the collective that its values are made with."""

    @abc.abstractmethod
    def programs(self) -> Sequence[Program]:
        """The launches of one of the `variants`, in order."""

    def variants(self) -> Sequence[Self]:
        """The ways to do it with the same bits. Raises if none applies to the chip."""
        return [self]

    def way_out(self) -> str:
        """What a user can do if no variant fits."""
        return "use more cores, or a smaller array"

    def expanded(self) -> Sequence[Op]:
        """The kernels that one call launches, which a report lists apart."""
        return [self]

    def config(self) -> dict[str, str]:
        """What a port would pass to ttnn, as source text."""
        return memory_options(self.results[-1], self.device) if self.results else {}

    @property
    def extents(self) -> tuple[int, ...]:
        """The sizes by which it is near a published timing, or not."""
        return math.prod(self.shape[:-1]), math.prod(self.shape[-1:])

    @property
    def published_kind(self) -> str:
        """The group of published timings that it has been compared with, if any."""
        return ""

    @property
    def result_tiles(self) -> tuple[int, ...] | None:
        """The tiles that its results are sharded over."""
        return None

    @property
    def only_loads(self) -> bool:
        """Then it is free for an input of the program, which the host puts in place."""
        return False

    @property
    def is_empty(self) -> bool:
        """An empty array takes no launch."""
        return math.prod(self.shape) == 0

    # Being found in an offloaded function

    @classmethod
    def substitutes(cls, graph: Graph, policy_at: Callable[[GraphNode], Any]) -> Iterable[Match]:
        """Before differentiation: what it replaces, with its own values. The best come first."""
        return ()

    @classmethod
    def fusions(cls, found: Subject) -> Iterable[Match]:
        """In both stages: the nodes that it is priced for, which keep their values."""
        return ()

    def backward(self, varied: Sequence[bool]) -> Op | None:
        """The kernel that gives the gradients of these operands, if it has one.

        That takes the results' cotangents, and then this one's operands.
        """
        return None

    def for_members(self, size: int, mapped: Sequence[bool]) -> Op:
        """For a batch, of which each member has its own of the `mapped` operands."""
        raise NotImplementedError(f"{self.name} has a batching rule of its own")

    # Having the chip's values

    computes_exactly: ClassVar[Collection[str]] = ()
    """The equations that `exact_match` is asked about, besides the op's own primitive."""
    has_weights: ClassVar[bool] = False
    """Whether one of its operands takes a policy's `weights`."""

    def is_matrix(self, operand: int) -> bool:
        """Returns whether the operand at that place is the one."""
        return self.has_weights and operand == 1

    @classmethod
    def exact_match(cls, node: GraphNode, found: Subject) -> Match | None:
        """Returns a match with the node first, the op as its price, and a `Recipe` as its function.

        If the recipe is not known, the function is None. The node then keeps XLA's arithmetic,
        and reads and writes the policy's formats.
        """
        return None

    def recipe(self, body: Body) -> Callable[..., Any] | None:
        """For one of its `fusions`, or for its `backward`."""
        return None

    @property
    def rounds(self) -> bool:
        """Whether it has arithmetic. If it only moves or selects, XLA's values are the chip's."""
        return not self.only_moves

    def pinned(self) -> Self:
        """With nothing left open that changes a bit."""
        return self

    def known_as(self, bits: str) -> Self:
        """With values that are known so well at best."""
        return self

    @property
    def best_bits(self) -> str:
        return MODELLED if self.only_moves else XLA

    @property
    def runs_beside(self) -> bool:
        """On cores of its own: it waits only for its operands, and only its readers wait for it."""
        return False

    @property
    def is_like_ttsims(self) -> bool:
        """Whether such formats and options were compared with ttsim."""
        return False

    @property
    def known_bits(self) -> str:
        return MODELLED if self.best_bits == TTSIM and not self.is_like_ttsims else self.best_bits

    # Being planned with its neighbours

    @property
    def can_move(self) -> bool:
        """Whether `offload` says where its arrays are, and in which format."""
        return False

    def within(self, settings: Settings) -> Self:
        """With these for the options that its caller left open."""
        return self

    def relocated(self, operands: Sequence[Tensor], results: Sequence[Tensor]) -> Self:
        raise NotImplementedError(f"{self.name} stays where its caller put it")

    def sharded(self, homes: Sequence[Home]) -> Iterable[Self]:
        """Its kernels for sharded arrays, if the first operand is at one of these homes."""
        return ()

    def tuned(self) -> Iterable[Self]:
        """The settings that are worth a simulation in a plan. None changes a bit."""
        return [self]

    # Being a primitive

    @property
    def primitive_name(self) -> str:
        return self.kind

    def sized(self, *avals: Any) -> Tag:
        """What one chip is asked to do for such operands."""
        return self

    def whole_axes(self, rank: int) -> Iterable[int]:
        """The first operand's axes that no mesh may cut."""
        return ()

    def check(self, *avals: Any) -> None:
        if not _meshes.is_symbolic(avals[0].shape) and isinstance(op := self.sized(*avals), Op):
            check_fit(op)

    def tag(self, ctx: mlir.LoweringRuleContext) -> Tag:
        avals: Any = ctx.avals_in
        return _meshes.why_unpriced(ctx, self.whole_axes(avals[0].ndim)) or self.sized(*avals)


def op_classes() -> list[type[Op]]:
    return [cls for cls in registered.values() if issubclass(cls, Op)]
