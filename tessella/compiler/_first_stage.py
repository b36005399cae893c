"""The first stage, before differentiation: binds kernels that stand for several JAX ops."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from tessella._frozen import Frozen
from tessella.chips._description import Device
from tessella.compiler._matching import fusions_in
from tessella.compiler._policy import FORMATS, OPTIONS, Policy
from tessella.compiler._substitution import substituted
from tessella.core import _meshes
from tessella.core._body import Body
from tessella.core._module_scopes import shown
from tessella.core._op import Op
from tessella.core._priced import Priced
from tessella.core._primitive import equation_of
from tessella.core._scope import Settings, scoped, settings_of
from tessella.core.exact._binding import Binding, as_called
from tessella.core.exact._chip import OnChip, Recipe
from tessella.core.exact._held import Held
from tessella.core.graph import _jaxprs
from tessella.core.graph._algebra import subject
from tessella.core.graph._from_jaxpr import from_jaxpr
from tessella.core.graph._graph import Graph, GraphNode, Match
from tessella.core.graph._opening import Opened
from tessella.core.graph._passes import live_nodes, repeated_operand
from tessella.core.graph._vocabulary import RESHAPES
from tessella.errors import UnsupportedError, _ArgumentError

_MOST_SCOPES_NAMED = 6
_PRODUCTS = ("dot_general", "conv_general_dilated")

Scope = tuple[str, ...]


def under(policy: Policy, settings: Settings) -> Settings:
    """The settings, with the policy's own options."""
    options: dict[str, Any] = {name: getattr(policy, name) for name in OPTIONS}
    options |= {name: options[name] and str(options[name]) for name in FORMATS}
    return dataclasses.replace(settings, **options)


class FirstStage:
    def __init__(self, settings: Settings, policy: Policy | None, fuses_norms: bool) -> None:
        self._settings, self._policy, self._fuses_norms = settings, policy, fuses_norms
        self._used: set[str] = set()
        self._policies: dict[Scope, Policy] = {}
        self.narrows_weights = bool(policy and policy._narrows_weights())
        """Whether weights have another format than activations, in any scope."""
        self.is_differentiated = False
        """Whether the function takes a gradient itself."""
        self.too_narrow: tuple[str, str] | None = None
        """A dtype of the function's that cannot hold the policy's activations, and their format."""

    def run(
        self, closed: Any, placed: Mapping[int, Any], held: Sequence[Held], wanted: Sequence[Held]
    ) -> Any:
        """`placed` has an array with the placement of some arguments, by their positions.

        `wanted` says how each result is to be stored.
        """
        jaxpr = self._rewritten(
            (), self._settings, placed, held, wanted, closed.jaxpr, closed.consts, is_whole=True
        )
        for pattern, _ in self._policy._nested() if self._policy else ():
            if pattern not in self._used:
                paths = dict.fromkeys("/".join(shown(each)) for each in self._policies)
                scopes = list(filter(None, paths))[:_MOST_SCOPES_NAMED]
                fix = f"use one that matches, as in {', '.join(scopes)}" if scopes else ""
                raise _ArgumentError(
                    f"the policy's pattern {pattern!r} matches no scope of the function; "
                    f"{fix or 'name its parts with jax.named_scope'}"
                )
        return closed.replace(jaxpr=jaxpr)

    def _policy_at(self, outer: Scope, eqn: Any) -> Policy | None:
        scope = (*outer, *_jaxprs.names_of(eqn))
        if self._policy and scope not in self._policies:
            self._policies[scope] = self._policy._at(scope, self._used)
        return self._policies.get(scope)

    def _settings_at(self, outer: Scope, eqn: Any) -> Settings:
        policy = self._policy_at(outer, eqn)
        return under(policy, self._settings) if policy else self._settings

    def _rewritten(
        self,
        scope: Scope,
        around: Settings,
        placed: Mapping[int, Any],
        held: Sequence[Held],
        wanted: Sequence[Held],
        jaxpr: Any,
        consts: Any,
        *,
        is_whole: bool = False,
        has_own_rule: bool = False,
    ) -> Any:
        """What has a derivative rule of its own keeps the ops that the rule was written for."""
        device, jaxpr = around.device, as_called(_jaxprs.inlined(jaxpr))
        jaxpr = _without_repeats(jaxpr, held, device)
        for eqn in jaxpr.eqns:
            self.too_narrow = _too_narrow(eqn, self._settings_at(scope, eqn)) or self.too_narrow
        self.is_differentiated |= _has_ordinary_derivatives(jaxpr)
        if self._fuses_norms and not has_own_rule:
            graph = from_jaxpr(jaxpr)
            where = {graph.arguments[i]: array for i, array in placed.items()}
            jaxpr = substituted(graph, device, where, lambda n: self._policy_at(scope, n.origin))
            jaxpr = _jaxprs.inlined(_jaxprs.pruned(jaxpr))
        jaxpr = _fused(from_jaxpr(jaxpr, consts), around)
        jaxpr = _jaxprs.pruned(_jaxprs.without_transposed_operands(jaxpr))
        binding = Binding(jaxpr, held, wanted, functools.partial(self._settings_at, scope))
        jaxpr = binding.of_whole_call() if is_whole else binding.of_body()

        def with_bodies(eqn: Any, settings: Settings) -> Any:
            inner, is_custom = (
                (*scope, *_jaxprs.names_of(eqn)),
                eqn.primitive.name in _jaxprs.CUSTOM,
            )
            rewrite = functools.partial(
                self._rewritten, inner, settings, {}, has_own_rule=has_own_rule or is_custom
            )
            return binding.with_bodies(eqn, rewrite, settings)

        eqns: list[Any] = []
        for settings, run in itertools.groupby(jaxpr.eqns, lambda e: self._settings_at(scope, e)):
            own = [with_bodies(eqn, settings) for eqn in run]
            eqns += own if settings == around else [_in_scope(jaxpr, own, settings)]
        return jaxpr.replace(eqns=eqns)


