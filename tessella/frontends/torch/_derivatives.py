"""Keeps what a module says about its gradients, which export would lose."""

import inspect
import traceback
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import torch

from tessella.errors import UnsupportedError


def detach_what_has_no_grad(root: torch.fx.GraphModule) -> None:
    """Detaches the results of each `no_grad` block, since decomposing it leaves only its ops."""
    switch = torch.ops.higher_order.wrap_with_set_grad_enabled
    for module in root.modules():
        blocks = module.graph.find_nodes(op="call_function", target=switch)
        for result in (each for block in blocks if not block.args[0] for each in list(block.users)):
            if isinstance(result.meta.get("val"), torch.Tensor):
                with module.graph.inserting_after(result):
                    detached = module.graph.call_function(torch.ops.aten.detach.default, (result,))
                detached.meta = dict(result.meta)
                result.replace_all_uses_with(detached, detached.__ne__)
        if blocks:
            module.recompile()


class OwnBackwards(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Lists each `autograd.Function` that is called. Export keeps only its forward pass."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not torch.is_grad_enabled():
            for frame, _line in traceback.walk_stack(inspect.currentframe()):
                if frame.f_code is torch.autograd.Function.apply.__code__:
                    self.names.add(frame.f_locals["cls"].__name__)
        return function(*args, **kwargs or {})


def refusing(functions: Collection[str], inputs: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """Returns the inputs, which refuse a derivative if the module calls any such function."""
    if not functions:
        return inputs

    @jax.custom_jvp
    def same(x: jax.Array) -> jax.Array:
        return x

    @same.defjvp
    def refuse(*_: Any) -> Any:
        raise UnsupportedError(
            f"{min(functions)} has a backward of its own, which torch.export leaves out; to take a "
            "gradient, write it with ordinary ops and detach()"
        )

    return list(map(same, inputs))
