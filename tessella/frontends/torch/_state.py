"""Sorts a module's tensors into weights and constants."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch._subclasses import FakeTensorMode

from tessella.errors import UnsupportedError, _ArgumentError
from tessella.frontends.torch._arrays import has_values, narrowed, shape_of, to_numpy


def check_module(module: Any) -> None:
    if not isinstance(module, torch.nn.Module):
        raise _ArgumentError(
            f"from_torch takes a torch.nn.Module, not {type(module).__name__}; write "
            "from_torch(module, *example_inputs)"
        )
    for path, part in module.named_modules():
        name = f"{path} of {type(module).__name__}" if path else type(module).__name__
        if part.training:
            raise _ArgumentError(f"{name} is in training mode; call .eval() on the module first")
        if "quantized" in type(part).__module__ or getattr(part, "is_quantized", False):
            raise UnsupportedError(
                f"{name} is quantised; pass it unquantised, and choose formats with a Policy"
            )


def tensors_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Returns its parameters and buffers. A tied one is there under each of its names."""
    named = module.named_parameters, module.named_buffers
    return {name: tensor for each in named for name, tensor in each(remove_duplicate=False)}


def weight_names(module: torch.nn.Module) -> dict[str, str]:
    """Maps each name of a weight to its first.

    Integers are constants wherever they have values, so that `grad` takes all the weights.
    """
    saved = {id(tensor) for tensor in module.state_dict(keep_vars=True).values()}
    first: dict[int, str] = {}
    return {
        name: first.setdefault(id(tensor), name)
        for name, tensor in tensors_of(module).items()
        if not has_values(tensor) or (id(tensor) in saved and _is_inexact(tensor))
    }


def _is_inexact(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def weights_of(module: torch.nn.Module) -> dict[str, Any]:
    def converted(name: str) -> Any:
        if not has_values(tensor := tensors[name]):
            return shape_of(tensor)
        with jax.ensure_compile_time_eval():
            return jnp.asarray(narrowed(to_numpy(tensor), name))

    tensors = tensors_of(module)
    return {name: converted(name) for name in dict.fromkeys(weight_names(module).values())}


@contextlib.contextmanager
def on_cpu(module: torch.nn.Module) -> Iterator[None]:
    """Within this, each tensor of another device, such as `meta`, is a CPU's without values."""
    stores = [store for part in module.modules() for store in (part._parameters, part._buffers)]
    moved = [
        (s, name, x) for s in stores for name, x in s.items() if x is not None and not x.is_cpu
    ]
    with FakeTensorMode():
        fakes = {id(x): torch.empty(x.shape, dtype=x.dtype, device="cpu") for *_, x in moved}
        for _, _, x in moved:
            if isinstance(x, torch.nn.Parameter):
                fakes[id(x)] = torch.nn.Parameter(fakes[id(x)], x.requires_grad)
    try:
        for store, name, x in moved:
            store[name] = fakes[id(x)]
        yield
    finally:
        for store, name, x in moved:
            store[name] = x
