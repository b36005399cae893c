"""A kernel that a chip can be asked to launch, with its arrays, its options and its programs.

An op is one of three things that the compiler keeps apart. Its `Meaning` (`_meaning.py`) says what
is computed, and its patterns (`_patterns.py`) find it in a function. The op itself holds only what
timing reads, so equal layers share one simulation.

`StockOp` (`_stock.py`) is the base of the vendors' kernels. `PrimitiveOp` is the base of those that
are JAX primitives themselves, such as the norms.
"""

from __future__ import annotations

import abc
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

from jax.interpreters import mlir

from tessella.chips._description import Device
from tessella.core import _meshes
from tessella.core._primitive import Rules
from tessella.core._scope import Settings
from tessella.core._tags import MODELLED, TTSIM, XLA, Tag, registered
from tessella.core._tensor import Home, Tensor, Tiles
from tessella.core._timing import check_fit, timing
from tessella.core._ttnn_text import memory_options
from tessella.sim._program import Program

if TYPE_CHECKING:
    from tessella.core._meaning import Meaning
    from tessella.core._stored import Array
    from tessella.core.exact._chip import Recipe

_LEAST_BUFFER_BYTES = 32 * 1024
"""ttnn 0.66.0's reshards and elementwise kernels took up to 28 kB, even between shards."""


class Op(Tag, abc.ABC):
    """A frozen record of all that a kernel's timing depends on. It holds no data."""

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

    @property
    def primitive_name(self) -> str:
        """The name that it has in a jaxpr."""
        return self.kind

    # Timing

    has_large_programs: ClassVar[bool] = False
    """Whether its programs are so large that the cache should keep only a few."""
    only_moves: ClassVar[bool] = False
    """Whether it only moves bytes, so that no format is foreign to the chip."""
    joins_chips: ClassVar[bool] = False
    """Whether it waits for the chips of the collective that its values are made with."""

    @abc.abstractmethod
    def programs(self) -> Sequence[Program]:
        """Returns the tile programs of one of the `variants`, in the order in which they run."""

    def variants(self) -> Sequence[Self]:
        """Returns the ways to run it that give the same bits. Raises if none suits the chip."""
        return [self]

    def way_out(self) -> str:
        """Says what a user can do if no variant fits."""
        return "use more cores, or a smaller array"

    def expanded(self) -> Sequence[Op]:
        """Returns the kernels that one call runs, which a report lists apart."""
        return [self]

    def guards(self) -> Sequence[Op]:
        """Returns the kernels that a port adds for unusual inputs. Only its own time has them."""
        return ()

    def config(self) -> dict[str, str]:
        """Returns what a port would pass to ttnn, as source text."""
        return memory_options(self.results[-1], self.device) if self.results else {}

    def temporaries(self) -> Sequence[int]:
        """Returns the bytes on a core of each tensor that one call makes in L1, and frees again.

        ttnn allocates them in this order, and then the results.
        """
        made = (y for kernel in self.expanded()[:-1] for y in kernel.results)
        return [y.bytes_on_a_core for y in made if y.home]

    def buffer_bytes(self) -> int:
        """Returns the L1 that one call needs below all tensors, for its kernels' buffers."""
        return max(_LEAST_BUFFER_BYTES, *map(_buffer_bytes, self.expanded()))

    def small_l1_bytes(self) -> int:
        """Returns what ttnn keeps for this call in its small L1, until the card is closed."""
        return 0

    def reads_rows(self, operand: int) -> bool:
        """Returns whether it takes that operand row-major, and not in pages."""
        return False

    def in_memory(self) -> Sequence[Tensor]:
        """Returns its operands in the shapes in which its programs read them."""
        return self.operands

    @property
    def extents(self) -> tuple[int, ...]:
        """The sizes that say whether it is near a published timing."""
        return math.prod(self.shape[:-1]), math.prod(self.shape[-1:])

    @property
    def published_kind(self) -> str:
        """The group of published timings that it has been compared with, if any."""
        return ""

    @property
    def published_options(self) -> tuple[str, ...]:
        """What a published timing must share with it, since it selects other code or routes."""
        largest = max(self.operands, key=lambda each: each.size, default=None)
        if largest is None or self.device.family == "ipu":
            return ()
        return ("float32",) * (largest.dtype == "float32") + ("sharded",) * bool(largest.shard)

    @property
    def result_tiles(self) -> Tiles | None:
        """The tiles that its results are sharded over."""
        return None

    @property
    def only_loads(self) -> bool:
        """Whether it is free for an input of the program, which the host puts in place."""
        return False

    @property
    def runs_beside(self) -> bool:
        """Whether it has cores of its own. It then waits only for its operands."""
        return False

    @property
    def is_empty(self) -> bool:
        """Whether its array has no elements, and so takes no launch."""
        return math.prod(self.shape) == 0

    # Transformations of a fused kernel

    def backward(self, varied: Sequence[bool]) -> Op | None:
        """Returns the kernel that gives the gradients of these operands, if there is one.

        That kernel takes the results' cotangents, and then this one's operands.
        """
        return None

    def for_members(self, size: int, mapped: Sequence[bool]) -> Op:
        """Returns the kernel for a batch, whose members each have their own `mapped` operands."""
        raise NotImplementedError(f"{self.name} has a batching rule of its own")

    def in_order(self, order: tuple[int, ...], shapes: Sequence[tuple[int, ...]]) -> Self:
        """Returns the kernel for an order that it takes, in which its inputs have those shapes."""
        return self

    # Bits

    contracts: ClassVar[bool] = False
    """Whether it is a matmul, a convolution or attention."""
    has_heads: ClassVar[bool] = False
    """Whether its arrays are a matrix for each head, which it can take apart and join itself."""
    has_weights: ClassVar[bool] = False
    """Whether one of its operands takes a policy's `weights`."""

    def is_matrix(self, operand: int) -> bool:
        """Returns whether the operand at that place is the one that takes a policy's `weights`."""
        return self.has_weights and operand == 1

    @property
    def writes_its_operands_format(self) -> bool:
        """Whether ttnn's call takes no `dtype`, so that another format takes a cast of its own."""
        return False

    @property
    def working_format(self) -> str | None:
        """The one format in which such a call reads its first operand and writes its results.

        It is the wider of the two, so only the cast after the call can round.
        """
        if not (self.writes_its_operands_format and self.device.family == "tensix"):
            return None
        ends = [x for x in (self.operands[0], self.results[-1]) if "float" in x.dtype]
        return max(ends, key=lambda x: x.page_bytes).dtype if ends else None

    @property
    def is_unbatched_product(self) -> bool:
        """Whether it multiplies by one matrix, which is what `jax.checkpoint`'s policies ask."""
        return False

    @property
    def rounds(self) -> bool:
        """Whether it has arithmetic. If it only moves or selects, XLA's values are the chip's."""
        return not self.only_moves

    def within(self, settings: Settings) -> Self:
        """Returns a copy that has these settings for the options that its caller left open."""
        return self

    def pinned(self) -> Self:
        """Returns a copy in which every option that affects the result's bits has a value."""
        return self

    def for_launch(self, meaning: Meaning, inputs: Sequence[Array]) -> Self:
        """Returns a copy that knows what its call needs of the launch, such as its weights."""
        return self

    def settled_as(self, kernel: Self) -> Self:
        """Returns a copy that has the other's value for every option that affects the bits."""
        return self.known_as(kernel.best_bits)

    def known_as(self, bits: str) -> Self:
        """Returns a copy whose values are known that well at best."""
        return self

    @property
    def best_bits(self) -> str:
        return MODELLED if self.only_moves else XLA

    @property
    def is_like_ttsims(self) -> bool:
        """Whether such formats and options were compared with ttsim."""
        return False

    @property
    def known_bits(self) -> str:
        return MODELLED if self.best_bits == TTSIM and not self.is_like_ttsims else self.best_bits

    # Layouts

    @property
    def can_move(self) -> bool:
        """Whether `offload` says where its arrays are, and in which format."""
        return False

    def relocated(self, operands: Sequence[Tensor], results: Sequence[Tensor]) -> Self:
        """Returns the same kernel for other arrays."""
        raise NotImplementedError(f"{self.name} stays where its caller put it")

    @property
    def takes_interleaved(self) -> bool:
        """Whether it may run on interleaved arrays. It may not if shards have given it its bits."""
        return True

    def sharded(self, homes: Sequence[Home]) -> Iterable[Self]:
        """Yields its kernels for sharded arrays, with the first operand at one of these homes."""
        return ()

    def with_weights_in_banks(self) -> Self | None:
        """Returns the kernel for a matrix that is sharded in DRAM, if it has one."""
        return None

    def tuned(self) -> Iterable[Self]:
        """Yields the settings that are worth a simulation in a plan. All give the same bits."""
        return [self]


