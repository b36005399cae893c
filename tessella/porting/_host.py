"""The NumPy for the steps that the host does: views, and arithmetic on a few numbers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tessella.compiler.plan._ir import Alias, Host, Launch
from tessella.core._meaning import Permuted
from tessella.core._stored import Array
from tessella.core._ttnn_calls import number_text
from tessella.porting._refusals import refusal

_SAME_ELEMENTS = (
    *("reshape", "broadcast_in_dim", "cast", "copy", "sharding_constraint", "optimization_barrier"),
)
_FUNCTIONS = {
    **{
        name: f"np.{name}" for name in ("add", "maximum", "minimum", "abs", "sign", "floor", "ceil")
    },
    **{name: f"np.{name}" for name in ("exp", "log", "sqrt", "tanh", "square", "power")},
    **{name: f"np.logical_{name}" for name in ("and", "or", "not")},
    "sub": "np.subtract",
    "mul": "np.multiply",
    "div": "np.divide",
    "negate": "np.negative",
    "rsqrt": "1 / np.sqrt",
    "select": "np.where",
    "cast": "np.asarray",
    "LT": "np.less",
    "LE": "np.less_equal",
    "GT": "np.greater",
    "GE": "np.greater_equal",
    "EQ": "np.equal",
    "NE": "np.not_equal",
}


def view_text(step: Launch | Alias | Host, x: Array, y: Array, starts: Sequence[Any]) -> str | None:
    """Returns what follows the elements of x to give those of y, or None if y is no view of x.

    Args:
        starts: the values of the step's other inputs, or None for each that is not known.
    """
    meaning: Any = step.meaning
    params, whole = getattr(meaning, "params", {}), f".reshape{x.extent or (1,)}"
    is_one_row = meaning.name == "bias" and meaning.attributes()["by"] == ("add",)
    if meaning.name in _SAME_ELEMENTS or is_one_row:
        are_alike = x.dtype == y.dtype or ("float" in x.dtype and "float" in y.dtype)
        return "" if are_alike else None
    if meaning.name == "transpose":
        order = meaning.orders[0] if isinstance(meaning, Permuted) else params["permutation"]
        axes = [axis for axis in order if x.extent[axis] > 1]
        return "" if axes == sorted(axes) else f"{whole}.transpose{tuple(order)}"
    if meaning.name == "slice":
        bounds = (params[name] for name in ("start_indices", "limit_indices", "strides"))
        cuts = [f"{a}:{b}" + f":{gap}" * (gap > 1) for a, b, gap in zip(*bounds, strict=True)]
    elif meaning.name == "dynamic_slice" and all(each is not None for each in starts):
        firsts = np.clip(starts, 0, np.subtract(x.shape, y.shape))
        cuts = [f"{first}:{first + size}" for first, size in zip(firsts, y.shape, strict=True)]
    else:
        return None
    cuts = [cut if size > 1 else ":" for cut, size in zip(cuts, x.extent, strict=True)]
    return f"{whole}[{', '.join(cuts)}]"


def arithmetic_text(step: Launch | Alias | Host) -> tuple[str, str]:
    """Returns the text before and after the step's operands."""
    params, y = getattr(step.meaning, "params", {}), step.outputs[0]
    name = params["direction"] if step.meaning.name == "compare" else step.meaning.name
    if not all(x.size for x in (*step.inputs, y)):
        raise refusal(step, "an array is empty; pass an example that has elements")
    if name not in _FUNCTIONS or ("int" in y.dtype and name in ("div", "and", "or", "not")):
        raise refusal(step, "the host would have to do it between launches; leave it out")
    cast = "harness.bfloat16" if y.dtype == "bfloat16" else numpy_type(y.dtype)
    return f"{cast}({_FUNCTIONS[name]}(", "))"


def numpy_type(dtype: str) -> str:
    return "np.bool_" if dtype == "bool" else "np.int32" if "int" in dtype else "np.float32"


def literal(value: Any, x: Array) -> str:
    """Returns the few numbers of a known array as source text."""
    numbers = np.asarray(value, np.float64)[tuple(map(slice, x.extent))]
    texts = [number_text(float(each), x.dtype) for each in numbers.ravel()]
    return texts[0] if len(texts) == 1 else f"np.reshape([{', '.join(texts)}], {x.extent})"
