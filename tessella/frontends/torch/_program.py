"""An exported graph as a JAX function: a call of the table's rule for each op, in its scope."""

import contextlib
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import torch

from tessella.core._dotted_names import modules_in
from tessella.errors import UnsupportedError
from tessella.frontends.torch import _failures
from tessella.frontends.torch._arrays import shape_of, too_wide
from tessella.frontends.torch._constants import Constant, Constants, folded
from tessella.frontends.torch.ops import Known, rule_for, staged

_IN_THE_RESULTS_TYPE = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking")
_LARGEST_FACTOR = 2**16
"""An int64 that is multiplied by more is taken for a hash, which would overflow 32 bits."""


class Program:
    def __init__(
        self,
        module: torch.fx.GraphModule,
        arguments: Sequence[Any],
        constants: Mapping[Any, torch.Tensor],
        results: Sequence[Any],
        model: str,
    ) -> None:
        """Refuses a graph that the table cannot compute.

        Args:
            arguments: the placeholders that a call gives values to, in order.
            constants: the values of the others.
            model: the module's name, for errors.
        """
        self._arguments, self._results, self._model = arguments, results, model
        nodes = _needed(module.graph, results)
        tensors, converter = folded(nodes, constants, results), Constants()
        self._constants: dict[Any, Constant] = {
            node: converter.of(tensor, f"a constant of {self._place(node)}")
            for node, tensor in tensors.items()
            if isinstance(tensor, torch.Tensor)
        }
        self._bodies = {
            node: _of_body(getattr(module, node.target), model)
            for node in nodes
            if node.op == "get_attr"
        }
        self._ops = [node for node in nodes if node.op == "call_function" and node not in tensors]
        for node in self._ops:
            self._check(node)

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        shared: dict[Any, Known] = {}
        values: dict[Any, Any] = dict(zip(self._arguments, arrays, strict=True)) | self._bodies
        for node, (elements, shape) in self._constants.items():
            values[node] = shared.setdefault((id(elements), shape), Known(elements, shape))
        last_readers = {x: node for node in self._ops for x in node.all_input_nodes}
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            for node in self._ops:
                with contextlib.ExitStack() as scopes:
                    for name in _scope_of(node):
                        scopes.enter_context(jax.named_scope(name))
                    values[node] = self._computed(node, values)
                for x in node.all_input_nodes:
                    if last_readers[x] is node and x not in self._results:
                        del values[x]
            return [staged(values[node]) for node in self._results]

    def _computed(self, node: Any, values: Mapping[Any, Any]) -> Any:
        if node.target is operator.getitem:
            if (made := values[node.args[0]][node.args[1]]) is None:
                raise self._no_mapping(node.args[0], " for its indices")
            return made
        if (rule := rule_for(node.target)) is None:
            raise self._no_mapping(node)
        read = values.__getitem__ if rule.reads_constants else lambda x: staged(values[x])
        options = {k: v for k, v in node.kwargs.items() if k not in _IN_THE_RESULTS_TYPE}
        args, kwargs = torch.fx.map_arg((node.args, options), read)
        if rule.reads_strides:
            source = node.args[0].meta["val"]
            kwargs = {**kwargs, "stored": (source.stride(), source.storage_offset())}
        wanted = _types_of(node)
        try:
            made = rule.function(wanted, *args, **kwargs)
        except UnsupportedError as error:
            raise UnsupportedError(f"{node.target} in {self._place(node)}: {error}") from None
        if not isinstance(wanted, list):
            return self._typed(node, made, wanted)
        pairs = zip(made, wanted, strict=True)
        return [None if x is None else self._typed(node, x, own) for x, own in pairs]

    def _typed(self, node: Any, array: Any, wanted: jax.ShapeDtypeStruct) -> jax.Array:
        if array.shape != wanted.shape:
            raise self._no_mapping(node, " for these arguments")
        return jax.lax.convert_element_type(array, wanted.dtype)

    def _check(self, node: Any) -> None:
        made = node.meta.get("val")
        for each in made if isinstance(made, tuple | list) else [made]:
            sizes = each.shape if isinstance(each, torch.Tensor) else [each]
            if any(isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool) for x in sizes):
                raise _failures.depends_on_data(self._place(node))
        if node.target is not operator.getitem and rule_for(node.target) is None:
            raise self._no_mapping(node)
        if getattr(made, "dtype", None) == torch.int64 and shape_of(made).dtype.itemsize < 8:
            self._check_fits_32_bits(node)

    def _check_fits_32_bits(self, node: Any) -> None:
        name = getattr(getattr(node.target, "overloadpacket", None), "__name__", "")
        is_shift = name in ("__lshift__", "bitwise_left_shift")
        for x in node.args if name == "mul" or is_shift else ():
            factors = self._constants[x].elements if x in self._constants else x
            if not isinstance(factors, torch.fx.Node):
                largest = int(abs(torch.tensor(factors)).max())
                if (2 ** min(largest, 64) if is_shift else largest) > _LARGEST_FACTOR:
                    raise too_wide(f"{self._place(node)} has {name} by {largest}")

    def _no_mapping(self, node: Any, when: str = "") -> UnsupportedError:
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        fix = "pass the random numbers as an input" if is_random else "write it with other ops"
        return UnsupportedError(
            f"{node.target} in {self._place(node)} has no mapping to JAX{when}; {fix}, or leave "
            "that part out of the module"
        )

    def _place(self, node: Any) -> str:
        return _failures.place_of(node, self._model)


def _of_body(module: torch.fx.GraphModule, model: str) -> Program:
    """Returns the program of a branch or of a loop's body."""
    arguments, (output,) = (module.graph.find_nodes(op=op) for op in ("placeholder", "output"))
    return Program(module, arguments, {}, _listed(output.args[0]), model)


def _listed(x: Any) -> Sequence[Any]:
    return x if isinstance(x, tuple | list) else [x]


def _needed(graph: torch.fx.Graph, results: Sequence[Any]) -> list[Any]:
    """Returns the nodes that the results are made from, which leaves out assertions."""
    needed = set(results)
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    return [node for node in graph.nodes if node in needed]


def _types_of(node: Any) -> Any:
    made = node.meta["val"]
    return list(map(shape_of, made)) if isinstance(made, tuple | list) else shape_of(made)


def _scope_of(node: Any) -> list[str]:
    path, _ = _failures.innermost_module(node)
    return modules_in(path.replace("/", "_")) if path else []