def _without_repeats(jaxpr: Any, held: Sequence[Held], device: Device) -> Any:
    """Returns the jaxpr without `x * 1` and `x + 0`, which would hide a fusion and round again."""
    graph = from_jaxpr(jaxpr)
    for value, known in zip(graph.arguments, held, strict=True):
        value.scalar = known.scalar
    subject(graph.nodes, graph.results, device, is_lowered=False)  # which works out the scalars
    same: dict[Any, Any] = {}

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [x if isinstance(x, Literal) else same.get(x, x) for x in atoms]

    eqns = []
    for node in graph.nodes:
        eqn, x = node.origin, repeated_operand(node)
        if x and x.origin.aval == eqn.outvars[0].aval:
            (same[eqn.outvars[0]],) = read([x.origin])
        else:
            eqns.append(eqn.replace(invars=read(eqn.invars)) if same else eqn)
    return jaxpr.replace(eqns=eqns, outvars=read(jaxpr.outvars)) if same else jaxpr


def _has_ordinary_derivatives(jaxpr: Any) -> bool:
    """Returns whether it takes a gradient itself, of more than a loss around an offloaded model."""
    backward = [eqn for eqn in jaxpr.eqns if "transpose" in _jaxprs.names_of(eqn, "Transform")]
    if any(settings_of(eqn.params.get("name", "")) for eqn in backward):
        return any(eqn.primitive.name in _PRODUCTS for eqn in backward)
    return bool(backward)


def _too_narrow(eqn: Any, settings: Settings) -> tuple[str, str] | None:
    name = settings.activations
    if settings.values != "chip" or name not in ("float16", "float32"):
        return None
    dtypes = (str(var.aval.dtype) for var in eqn.outvars if getattr(var.aval, "size", 0) > 1)
    return next(
        ((own, name) for own in dtypes if own in ("bfloat16", "float16") and own != name), None
    )


def _fused(graph: Graph, settings: Settings) -> Any:
    """The graph's jaxpr, with one equation for each match."""
    values = (*graph.arguments, *(value for node in graph.nodes for value in node.outputs))
    if any(_meshes.is_symbolic(value.shape) for value in values):
        if settings.values == "chip":
            raise UnsupportedError(
                "the chip's values need fixed shapes, which decide its kernels; export with those, "
                "or pass values='xla'"
            )
        return graph.origin
    order = {node: i for i, node in enumerate(graph.nodes)}
    opened = Opened(graph)
    live = live_nodes(opened.nodes, graph.results)
    found = fusions_in(
        live, graph.results, settings.device, is_lowered=False, can_bind=opened.takes_whole_calls
    )
    bound = {match.last: _bound(match, graph, order, opened.callers) for match in found}
    return graph.origin.replace(eqns=[bound.get(node) or node.origin for node in graph.nodes])


def _bound(
    match: Match, graph: Graph, order: Mapping[Any, int], callers: Mapping[GraphNode, GraphNode]
) -> Any:
    # Constants and broadcasts are made again inside, so that no derivative keeps them.
    nodes, pending = set[GraphNode](), [*match.inner, match.last]
    while pending:
        nodes.add(node := pending.pop())
        made = (x for x in node.inputs if x not in match.inputs and x.producer not in nodes)
        pending += [n for x in made if (n := x.producer) and (x.is_constant or n.name in RESHAPES)]
    outermost = {callers.get(node, node) for node in nodes}
    eqns = [node.origin for node in sorted(outermost, key=order.__getitem__)]
    if match.price is None or any(eqn.effects for eqn in eqns):
        return None
    results = [value.origin for value in (*match.shown, *match.last.outputs)]
    closed, operands = _jaxprs.cut_out(
        graph.origin, eqns, [x.origin for x in match.inputs], results
    )
    op, inner = Priced(match.price, Body(closed)), match.last.params.get("op")
    if isinstance(inner, Priced) and inner.recipe:
        given = Body(
            closed.replace(jaxpr=closed.jaxpr.replace(eqns=eqns[:-1], outvars=eqns[-1].invars))
        )
        op = dataclasses.replace(op, recipe=_WithOperands(inner.recipe, given))
    return equation_of(op, eqns[-1]).replace(invars=operands, outvars=results)


class _WithOperands(Frozen):
    """A public kernel's recipe, for a price that leaves out its constant operands."""

    recipe: Recipe
    operands: Body

    def __call__(self, chip: OnChip[Op], *given: jax.Array) -> Sequence[jax.Array]:
        return self.recipe(chip, *self.operands(*given))


def _in_scope(whole: Any, eqns: Sequence[Any], settings: Settings) -> Any:
    """One call, whose name has the settings. JAX drops the results that nothing reads."""
    results = [var for eqn in eqns for var in eqn.outvars]
    closed, operands = _jaxprs.cut_out(whole, eqns, [], results)
    # Only a stand-in is traced, since the equations may name axes that are not bound here.
    stand_in = scoped(lambda *_: [np.float32(0)] * len(results), settings)
    with eqns[0].ctx.manager:
        traced = jax.make_jaxpr(lambda: stand_in(*[np.float32(0)] * len(operands)))()
    (eqn,) = traced.eqns
    eqn = eqn.replace(params={**eqn.params, "jaxpr": closed}, effects=closed.effects)
    source = eqn.source_info.replace(traceback=eqns[0].source_info.traceback)
    return eqn.replace(invars=operands, outvars=results, source_info=source)
