"""Rewrites a jaxpr, so that each op has the values of the kernel that it will be priced as."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend import source_info_util

from tessella._frozen import Frozen
from tessella.chips._formats import BLOCK_FLOATS
from tessella.core._body import Body
from tessella.core._grouping import groups_in
from tessella.core._op import Op
from tessella.core._priced import Priced
from tessella.core._primitive import equation_of
from tessella.core._scope import Settings, settings_of
from tessella.core._stock import StockOp
from tessella.core._tags import MODELLED, TTSIM, Computed, Tag
from tessella.core._tensor import Tensor
from tessella.core.exact import _held
from tessella.core.exact._as_written import AsWritten
from tessella.core.exact._chip import BoundKernel, Mapped, OnChip, Recipe, narrowed, widened
from tessella.core.exact._edges import rounded_result, with_rounded_arguments
from tessella.core.exact._exact import Exact
from tessella.core.exact._exported import only_priced
from tessella.core.exact._held import UNKNOWN, Held
from tessella.core.exact._settling import Chosen, chosen_for, order_for_bits, working_orders
from tessella.core.exact._too_fine import TooFine
from tessella.core.graph import _jaxprs
from tessella.core.graph._algebra import behind, subject
from tessella.core.graph._casts import behind_exactly
from tessella.core.graph._from_jaxpr import from_jaxpr
from tessella.core.graph._graph import GraphNode, Value
from tessella.core.graph._groups import alone
from tessella.core.graph._loading import unmark_returned
from tessella.core.graph._passes import only_drops_axes
from tessella.core.graph._permuting import Order
from tessella.core.graph._vocabulary import COPIES, RESHAPES

_ONLY_MOVING = frozenset((*COPIES, *RESHAPES, "gather", "scatter", "sort", "top_k"))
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
        _held.mark_given(graph, given)
        self._wanted, self._too_fine = wanted, TooFine(graph, given, wanted)
        self._formats = {x: held.format for x, held in zip(graph.arguments, given, strict=True)}
        self._placed = dict(zip(graph.arguments, given, strict=True))
        self._places = {node: i for i, node in enumerate(graph.nodes)}
        self._orders: Mapping[int, Order] = {}
        self._callers: dict[Any, GraphNode] = {}
        """The nodes that have bodies and are not bound, by their first results' variables."""

    def of_whole_call(self) -> Any:
        """Returns the jaxpr, with its arguments and results in their formats too."""
        graph = self._graph
        unmark_returned(graph)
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
        kernels, eqns = self._kernels(), []
        for node in self._graph.nodes:
            if chosen := kernels.get(node):
                eqns.append(self._bound(chosen))
                continue
            self._formats |= {y: _held.format_of(y, node, self._formats) for y in node.outputs}
            if node.outputs and (node.regions or node.origin.primitive.name in _WITH_RULES):
                self._callers[node.origin.outvars[0]] = node
            is_exported = node.name == "call_exported" and node.scope.values == "chip"
            eqns += only_priced(node.origin) if is_exported else [node.origin]
        return eqns

    def _kernels(self) -> Mapping[GraphNode, Chosen]:
        """Returns those that are to be bound, by their last nodes."""
        graph = self._graph
        if not (
            nodes := [n for n in graph.nodes if _takes_a_kernel(n) and n not in self._too_fine]
        ):
            return {}
        found = subject(graph.nodes, graph.results, nodes[0].scope.device, is_lowered=False)
        ordinary = {node for node in nodes if "op" not in node.params}
        groups = list(groups_in(found, ordinary.__contains__))
        self._orders = working_orders(graph, groups)
        taken = {node for group in groups for node in group.nodes}
        groups += [alone(node) for node in nodes if node not in taken and _has_arithmetic(node)]
        chosen = (
            chosen_for(each, self._orders.get(id(each.nodes[0].origin), ())) for each in groups
        )
        return {each.group.nodes[-1]: each for each in chosen if each and _changes_values(each)}

    def _held(self, value: Value, order: Order = ()) -> Held:
        return Held(
            self._formats.get(value),
            value.is_weight,
            value.is_constant,
            is_guessed=value.is_guessed,
            is_drawn=value in self._too_fine.drawn,
            order=order if len(order) == len(value.shape) else (),
        )

    def operands_of(self, eqn: Any) -> list[Held]:
        """Returns what is known of the operands of an equation that has bodies."""
        if (node := self._callers.get(next(iter(eqn.outvars), None))) is None:
            return [UNKNOWN] * len(eqn.invars)
        order = self._orders.get(id(node.origin), ())
        return [dataclasses.replace(self._held(x, order), scalar=x.scalar) for x in _operands(node)]

    def _bound(self, chosen: Chosen) -> Any:
        """Returns one equation, which has the kernel's values, in place of the group's."""
        group, first = chosen.group, chosen.group.nodes[0]
        settings = dataclasses.replace(first.scope, values="chip")
        nodes = sorted((*group.leading, *group.nodes), key=self._places.__getitem__)
        outputs = group.nodes[-1].outputs
        results = [value.origin for value in outputs]
        closed, operands = _jaxprs.cut_out(
            self._graph.origin,
            [_anonymous(node.origin) for node in nodes],
            [x.origin for x in group.inputs],
            results,
        )
        values = {id(x.origin): x for node in nodes for x in node.inputs}
        inputs = [*group.inputs, *(values[id(var)] for var in operands[len(group.inputs) :])]
        priced = op if isinstance(op := first.params.get("op"), Priced) else None
        recipe = chosen.recipe or self._as_written(
            chosen.op, priced.body if priced else Body(closed), inputs, settings
        )
        chip = self._settled(chosen, getattr(recipe, "bits", None) or TTSIM, settings)
        if priced:
            (eqn,) = closed.eqns
            eqn = equation_of(priced.settled(chip.op, recipe, settings), eqn)
            closed = closed.replace(jaxpr=closed.jaxpr.replace(eqns=[eqn]))
        held = tuple(self._held(x, chosen.order) for x in inputs)
        for value, tensor in zip(outputs, chip.op.results, strict=False):
            self._formats[value] = tensor.dtype
        kernel = BoundKernel(recipe, chip, tuple(x.dtype for x in outputs))
        exact = Exact(Body(closed), kernel, settings, held, _computed(chosen, chip, recipe))
        return equation_of(exact, first.origin).replace(invars=operands, outvars=results)

    def _as_written(
        self, op: Op, body: Body, inputs: Sequence[Value], settings: Settings
    ) -> AsWritten:
        """A scalar is a parameter of the kernel, and is not rounded."""
        formats = (
            _held.read_as(x, settings, is_matrix=op.is_matrix(place))
            if "float" in x.dtype and x.size > 1 and not self._formats.get(x)
            else None
            for place, x in enumerate(inputs)
        )
        return AsWritten(body.for_values(), tuple(formats), op.best_bits)

    def _settled(self, chosen: Chosen, bits: str, settings: Settings) -> OnChip[Op]:
        op, outputs = chosen.op, chosen.group.nodes[-1].outputs
        operands, results, converts = list(op.operands), list(op.results), []
        for i, value in enumerate(chosen.operands[: len(operands)] if op.can_move else ()):
            own, is_matrix = self._formats.get(value), op.is_matrix(i)
            name = own or _held.read_as(value, settings, is_matrix=is_matrix)
            is_an_image = op.contracts and op.reads_rows(i) and not own
            if name in BLOCK_FLOATS and is_an_image and not behind(value, [], RESHAPES).producer:
                name = "bfloat16"  # the host uploads it row-major, which no block float can be
            if name == "float32" and chosen.group.name == "reduce":
                # JAX widens what it sums, and the kernel reads the narrow array itself.
                narrow = behind_exactly(value, [], ("cast",))
                held = self._formats.get(narrow) or _held.read_as(narrow, settings, is_matrix=False)
                name = held if held == "bfloat16" else name
            operands[i] = self._at_home(operands[i], _stored(value), name)
            converts.append(own is None and "float" in name)
        for i, value in enumerate(outputs[: len(results)] if op.can_move else ()):
            asked = self._placed.get(value, UNKNOWN).format or settings.activations
            name = asked if asked and "float" in value.dtype else value.dtype
            results[i] = self._at_home(results[i], value, name)
        op = op.relocated(operands, results) if op.can_move else op
        if (wide := op.working_format) and _stays_wide(chosen, op):
            op = op.relocated(operands, [dataclasses.replace(y, dtype=wide) for y in results])
        op = op.within(settings).pinned().known_as(bits)
        # A reduction's recipe is given its operand in that order.
        order = () if chosen.group.name == "reduce" else order_for_bits(chosen, op)
        return OnChip(op, tuple(converts), order[-1] - len(order) if order else -1)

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

    def __call__(self, chip: OnChip[StockOp], *operands: jax.Array) -> Sequence[jax.Array]:
        op, given = chip.op, list(operands)
        for i, x in enumerate(operands[: len(chip.converts)]):
            given[i] = narrowed(chip.loaded(i, x), x.dtype) if "float" in x.dtype.name else x
        is_wide = op.fp32_accumulate or (chip.is_ipu and chip.result_format == "float32")
        between = "float32" if is_wide else op.device._matmul_dtype
        own: dict[str, Any] = {"activations": between, "values": "chip"}
        settings = Settings(op.device, op.math_fidelity, op.fp32_accumulate, **own)
        results = on_chip(self.body, [UNKNOWN] * len(given), settings)(*given)
        return [chip.stored(widened(each)) for each in results]


