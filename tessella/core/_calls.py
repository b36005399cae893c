"""From a public function's arguments to a priced primitive, and back to a placed result."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tessella._textbook import ACTIVATIONS
from tessella.arrays import _placement as placement
from tessella.arrays._grid_sharded import GridShardedArray
from tessella.arrays._memory_config import DRAM_MEMORY_CONFIG
from tessella.arrays._placement import block_float_of, is_on_tiles, is_placed
from tessella.chips._description import Device
from tessella.chips._formats import BLOCK_FLOATS
from tessella.core import _meshes
from tessella.core._arguments import checked_choice, checked_flag
from tessella.core._arrays import as_array, check_type, home_beside
from tessella.core._body import Body
from tessella.core._located import location
from tessella.core._patterns import recipe_of
from tessella.core._priced import Priced
from tessella.core._scope import Settings
from tessella.core._stock import FIDELITIES, OPTIONS, Choice, StockOp
from tessella.core._tensor import Tensor
from tessella.core.exact._chip import Recipe
from tessella.core.exact._exact import called
from tessella.errors import PlacementError, TileMemoryError, UnsupportedError, _ArgumentError


class PublicCall:
    """The first operand decides the result's kind and format. A bias or a mask may be None."""

    def __init__(self, operands: Mapping[str, Any], device: Any, interpret: Any) -> None:
        self._given = {
            name: x for name, x in operands.items() if x is not None or name not in ("bias", "mask")
        }
        self.chip: Device = placement.common_device(self._given.items(), device)
        self.arrays = {name: as_array(name, x) for name, x in self._given.items()}
        for name, array in self.arrays.items():
            if name != "mask":
                check_type(name, array, self.chip)
        self.interpret = checked_flag("interpret", interpret)
        if self.chip.family == "ipu":
            self.refuse_to_interpret()

    def refuse_to_interpret(self) -> None:
        if self.interpret:
            raise UnsupportedError(
                "only Tensix's matmul and softmax programs carry data, so this one cannot be "
                "interpreted; leave out interpret=True"
            )

    def tensor(self, name: str, shape: Sequence[int]) -> Tensor:
        """The operand, as a kernel that sees it in that shape finds it."""
        x = self._given[name]
        if not isinstance(x, GridShardedArray):
            return Tensor(tuple(shape), self.arrays[name].dtype.name)
        where = location(x)
        return Tensor(tuple(shape), str(x.data_format), where.home, where.in_banks)

    def bound(
        self,
        cls: type[StockOp],
        fn: Callable[..., jax.Array],
        recipe: Callable[[Any], Recipe],
        shapes: Mapping[str, Sequence[int]],
        result_shape: Sequence[int],
        options: Mapping[str, Any],
        *,
        memory_config: Any,
        data_format: Any = None,
        finish: Callable[[Any], StockOp] = lambda op: op,
        activates: type[StockOp] | None = None,
        **fields: Any,
    ) -> Any:
        """`fn` takes the operands by their names. `recipe` takes the op.

        An option that is None is left open. Under a derivative, the kernel that `activates`
        applies the activation.
        """
        names, (x, *_) = list(self.arrays), self._given.values()
        stored = str(block_float_of(x) or self.arrays[names[0]].dtype.name)
        if data_format is not None:
            stored = self.chip._checked_dtype("data_format", data_format)

        def wide(*arrays: jax.Array) -> list[jax.Array]:
            return [fn(**dict(zip(names, arrays, strict=True)))]

        def finished(y: jax.Array) -> list[jax.Array]:
            y = ACTIVATIONS[activation](y) if activation else y
            return [y.astype(arrays[0].dtype if stored in BLOCK_FLOATS else stored)]

        activation = fields.get("activation")
        arrays = _meshes.varying_alike(list(self.arrays.values()))
        body = Body.of(lambda *given: finished(*wide(*given)), *arrays)
        (made,) = body.closed.out_avals
        for name, aval in zip(
            (*names, "the result"), (*map(jax.typeof, arrays), made), strict=True
        ):
            _check_room(name, aval, self.chip)
        config = placement.result_config(x, memory_config, keeps_shape=cls.keeps_sharding)
        if stored in BLOCK_FLOATS:
            config = config or DRAM_MEMORY_CONFIG
        home = home_beside(x, "the result", config, self.chip, made.shape)
        given = {
            name: _checked(name, value) for name, value in options.items() if value is not None
        }
        left_open = [Choice(n) for n in dict.fromkeys((*OPTIONS, *options)) if n not in given]
        if not config and not any(map(is_placed, self._given.values())):
            left_open.append(Choice.MEMORY)
        op = cls(
            operands=tuple(self.tensor(name, shapes[name]) for name in names),
            result=Tensor(tuple(result_shape), stored, home),
            device=self.chip,
            left_open=tuple(left_open),
            **fields | given,
        )
        op = finish(
            dataclasses.replace(op, **{n: v for n, v in op.defaults().items() if n in left_open})
        )
        settings = Settings(self.chip, op.math_fidelity, op.fp32_accumulate, activations=stored)
        op, apart = self._on_tiles(op), None
        if activates and activation:
            plain = dataclasses.replace(op, activation=None)
            first = Priced(plain, Body.of(wide, *arrays), settings, recipe=recipe(plain))
            own = {"operands": op.results, "result": op.result, "tiles": op.tiles}
            price = op.launching(activates, name=activation, left_open=op.left_open, **own)
            rest = Body(jax.make_jaxpr(finished)(*first.result_types()))
            second = Priced(price, rest, settings, recipe=recipe_of(price, rest))
            apart = Body.of(lambda *given: second.bind(*first.bind(*given)), *arrays)
        (y,) = called(Priced(op, body, settings, apart, recipe(op)), *arrays)
        return placement.placed_as(x, y, config, self.chip, BLOCK_FLOATS.get(stored))

    def _on_tiles(self, op: StockOp) -> StockOp:
        (name, x), *others = self._given.items()
        if not any(map(is_on_tiles, self._given.values())):
            return op
        is_alike = is_on_tiles(x) and all(
            is_on_tiles(y) and y.tiles == x.tiles for _, y in others[:1]
        )
        if op.shard_rank is None or not is_alike or jnp.ndim(x.array) <= op.shard_rank:
            raise PlacementError(
                f"{op.name} works on a TileShardedArray only if it is a softmax or a matmul, of "
                f"whole rows or matrices on the same tiles; pass {name}.array"
            )
        location(x)  # which refuses a Tensix chip
        return op.for_shards(x.tiles)


