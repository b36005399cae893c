"""`from_torch`: a PyTorch module as a JAX function and its weights."""

from collections.abc import Callable
from typing import Any

from tessella.frontends._extras import extra


def from_torch(
    module: Any, /, *args: Any, **kwargs: Any
) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Returns `fn` and `weights`, where `fn(weights, *args, **kwargs)` is the module in plain JAX.

    `weights` has a copy of each floating-point tensor of `module.state_dict()`, under the same
    name, and a tied one under its first name only. Other buffers are constants of `fn`. A module on
    the meta device gives `jax.ShapeDtypeStruct`s, which `profile` takes.

    Each submodule's ops are in a scope, as in `encoder/layer.0/attention`. Transformers' output
    objects become dicts, without their caches. Given inputs of other shapes, or other keywords,
    `fn` traces the module again. It needs the `torch` extra.

    Args:
        module: a `torch.nn.Module`, after `.eval()`.
        *args: example inputs, as tensors, arrays or shapes. Their values are not read.
        **kwargs: likewise.
    """
    extra("torch", "torch")
    from tessella.frontends.torch._function import imported

    return imported(module, args, kwargs)
