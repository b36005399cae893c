"""A port's norms. On Tensix they are ttnn's, as its language models set them up."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from tessella.chips._description import PAGE
from tessella.llm.port._deployment import Deployment
from tessella.llm.port._placing import Placing, launched
from tessella.ops.collective._op import Collective
from tessella.ops.norm._op import Norm


def options(deployment: Deployment) -> dict[str, Any]:
    """Returns the keywords of a norm."""
    chip = deployment.system.chip
    if chip.family != "tensix":
        return {"device": chip}
    return {
        "device": chip,
        "strategy": "ttnn",
        "math_fidelity": "HiFi4" if deployment.formats.activation == "float32" else "HiFi2",
        "fp32_accumulate": True,
        "gamma_layout": "row_major",
    }


def spread(
    placing: Placing,
    deployment: Deployment,
    norm: Callable[..., Any],
    weights: Sequence[jax.Array],
    x: jax.Array,
    chips: int,
) -> jax.Array:
    """Returns the norm of this chip's columns, with pages of statistics from the other chips."""
    dtype, pages = deployment.formats.activation, (x.size // x.shape[-1], PAGE)
    near = placing.tensor(pages, dtype, placing.interleaved(pages)).home
    fields: Any = {"source": near, "target": near, "dtype": dtype, "shape": pages}
    statistics = Collective(
        "all_gather", 1, placing.chip, chips=chips, workers=placing.link_workers, **fields
    ).routed()
    with jax.named_scope("collectives"):
        x = launched(statistics, lambda x: x, x)
    x = placing.declared(x, placing.stream(x.shape))  # only the statistics have moved
    price = Norm(
        inputs=tuple((role, dtype) for role in ("x", "gamma", "beta")[: 1 + len(weights)]),
        outputs=(("y", dtype),),
        shape=x.shape,
        eps=deployment.shapes.eps,
        subtracts_mean=deployment.shapes.norm == "layer_norm",
        **options(deployment),
    )
    y: jax.Array = launched(price, lambda x, weights: norm(weights, x), x, weights)
    return y