def _computed(chosen: Chosen, chip: OnChip[Op], recipe: Recipe) -> Computed:
    """Returns the tag that takes all that was settled for a kernel to the second stage."""
    op, in_axes = chip.op, list[tuple[int | None, ...]]()
    while isinstance(recipe, Mapped):
        in_axes, recipe = [recipe.in_axes, *in_axes], recipe.recipe
    if isinstance(recipe, AsWritten):
        loads = recipe.formats
    else:
        loads = tuple(
            x.dtype if own else None for x, own in zip(op.operands, chip.converts, strict=False)
        )
    return Computed(
        op.best_bits,
        kernel=op,
        loads=loads,
        has_recipe=not isinstance(recipe, AsWritten),
        order=order_for_bits(chosen, op),
        recipe=recipe if isinstance(recipe, Tag) else None,
        in_axes=tuple(in_axes),
    )


def _stays_wide(chosen: Chosen, op: Op) -> bool:
    """Returns whether a reduction's result is not cast to the policy's format.

    A cast would hide where a maximum was, and a column's blocks are not those of the model's array.
    """
    is_by_blocks = bool(chosen.recipe) and op.results[0].dtype in BLOCK_FLOATS
    return chosen.group.name == "reduce" and (
        is_by_blocks or chosen.group.params.get("is_sought", False)
    )