class PrimitiveOp(Op, Rules):
    """An op that is also the parameter of its own primitive, and so has its own values.

    Until it is `sized`, it need not know its shapes.
    """

    holds_arithmetic: ClassVar[bool] = False
    """Whether its tag holds all of its arithmetic, so that a plan can compute it from that."""

    def attributes(self) -> Mapping[str, object]:
        """Returns what a printed plan shows of its meaning."""
        return {}

    @property
    def settles_layout(self) -> bool:
        """Whether its bits depend on its shards, so that `optimize` must choose those first."""
        return False

    @property
    def keeps_dtypes(self) -> bool:
        """Whether other kernels read its results in their own dtypes, whatever a policy says."""
        return False

    def in_formats(self) -> Recipe | None:
        """Returns its recipe for arrays in a policy's formats, if it can take those."""
        return None

    def sized(self, *avals: Any) -> Tag:
        """Returns what one chip is asked to do for such operands."""
        return self

    def whole_axes(self, rank: int) -> Iterable[int]:
        """Returns the first operand's axes that no mesh may cut."""
        return ()

    def check(self, *avals: Any) -> None:
        if not _meshes.is_symbolic(avals[0].shape) and isinstance(op := self.sized(*avals), Op):
            check_fit(op)

    def tag(self, ctx: mlir.LoweringRuleContext) -> Tag:
        avals: Any = ctx.avals_in
        return _meshes.why_unpriced(ctx, self.whole_axes(avals[0].ndim)) or self.sized(*avals)


def _buffer_bytes(kernel: Op) -> int:
    arrays = sum(x.bytes_on_a_core for x in (*kernel.operands, *kernel.results))
    return 0 if kernel.is_empty else max(timing(kernel).peak_tile_bytes - arrays, 0)


def op_classes() -> list[type[Op]]:
    return [cls for cls in registered.values() if issubclass(cls, Op)]
