"""Rewrites a jaxpr, so that each op has the values of the kernel that it will be priced as."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend import source_info_util

from tessella._frozen import Frozen
from tessella.core._body import Body
from tessella.core._op import Op, op_classes
from tessella.core._priced import Priced
from tessella.core._primitive import equation_of
from tessella.core._scope import Settings, settings_of
from tessella.core._stock import StockOp
from tessella.core._tags import MODELLED, TTSIM
from tessella.core._tensor import Tensor
from tessella.core.exact import _held
from tessella.core.exact._as_written import AsWritten
from tessella.core.exact._chip import Chip, Kernel, narrowed, widened
from tessella.core.exact._edges import rounded_result, with_rounded_arguments
from tessella.core.exact._exact import Exact
from tessella.core.exact._held import UNKNOWN, Held
from tessella.core.exact._too_fine import TooFine
from tessella.core.graph import _jaxprs
from tessella.core.graph._algebra import behind, subject
from tessella.core.graph._from_jaxpr import from_jaxpr
from tessella.core.graph._graph import GraphNode, Match, Subject, Value

_WITH_RULES = (*_jaxprs.CUSTOM, "custom_lin", "priced_tangent")


class Binding:
    """Under `values="xla"`, only the public kernels are bound."""

    def __init__(
        self,
        jaxpr: Any,
        given: Sequence[Held],
        wanted: Sequence[Held],
        settings_at: Callable[[Any], Settings],
    ) -> None:
        """`given` describes the arguments, and `wanted` the results, if anything is known."""
        self._graph = graph = from_jaxpr(jaxpr)
        for node in graph.nodes:
            node.settings = settings_at(node.origin)
        _held.mark_loaded(graph, given)
        self._wanted, self._too_fine = wanted, TooFine(graph, given, wanted)
        self._formats = {x: held.format for x, held in zip(graph.arguments, given, strict=True)}
        self._placed = dict(zip(graph.arguments, given, strict=True))
        self._order = {node: i for i, node in enumerate(graph.nodes)}
        self._callers: dict[Any, GraphNode] = {}
        """The nodes that have bodies and are not bound, by their first results' variables."""

    def of_whole_call(self) -> Any:
        """Returns the jaxpr, with its arguments and results in their formats too."""
        graph = self._graph
        _held.unmark_returned(graph)
        asked = reversed([*zip(graph.results, self._wanted, strict=True)])
        self._placed |= {_stored(x): held for x, held in asked if x.producer}
        eqns, results = self._equations(), []
        for value in graph.results:
            if rounding := rounded_result(value, self._formats):
                eqns.append(rounding)
            results.append(rounding.outvars[0] if rounding else value.origin)
        jaxpr = graph.origin.replace(eqns=eqns, outvars=results)
        jaxpr = with_rounded_arguments(jaxpr, graph, self._formats)
        return _jaxprs.pruned(jaxpr)

    def of_body(self) -> Any:
        return _jaxprs.pruned(self._graph.origin.replace(eqns=self._equations()))

    def _equations(self) -> list[Any]:
        matches, eqns = self._matches(), []
        for node in self._graph.nodes:
            if match := matches.get(node):
                eqns.append(self._bound(match))
                continue
            self._formats |= dict.fromkeys(node.outputs, _held.format_after(node, self._formats))
            if node.outputs and (node.regions or node.origin.primitive.name in _WITH_RULES):
                self._callers[node.origin.outvars[0]] = node
            eqns.append(node.origin)
        return eqns

    def _matches(self) -> Mapping[GraphNode, Match]:
        """By their last nodes. Of two that overlap, the one that starts first is taken."""
        graph = self._graph
        if not (nodes := [node for node in graph.nodes if _takes_a_kernel(node)]):
            return {}
        found = subject(graph.nodes, graph.results, nodes[0].settings.device, is_lowered=False)
        taken, matches = set[GraphNode](), {}
        for node in (each for each in nodes if each not in taken and each not in self._too_fine):
            match = _match_of(node, found)
            if match and taken.isdisjoint(own := (*match.inner, match.last)):
                taken.update(each for each in own if _takes_a_kernel(each))
                matches[match.last] = match
        return matches

    def _held(self, value: Value) -> Held:
        return Held(
            self._formats.get(value),
            value.is_weight,
            value.is_constant,
            is_guessed=value.is_guessed,
            is_drawn=value in self._too_fine.drawn,
        )

    def operands_of(self, eqn: Any) -> list[Held]:
        """Returns what is known of the operands of an equation that has bodies."""
        node = self._callers.get(next(iter(eqn.outvars), None))
        return list(map(self._held, _operands(node))) if node else [UNKNOWN] * len(eqn.invars)

    def _bound(self, match: Match) -> Any:
        """The first of the match's nodes is the kernel's own, and has its scope."""
        first, *_ = nodes = list(dict.fromkeys([*match.inner, match.last]))
        settings = dataclasses.replace(first.settings, values="chip")
        eqns = [_anonymous(node.origin) for node in sorted(nodes, key=self._order.__getitem__)]
        results = [value.origin for value in match.last.outputs]
        closed, operands = _jaxprs.cut_out(
            self._graph.origin, eqns, [x.origin for x in match.inputs], results
        )
        values = {id(x.origin): x for node in nodes for x in node.inputs}
        inputs = [*match.inputs, *(values[id(var)] for var in operands[len(match.inputs) :])]
        priced = op if isinstance(op := first.params.get("op"), Priced) else None
        if match.function is None:
            body = priced.body if priced else Body(closed)
            recipe = self._as_written(match.price, body, inputs, settings)
            match = dataclasses.replace(match, function=recipe)
        chip = self._settled(match, settings)
        if priced:
            (eqn,) = closed.eqns
            eqn = equation_of(priced.settled(chip.op, match.function, settings), eqn)
            closed = closed.replace(jaxpr=closed.jaxpr.replace(eqns=[eqn]))
        held = tuple(map(self._held, inputs))
        for value, tensor in zip(match.last.outputs, chip.op.results, strict=False):
            self._formats[value] = tensor.dtype
        kernel = Kernel(match.function, chip, tuple(x.dtype for x in match.last.outputs))
        exact = Exact(Body(closed), kernel, settings, held)
        return equation_of(exact, first.origin).replace(invars=operands, outvars=results)

    def _as_written(
        self, op: Any, body: Body, inputs: Sequence[Value], settings: Settings
    ) -> AsWritten:
        """A scalar is a parameter of the kernel, and is not rounded."""
        formats = (
            _held.read_as(x, settings, is_matrix=op.is_matrix(place))
            if "float" in x.dtype and x.size > 1 and not self._formats.get(x)
            else None
            for place, x in enumerate(inputs)
        )
        return AsWritten(body.for_values(), tuple(formats), op.best_bits)

    def _settled(self, match: Match, settings: Settings) -> Chip:
        op: Any = match.price
        operands, results, converts = list(op.operands), list(op.results), []
        for i, value in enumerate(match.inputs[: len(operands)] if op.can_move else ()):
            own, is_matrix = self._formats.get(value), op.is_matrix(i)
            name = own or _held.read_as(value, settings, is_matrix=is_matrix)
            operands[i] = self._at_home(operands[i], _stored(value), name)
            converts.append(own is None and "float" in name)
        for i, value in enumerate(match.last.outputs[: len(results)] if op.can_move else ()):
            asked = self._placed.get(value, UNKNOWN).format or settings.activations
            name = asked if asked and "float" in value.dtype else value.dtype
            results[i] = self._at_home(results[i], value, name)
        op = op.relocated(operands, results) if op.can_move else op
        bits = getattr(match.function, "bits", TTSIM)
        return Chip(op.within(settings).pinned().known_as(bits), tuple(converts))

    def _at_home(self, tensor: Tensor, value: Value, dtype: str) -> Tensor:
        where = self._placed.get(value, UNKNOWN).where
        if where and tensor.shape[-1:] == value.shape[-1:]:
            tensor = dataclasses.replace(tensor, home=where.home, in_banks=where.in_banks)
        return dataclasses.replace(tensor, dtype=dtype)

    def with_bodies(self, eqn: Any, rewrite: Callable[..., Any], settings: Settings) -> Any:
        """`rewrite` takes what is held of a body's arguments and results, it, and its constants."""
        held, node = self.operands_of(eqn), self._callers.get(next(iter(eqn.outvars), None))
        results = {id(each.origin): each.results for each in node.regions} if node else {}

        def rewritten(body: Any, consts: Any) -> Any:
            wanted = [Held(is_angle=x in self._too_fine.angles) for x in results.get(id(body), ())]
            return rewrite(_held.in_body(eqn, body, held), wanted, body, consts)

        eqn = _jaxprs.with_bodies(eqn, rewritten)
        if eqn.primitive.name not in _WITH_RULES or settings.values != "chip" or eqn.effects:
            return eqn
        closed, operands = _jaxprs.cut_out(
            self._graph.origin, [_anonymous(eqn)], eqn.invars, eqn.outvars
        )
        exact = Exact(Body(closed), None, settings, tuple(held))
        return equation_of(exact, eqn).replace(invars=operands)


