"""Finds the one offloaded call that a function makes, with its plan and its arguments."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Literal, jaxprs_in_params
from jax.interpreters import partial_eval

from tessella.compiler.plan._ir import Plan
from tessella.core._arguments import Arguments
from tessella.core._dotted_names import modules_in
from tessella.core._scope import settings_of
from tessella.core._state import tracked, unshared
from tessella.core.graph import _jaxprs
from tessella.core.graph._widened import bound
from tessella.errors import ClockError, UnsupportedError, _ArgumentError
from tessella.porting._refusals import SEVERAL_CHIPS
from tessella.porting._statements import Path
from tessella.profiling._profile import profile

_CONTAINERS = ("params", "value", "raw_value")
"""Keys that libraries put around every weight, and that so tell none from another."""


class Given(NamedTuple):
    """One of the plan's arguments."""

    value: Any
    path: Path
    """Its parameter's name and its keys in that pytree. Empty if the function closes over it."""


class Captured(NamedTuple):
    plan: Plan
    seconds: float
    arguments: list[Given]
    results: list[int]
    """The place of each of the function's results among the plan's."""


def captured(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Captured:
    given, _ = unshared(args, kwargs)
    arguments = Arguments(*given)
    leaves = jax.tree.leaves(arguments)
    if any(isinstance(x, jax.ShapeDtypeStruct | jax.core.Tracer) for x in leaves):
        raise _ArgumentError(
            "a port holds the weights and an example, and these arguments are only shapes; pass "
            "real arrays, outside any jit"
        )
    with jax.disable_jit(False):
        closed = jax.make_jaxpr(lambda each: each.apply(tracked(fn))[0])(arguments)
    jaxpr = _jaxprs.inlined(closed.jaxpr)
    jaxpr, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    call = _only_call(jaxpr)
    known = {id(var): Given(x, ()) for var, x in zip(jaxpr.constvars, closed.consts, strict=True)}
    named = map(Given, leaves, _paths(fn, *given))
    known |= {id(var): each for var, each in zip(jaxpr.invars, named, strict=True)}
    operands = [Given(x.val, ()) if isinstance(x, Literal) else known[id(x)] for x in call.invars]
    shapes = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in call.invars]
    try:
        report = profile(functools.partial(bound, call))(*shapes)
    except ClockError as error:
        raise UnsupportedError(
            f"a port needs a fixed list of launches, and Tessella {error}"
        ) from None
    if report.plan is None:
        raise _ArgumentError("the offloaded function computes nothing, so there is nothing to port")
    if report.fits is False:
        raise UnsupportedError(
            f"the model does not fit {report.device}, as its profile shows; use narrower formats "
            "or a smaller batch"
        )
    constants = _constants(call, report.plan)
    places = {id(var): place for place, var in enumerate(call.outvars)}
    return Captured(
        report.plan,
        report.seconds,
        [*(Given(x, ()) for x in constants), *operands],
        [places[id(y)] for y in jaxpr.outvars],
    )


def _constants(call: Any, plan: Plan) -> list[Any]:
    """Returns what JAX passes the call before its own operands, of all that it closes over."""
    count = len(plan.arguments) - len(call.invars)
    passed = {id(x): (x, aval) for x, aval in _large_constants(call)} if count else {}
    found = [(aval.shape, aval.dtype.name) for _, aval in passed.values()]
    if count < 0 or found != [(x.shape, x.dtype) for x in plan.arguments[:count]]:
        raise UnsupportedError(
            "a port cannot tell apart the arrays that the function closes over; pass them as "
            "arguments"
        )
    return [x for x, _ in passed.values()]


def _large_constants(eqn: Any) -> Iterator[tuple[Any, Any]]:
    """Yields those of its bodies with their types, in JAX's order. It embeds the small ones."""
    most = jax.config.values.get("jax_embedded_constants_max_bytes", 0)

    def large(pairs: Iterable[tuple[Any, Any]]) -> Iterator[tuple[Any, Any]]:
        return ((x, var.aval) for x, var in pairs if var.aval.ndim and x.nbytes > most)

    def literals(atoms: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
        return large((x.val, x) for x in atoms if isinstance(x, Literal))

    for body in jaxprs_in_params(eqn.params):
        yield from large(zip(getattr(body, "consts", ()), body.constvars, strict=False))
        yield from literals(body.outvars)  # an older JAX holds them as literals
        for each in body.eqns:
            yield from literals(each.invars)
            yield from _large_constants(each)


def _only_call(jaxpr: Any) -> Any:
    calls = {eqn: own for eqn in jaxpr.eqns if (own := settings_of(eqn.params.get("name", "")))}
    if any(eqn.primitive.name == "shard_map" for eqn in jaxpr.eqns):
        raise UnsupportedError(SEVERAL_CHIPS)
    if not calls:
        raise _ArgumentError("port takes an offloaded function; write port(offload(fn), folder)")
    call, settings = next(iter(calls.items()))
    if settings.device.family != "tensix":
        raise UnsupportedError(
            f"{settings.device.name} is an IPU, and ttnn runs only on Tenstorrent's cards; offload "
            "to one such as n150 or p150"
        )
    made = set(map(id, call.outvars))
    if len(jaxpr.eqns) > 1 or not made.issuperset(map(id, jaxpr.outvars)):
        others = sorted({eqn.primitive.name for eqn in jaxpr.eqns if eqn is not call})
        raise _ArgumentError(
            "a port is one offloaded call, and the function also has "
            f"{', '.join(others) or 'a result that it does not compute'}; offload all of it, and "
            "return only what it computes"
        )
    return call


def _paths(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Path]:
    """Yields one for each array, in the order in which `Arguments` has them."""
    names = _parameters(fn)
    names += [f"argument_{place}" for place in range(len(names), len(args))]
    for (kind, first, *keys), leaf in jax.tree.leaves_with_path((tuple(args), kwargs)):
        if jax.tree.leaves(Arguments([leaf], {})):
            name = _key(first) if _key(kind) == "1" else names[first.idx]
            own = (key for key in map(_key, keys) if key not in _CONTAINERS)
            yield name, *itertools.chain.from_iterable(map(modules_in, own))


def _parameters(fn: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(fn).parameters.values()
    except ValueError:  # it has no signature
        return []
    named = itertools.takewhile(lambda each: each.kind <= each.POSITIONAL_OR_KEYWORD, parameters)
    return [each.name for each in named]


def _key(key: Any) -> str:
    return jax.tree_util.keystr((key,), simple=True)
