"""Finds the queries, the keys and the values side by side in one array, or makes them so."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from tessella.compiler.plan._ir import Alias, Host, Launch, Plan, Step
from tessella.core._meaning import Ordinary
from tessella.core._op import Op
from tessella.core._stored import Array
from tessella.core._tensor import Tensor
from tessella.core.graph._lowered import types_of
from tessella.ops.matmul._op import Matmul
from tessella.ops.matmul._splits import k_block

_PLAIN_VIEWS = ("reshape", "cast", "sharding_constraint", "optimization_barrier")


class Projections:
    """The matmuls of one body."""

    def __init__(self, plan: Plan, prelude: list[Step], loaded: set[Array]) -> None:
        """Weights are joined at the end of the prelude, if they are among those that are loaded."""
        self._prelude, self._loaded = prelude, loaded
        self._makers = {y: step for step in plan.body for y in step.outputs}
        work = (step for step in plan.body if not isinstance(step, Alias))
        read = (*(x for step in work for x in step.reads()), *plan.results)
        self._readers = collections.Counter(x.stored for x in read)
        self.gone: set[Step] = set()
        """The launches that others have replaced."""

    def joined(self, arrays: Sequence[Array], attention: Launch, steps: list[Step]) -> Array | None:
        """Returns an array whose rows are those of the three in turn, and adds its steps.

        A matmul that stands for three has none of their scopes, but their attention's.
        """
        if len({x.stored for x in arrays}) == 1:
            return arrays[0].stored if self._are_its_columns(arrays) else None
        products = [self._product(x) for x in arrays]
        launches = [each for each in products if each]
        if len(launches) < len(arrays) or len(set(map(_likeness, launches))) > 1:
            return None
        self.gone.update(launches)
        first = dataclasses.replace(launches[0], site=attention.site)
        return self._widened([first, *launches[1:]], steps)

    def is_plain_view(self, x: Array) -> bool:
        """Returns whether it has all that is stored, in the same order."""
        names = (step.meaning.name for step in self._views(x))
        return all(name in _PLAIN_VIEWS for name in names) and x.dtype == x.stored.dtype

    def _views(self, x: Array) -> list[Alias]:
        """Returns the steps from the stored array to this view of it."""
        views: list[Alias] = []
        while isinstance(step := self._makers.get(x), Alias):
            views, x = [step, *views], step.inputs[step.outputs.index(x)]
        return views

    def _are_its_columns(self, arrays: Sequence[Array]) -> bool:
        """The model has one wide matmul already. NumPy's strides say where each part lies."""
        stored, start = arrays[0].stored, 0
        whole, width = np.empty(stored.shape, np.int8), stored.shape[-1]
        if stored not in self._makers or stored.size != sum(x.size for x in arrays):
            return False
        for x in arrays:
            part = whole
            for step in self._views(x):
                params: Any = getattr(step.meaning, "params", {})
                if step.meaning.name == "slice":
                    bounds = (
                        params[name] for name in ("start_indices", "limit_indices", "strides")
                    )
                    part = part[tuple(map(slice, *bounds))]
                elif step.meaning.name in _PLAIN_VIEWS:
                    part = part.reshape(step.outputs[0].shape)
                else:
                    return False
            rows = stored.size // width
            if x.size % rows:
                return False
            part, wanted = part.reshape(rows, -1), whole.reshape(rows, -1)[:, start:]
            is_there = part.ctypes.data == wanted.ctypes.data and part.strides[1] == 1
            if not (is_there and (rows == 1 or part.strides[0] == width)):
                return False
            start += part.shape[1]
        return True

    def _product(self, x: Array) -> Launch | None:
        launch = self._makers.get(x.stored)
        if not (isinstance(launch, Launch) and isinstance(op := launch.op, Matmul)):
            return None
        is_plain = isinstance(launch.meaning, Ordinary) and launch.meaning.name == "matmul"
        is_alone = self._readers[x.stored] == 1 and not x.stored.is_placed
        are_loaded = all(
            each.is_weight and not each.stored.is_placed and not each.is_broadcast
            for each in launch.inputs[1:]
        )
        is_dense = op.is_unbatched_product and not op.activation and launch.can_move
        is_dense &= not op.minimal  # whose bits depend on its width
        has_whole_heads = x.size == x.stored.size and self.is_plain_view(x)
        return (
            launch
            if is_plain and is_alone and are_loaded and is_dense and has_whole_heads
            else None
        )

    def _widened(self, launches: Sequence[Launch], steps: list[Step]) -> Array:
        first: Any = launches[0]
        inputs = [first.inputs[0]]
        for place in range(1, len(first.inputs)):
            parts = tuple(each.inputs[place] for each in launches)
            y = dataclasses.replace(
                _beside_each_other(parts),
                is_weight=True,
                narrowed_to=first.op.operands[place].dtype,
            )
            params = {"dimension": len(y.shape) - 1}
            meaning = Ordinary("concatenate", params, types_of([y]))  # type: ignore[list-item]
            step = Host(meaning=meaning, inputs=parts, outputs=(y,), site=first.site)
            (self._prelude if self._loaded.issuperset(parts) else steps).append(step)
            inputs.append(y)
        made = _beside_each_other([each.outputs[0] for each in launches])
        made = dataclasses.replace(made, matrix=made.shape)

        def widened(tensor: Tensor) -> Tensor:
            return dataclasses.replace(tensor, shape=(*tensor.shape[:-1], made.shape[-1]))

        a, *others = first.op.operands
        op = _with_its_block(first.op).relocated(
            [a, *map(widened, others)], [widened(first.op.result)]
        )
        meaning = dataclasses.replace(first.meaning, results=types_of([made]))  # type: ignore[list-item]
        fields = {"inputs": tuple(inputs), "outputs": (made,)}
        steps.append(dataclasses.replace(first, op=op, meaning=meaning, **fields))
        return made


def _beside_each_other(parts: Sequence[Array]) -> Array:
    shape = *parts[0].shape[:-1], sum(x.shape[-1] for x in parts)
    return Array(shape=shape, dtype=parts[0].dtype, narrowed_to=parts[0].format)


def _with_its_block(op: Matmul) -> Matmul:
    return dataclasses.replace(op, in0_block_w=k_block(op))


def _likeness(launch: Launch) -> tuple[object, ...]:
    """Returns what launches must share for one to give the bits of all: all but their widths."""
    op: Any = launch.op
    narrow = [dataclasses.replace(x, shape=x.shape[:-1]) for x in (*op.operands[1:], op.result)]
    kernel: Op = _with_its_block(op).relocated([op.operands[0], *narrow[:-1]], narrow[-1:])
    a, loads = launch.inputs[0], launch.bound and launch.bound.loads
    dtypes = [x.dtype for x in (*launch.inputs, *launch.outputs)]
    return kernel, a.stored, a.extent, a.size == a.stored.size or a, loads, *dtypes
