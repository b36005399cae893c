"""Each of a model's weights: its shape, its format, and how a mesh shares it."""

from typing import Any

import jax
from jax.sharding import PartitionSpec

from tessella._frozen import Frozen
from tessella.chips._formats import BLOCK_FLOATS
from tessella.llm._formats import Formats
from tessella.llm._kernels import COLUMNS, ROWS
from tessella.llm.architectures._description import Architecture, DecoderLayer

_SHARED = {"out": (ROWS, COLUMNS), "down": (ROWS, COLUMNS), "router": (COLUMNS, None)}


class Weight(Frozen):
    name: str
    shape: tuple[int, ...]
    """Of one layer's."""
    axes: tuple[Any, ...]
    """The mesh's, for its last ones."""
    group: str = "activation"
    part: str = "weight"
    layers: range | None = None
    """Several are stacked."""

    @property
    def whole_shape(self) -> tuple[int, ...]:
        is_stacked = self.layers is not None and len(self.layers) > 1
        return (len(self.layers or ()), *self.shape) if is_stacked else self.shape

    @property
    def spec(self) -> PartitionSpec:
        return PartitionSpec(*[None] * (len(self.whole_shape) - len(self.axes)), *self.axes)

    def abstract(self, formats: Formats) -> jax.ShapeDtypeStruct:
        """A block float's values are held in float32."""
        stored = getattr(formats, self.group)
        return jax.ShapeDtypeStruct(
            self.whole_shape, "float32" if stored in BLOCK_FLOATS else stored
        )


def weight_layout(
    shapes: Architecture, vocabulary: int, chips: int = 1, residual: Any = COLUMNS
) -> dict[str, Any]:
    """A tree of `Weight`s. `layers` has a dictionary for each layer of each stage's pattern.

    Args:
        vocabulary: with its padding. A tied head is a second copy, with a layout of its own.
        residual: the mesh's axes that share its width.
    """
    width = shapes.width
    words = (COLUMNS,) if width % chips else ((COLUMNS, ROWS),)
    layout = {
        "words": Weight("words", (shapes.vocabulary, width), words),
        "first norm": [
            Weight("first norm", (width,), (residual,), part=p) for p in shapes.norm_parts
        ],
        "layers": [
            [
                layer_layout(shapes, x, stage.indices(i), residual)
                for i, x in enumerate(stage.pattern)
            ]
            for stage in shapes.stages
        ],
        "head": Weight("head", (width, vocabulary), ((ROWS, COLUMNS),), "head"),
    }
    if shapes.has_learned_positions:
        layout["positions"] = Weight("positions", (shapes.max_positions, width), (residual,))
    return layout


def layer_layout(
    shapes: Architecture, layer: DecoderLayer, layers: range, residual: Any = COLUMNS
) -> dict[str, Any]:
    own: dict[str, Any] = {}
    for name, size in shapes.norms.items():
        over = () if name in ("q norm", "k norm") else (residual,)
        own[name] = [Weight(name, (size,), over, part=p, layers=layers) for p in shapes.norm_parts]
    for name, (group, shape) in shapes.matrices(layer).items():
        axes = _SHARED.get(name, (COLUMNS, ROWS))
        own[name] = Weight(name, shape, axes, group, layers=layers)
        if name in shapes.biased:
            row = (*shape[:-2], shape[-1])
            own[f"{name} bias"] = Weight(name, row, axes[1:], part="bias", layers=layers)
    if shapes.has_sinks:
        own["sinks"] = Weight("sinks", (shapes.heads,), (ROWS,), part="", layers=layers)
    return own