def on_chip(body: Body, held: Sequence[Held], settings: Settings) -> Body:
    """With one set of options throughout."""
    return Body(body.closed.replace(jaxpr=_rewritten(settings, held, (), body.closed.jaxpr)))


def _rewritten(
    settings: Settings, held: Sequence[Held], wanted: Sequence[Held], jaxpr: Any, consts: Any = ()
) -> Any:
    binding = Binding(_jaxprs.pruned(_jaxprs.inlined(jaxpr)), held, wanted, lambda _: settings)

    def with_bodies(eqn: Any) -> Any:
        if not (own := settings_of(eqn.params.get("name", ""))):
            return binding.with_bodies(eqn, functools.partial(_rewritten, settings), settings)
        inside = on_chip(Body(eqn.params["jaxpr"]), binding.operands_of(eqn), own)
        return eqn.replace(params={**eqn.params, "jaxpr": inside.closed})

    jaxpr = binding.of_body()
    return jaxpr.replace(eqns=list(map(with_bodies, jaxpr.eqns)))


class Unfused(Frozen):
    """Models a kernel whose recipe is not known, by those of the ops that it stands for."""

    bits = MODELLED
    body: Body

    def __call__(self, chip: Chip, *operands: jax.Array) -> Sequence[jax.Array]:
        op, given = chip.op, list(operands)
        for i, x in enumerate(operands[: len(chip.converts)]):
            given[i] = narrowed(chip.loaded(i, x), x.dtype) if "float" in x.dtype.name else x
        is_wide = op.fp32_accumulate or (chip.is_ipu and chip.result_format == "float32")
        between = "float32" if is_wide else op.device._matmul_dtype
        own: dict[str, Any] = {"activations": between, "values": "chip"}
        settings = Settings(op.device, op.math_fidelity, op.fp32_accumulate, **own)
        results = on_chip(self.body, [UNKNOWN] * len(given), settings)(*given)
        return [chip.stored(widened(each)) for each in results]