def _changes_values(chosen: Chosen) -> bool:
    """A kernel without a recipe is bound if it has arithmetic, and the policy has formats."""
    op, settings = chosen.op, chosen.group.nodes[0].scope
    has_formats = settings.activations or (op.has_weights and settings.weights)
    return bool(chosen.recipe or (has_formats and op.rounds and op.can_move))


def _has_arithmetic(node: GraphNode) -> bool:
    """Under a policy's format, the model's own casts do nothing."""
    if node.name == "cast":
        return not node.scope.activations and node.inputs[0].dtype != node.outputs[0].dtype
    is_a_search = node.name == "reduce" and ("by" not in node.params or not node.inputs[0].shape)
    return "op" in node.params or not (node.name in _ONLY_MOVING or is_a_search)


def _takes_a_kernel(node: GraphNode) -> bool:
    """Arithmetic on scalars is the host's, and so is what is worked out when a model is loaded."""
    op, values = node.params.get("op"), (*node.inputs, *node.outputs)
    sizes = [x.size for x in values]
    if node.origin.effects or not node.outputs or 0 in sizes or only_drops_axes(node):
        return False
    if isinstance(op, Priced) and op.recipe:
        return True
    made = node.outputs[0]
    is_host = made.is_weight or made.is_constant or all(size == 1 for size in sizes)
    return node.scope.values == "chip" and "float" in made.dtype and not is_host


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
