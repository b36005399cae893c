"""Traces a module with `torch.export`, down to the ops that the table has."""

import contextlib
import dataclasses
import functools
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import torch
from torch._decomp import decomposition_table
from torch.export.graph_signature import InputKind, OutputKind

from tessella.errors import TessellaError, UnsupportedError
from tessella.frontends.torch import _derivatives, _state, _trees
from tessella.frontends.torch._arrays import has_values, numpy_dtype, shape_of
from tessella.frontends.torch._failures import explained
from tessella.frontends.torch._program import Program
from tessella.frontends.torch.ops import rule_for

_PLAIN = (bool, int, float, complex, str)


class Input(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def jax_dtype(self) -> Any:
        return jax.dtypes.canonicalize_dtype(numpy_dtype(self.dtype))


@dataclasses.dataclass(frozen=True)
class Exported:
    weights: list[tuple[str, jax.ShapeDtypeStruct]]
    """The name and the type of each weight that it reads."""
    results: Callable[[Sequence[jax.Array]], Any]
    """It takes those weights and then the inputs' arrays, and gives the module's result."""


class _Flat(torch.nn.Module):  # type: ignore[misc]
    """A module whose inputs and results are only tensors, which is all that export takes."""

    def __init__(self, module: Any, leaves: Sequence[Any], arguments: Callable[..., Any]) -> None:
        super().__init__()
        self.module = module
        self.with_tensors: Any = lambda tensors: arguments(_filled(leaves, tensors))
        # Export restores a module's attributes, so what the trace finds is kept in a closure.
        found: list[Any] = []
        self.keep = found.append
        self.found: Any = lambda: found[-1]

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        args, kwargs = self.with_tensors(tensors)
        with _derivatives.OwnBackwards() as watch:
            result = self.module(*args, **kwargs)
        leaves, structure = jax.tree.flatten(_trees.plain(result))
        for other in (x for x in leaves if not isinstance(x, (torch.Tensor, *_PLAIN))):
            raise UnsupportedError(
                f"{type(self.module).__name__} returns a {type(other).__name__}; return tensors, "
                "or tuples, lists, dicts or dataclasses of them"
            )
        described = [x if isinstance(x, _PLAIN) else Input(x.shape, x.dtype) for x in leaves]
        self.keep((described, structure, watch.names))
        return tuple(x for x in leaves if isinstance(x, torch.Tensor))


def exported(module: Any, leaves: Sequence[Any], arguments: Callable[..., Any]) -> Exported:
    """Traces one call of the module.

    Args:
        leaves: those of the call's arguments, with an `Input` for each tensor.
        arguments: gives the call's `args` and `kwargs` from its leaves.
    """
    flat, name = _Flat(module, leaves, arguments), type(module).__name__
    traced = _traced(flat, [x for x in leaves if isinstance(x, Input)])
    signature, nodes = traced.graph_signature, list(traced.graph.nodes)
    tensors, weight_names = _state.tensors_of(module), _state.weight_names(module)
    weights, constants, inputs = {}, {}, []
    for spec, node in zip(signature.input_specs, nodes, strict=False):
        own = (spec.target or "").removeprefix("module.")
        if spec.kind == InputKind.USER_INPUT:
            inputs.append(node)
        elif own in weight_names:
            weights[node] = weight_names[own], shape_of(tensors[own])
        else:
            constants[node] = tensors[own] if own in tensors else traced.constants[spec.target]
            if not has_values(constants[node]):
                raise UnsupportedError(f"{own} of {name} has no values; register it as a buffer")
    returned = []
    for spec, node in zip(signature.output_specs, nodes[-1].args[0], strict=True):
        if spec.kind == OutputKind.USER_OUTPUT:
            returned.append(node)
        elif spec.kind != OutputKind.USER_INPUT_MUTATION:
            raise UnsupportedError(
                f"{name} changes {str(spec.target).removeprefix('module.')} when it is called, "
                "which a JAX function cannot; take that state as an input, and return the new one"
            )
    weights = {node: weight for node, weight in weights.items() if node.users}
    program = Program(traced.graph_module, [*weights, *inputs], constants, returned, name)
    described, structure, own_backwards = flat.found()

    def results(arrays: Sequence[jax.Array]) -> Any:
        made = program(*_derivatives.refusing(own_backwards, arrays))
        return structure.unflatten(_filled(described, made))

    return Exported(list(weights.values()), results)


def _filled(leaves: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
    left = iter(arrays)
    return [next(left) if isinstance(x, Input) else x for x in leaves]


def _traced(flat: _Flat, inputs: Sequence[Input]) -> Any:
    try:
        with _quiet(), torch.inference_mode(False), torch.enable_grad(), _state.on_cpu(flat):
            tensors = tuple(torch.empty(x.shape, dtype=x.dtype, device="cpu") for x in inputs)
            program = torch.export.export(flat, tensors, strict=False)
            _derivatives.detach_what_has_no_grad(program.graph_module)
            return program.run_decompositions(_decompositions())
    except (TessellaError, MemoryError):
        raise
    except Exception as error:  # the module's own code can raise anything
        raise explained(error, flat.module) from error


@functools.cache
def _decompositions() -> dict[Any, Any]:
    """Returns torch's own, of each op that the table lacks."""
    others = {
        op: decomposition
        for op, decomposition in decomposition_table.items()
        if isinstance(op, torch._ops.OpOverload) and op.namespace == "aten"
        if not op._schema.is_mutable and torch.Tag.nondeterministic_seeded not in op.tags
    }
    every = others | dict(torch.export.default_decompositions().items())
    return {op: decomposition for op, decomposition in every.items() if not rule_for(op)}


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Export warns of its own internals, and prints a whole graph before it raises."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
