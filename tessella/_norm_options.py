"""The keyword arguments that the norms and their twins share. `layer_norm` describes them."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypedDict, TypeVar, cast

from tessella.arrays._memory_config import MemoryConfig
from tessella.arrays._quantized import Quantizer
from tessella.chips._description import DeviceLike

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Options(TypedDict, total=False):
    """Those that leave a result of x's own type."""

    eps: float
    strategy: str
    device: DeviceLike
    interpret: bool
    zero_centered_gamma: bool
    transpose_out: bool
    kcat_pages: int | None
    lean: bool
    sfpu_broadcast: bool
    math_fidelity: str | None
    fp32_accumulate: bool | None
    approximate: bool | None
    gamma_layout: str | None
    axis_name: str | tuple[str, ...] | None


class PlacingOptions(Options, total=False):
    memory_config: MemoryConfig | None


class NormOptions(PlacingOptions, total=False):
    quantize: Quantizer | None


_ORDER = (
    *("eps", "strategy", "device", "interpret", "memory_config", "zero_centered_gamma"),
    *("transpose_residual", "transpose_out", "kcat_pages", "lean", "sfpu_broadcast"),
    *("math_fidelity", "fp32_accumulate", "approximate", "gamma_layout", "quantize", "axis_name"),
)
_FLAGS = ("interpret", "zero_centered_gamma", "transpose_out", "sfpu_broadcast")
DEFAULTS = cast(
    NormOptions,
    dict.fromkeys(NormOptions.__annotations__)
    | dict.fromkeys(_FLAGS, False)
    | {"strategy": "auto", "lean": True},
)


def with_options(*, eps: float) -> Callable[[_Function], _Function]:
    """Gives a function all of its `**options`, and shows them in its signature."""
    defaults = DEFAULTS | {"eps": eps}

    def decorate(fn: Any) -> Any:
        @functools.wraps(fn)
        def completed(*args: Any, **kwargs: Any) -> Any:
            if unknown := sorted(kwargs.keys() - signature.parameters.keys()):
                raise TypeError(
                    f"{fn.__name__}() got an unexpected keyword argument {unknown[0]!r}"
                )
            return fn(*args, **defaults | kwargs)

        own, kind = inspect.signature(fn), inspect.Parameter.KEYWORD_ONLY
        shown = {name: each for name, each in own.parameters.items() if name != "options"} | {
            name: inspect.Parameter(name, kind, default=defaults.get(name), annotation=hint)
            for name, hint in NormOptions.__annotations__.items()
        }
        last = [shown.pop(name) for name in _ORDER if name in shown]
        ordered = [*shown.values(), *last]
        signature = cast(Any, completed).__signature__ = own.replace(parameters=ordered)
        return completed

    return decorate