def _match_of(node: GraphNode, found: Subject) -> Match | None:
    """A match without a recipe is kept if the op has arithmetic and the policy has formats."""
    op, match = node.params.get("op"), None
    if isinstance(op, Priced) and isinstance(op.price, Op):
        recipe = op.recipe or op.price.recipe(op.body.for_values())
        match = Match(node, node.inputs, [], op.price, function=recipe)
    elif isinstance(op, StockOp):  # bound as a primitive, so it has values of its own
        return None
    elif cls := type(op) if isinstance(op, Op) else _computing().get(node.name):
        match = cls.exact_match(node, found)
    if match is None or match.function:
        return match
    price: Any = match.price
    has_formats = node.settings.activations or (price.has_weights and node.settings.weights)
    return match if has_formats and price.rounds and price.can_move else None


@functools.cache
def _computing() -> dict[str, type[Op]]:
    return {name: cls for cls in op_classes() for name in cls.computes_exactly}


def _takes_a_kernel(node: GraphNode) -> bool:
    """Arithmetic on scalars is the host's, and so is what is worked out when a model is loaded."""
    op, values = node.params.get("op"), (*node.inputs, *node.outputs)
    sizes = [x.size for x in values]
    if node.origin.effects or not node.outputs or any(size == 0 for size in sizes):
        return False
    if isinstance(op, Priced) and op.recipe:
        return True
    made = node.outputs[0]
    is_host = made.is_weight or made.is_constant or all(size == 1 for size in sizes)
    return node.settings.values == "chip" and "float" in made.dtype and not is_host


def _stored(value: Value) -> Value:
    return behind(value, [], ("reshape",))


def _operands(node: GraphNode) -> list[Value]:
    """In the equation's order."""
    values = {id(x.origin): x for x in node.inputs}
    return [values[id(var)] for var in node.origin.invars]


def _anonymous(eqn: Any) -> Any:
    """It takes its scope and its source line from the equation that it is put into."""
    return eqn.replace(source_info=source_info_util.new_source_info())


def as_called(jaxpr: Any) -> Any:
    """With the public kernels' options open again."""

    def opened(eqn: Any) -> Any:
        op = eqn.params.get("op")
        return equation_of(op.as_called, eqn) if isinstance(op, Exact) and op.as_called else eqn

    return jaxpr.replace(eqns=list(map(opened, jaxpr.eqns)))