def _check_room(name: str, aval: Any, chip: Device) -> None:
    """Refuses only what no format could hold: a policy may narrow it, and plans are made lazily."""
    shape = _meshes.shape_on_chip(aval)
    room = chip._dram_bytes + chip.num_tiles * chip._usable_memory
    if not _meshes.is_symbolic(shape) and math.prod(shape) // 2 > room:
        raise TileMemoryError(
            f"{name} has shape {shape}, which in no format fits the {room:,} bytes of {chip}; "
            "cut it up, or shard it over a mesh"
        )


def _checked(name: str, value: Any) -> Any:
    if name == "math_fidelity":
        return checked_choice(name, value, FIDELITIES)
    return value if name.endswith(("_size", "_w")) else checked_flag(name, value)


def check_mask(mask: jax.Array | None, shape: tuple[int, ...]) -> None:
    if mask is None:
        return
    sizes = zip(mask.shape[::-1], shape[::-1], strict=False)
    if mask.ndim > len(shape) or any(own not in (1, size) for own, size in sizes):
        raise _ArgumentError(f"mask has shape {mask.shape}; give it one that broadcasts to {shape}")
    if mask.dtype != bool and not jnp.issubdtype(mask.dtype, jnp.floating):
        raise _ArgumentError(
            f"mask is {mask.dtype}; pass mask.astype(bool) to select, or floats to be added"
        )


def checked_activation(name: Any) -> str | None:
    return None if name is None else checked_choice("activation", name, ACTIVATIONS)
