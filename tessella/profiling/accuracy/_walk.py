"""Runs a traced function op by op, so that each kernel can be looked at or replaced."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

from tessella._frozen import Frozen
from tessella._jax_versions import scan_carries
from tessella.core._arguments import Arguments
from tessella.core._module_scopes import naming_modules, shown
from tessella.core._scope import Settings, settings_of
from tessella.core.exact._chip import on_host, widened
from tessella.core.exact._exact import Exact
from tessella.core.graph import _widened
from tessella.core.graph._jaxprs import callee, names_of
from tessella.errors import UnsupportedError, _ArgumentError
from tessella.profiling.accuracy._kernels import ComparedKernel, ComparedKernels

Arrays = Sequence[Any]
Scope = tuple[str, ...]

_PATIENCE, _SPARE_TRIPS = 3, 50
_NUDGE = 2.0**-21
_MOST_REMEMBERED_BYTES = 2**31

_rounded = jax.jit(lambda x, name: on_host(widened(x), name), static_argnums=1)


class KernelCall(Frozen, eq=False):
    """One call of a kernel."""

    eqn: Any
    kernel: ComparedKernel
    scope: str
    key: tuple[int, ...]
    """The same in each walk that gets there, in whichever branch and trip."""

    def on_chip(self, operands: Arrays) -> Arrays:
        return _widened.bound(self.eqn, *operands)

    def in_float32(self, operands: Arrays) -> Arrays:
        return _widened.bound_wide(self.eqn, *operands)

    def alone(self, operands: Arrays) -> Arrays:
        """On the chip, of float32 operands that are first brought to its formats."""
        given, own = list(operands), self.eqn.params.get("op")
        chip: Any = own.kernel.chip if isinstance(own, Exact) and own.kernel else None
        for i, converts in enumerate(chip.converts if chip else ()):
            if "float" in (name := chip.op.operands[i].dtype) and not converts:
                given[i] = _rounded(given[i], name)
        return list(map(_widened.wide, self.on_chip(_widened.as_declared(given, self.eqn.invars))))


Visit = Callable[[KernelCall, Arrays], Arrays]
_Choice = Callable[[KernelCall], bool]


class EndlessLoopError(UnsupportedError):
    """A loop that ends in float32 does not end in the chip's formats."""


@dataclasses.dataclass
class Loops:
    """Counts the trips of a run's `while_loop`s, and stops one that goes on far too long."""

    expected: int | None = None
    """The most trips that any took in float32, if that is known."""
    longest: int = 0

    def count(self, trips: int) -> None:
        self.longest = max(self.longest, trips)
        if self.expected is not None and trips > _PATIENCE * self.expected + _SPARE_TRIPS:
            raise EndlessLoopError(
                f"a while_loop had not ended after {trips:,} trips in the chip's formats, and none "
                f"takes over {self.expected:,} in float32; its tolerance may be finer than those "
                "formats, so loosen it or bound the number of trips"
            )


class Traced:
    def __init__(self, fn: Callable[..., Any], arguments: Arguments) -> None:
        self._operands = jax.tree.leaves(arguments)
        if any(isinstance(x, jax.ShapeDtypeStruct | jax.core.Tracer) for x in self._operands):
            raise _ArgumentError(
                "accuracy depends on the data; pass real arrays, and call it outside jit"
            )
        with naming_modules(()):
            traced = jax.make_jaxpr(lambda given: given.apply(fn), return_shape=True)
            self._closed, shapes = traced(arguments)
        paths = (jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(shapes))
        self.result_names = [f"result{path}" for path in paths]
        eqns = list(nested_equations(self._closed.jaxpr))
        if any(eqn.primitive.name == "shard_map" for eqn in eqns):
            raise UnsupportedError(
                "the function has a shard_map, which cannot be run op by op; pass the function "
                "for one chip, or the whole model without its mesh"
            )
        found = (settings_of(eqn.params["name"]) for eqn in eqns if eqn.primitive.name == "jit")
        self.offloads: list[Settings] = list(filter(None, found))
        self.kernels = ComparedKernels(self._closed.jaxpr)
        made = (var.aval for eqn in eqns if self.kernels.at(eqn) for var in eqn.outvars)
        self.computes_floats = any(jnp.issubdtype(each.dtype, jnp.inexact) for each in made)

    def on_chip(self, visit: Visit = KernelCall.on_chip, loops: Loops | None = None) -> Arrays:
        walk = _Walk(self.kernels, _widened.bound, visit, loops or Loops())
        return walk.run(self._closed, self._operands)

    def in_float32(
        self, visit: Visit = KernelCall.in_float32, loops: Loops | None = None
    ) -> Arrays:
        walk = _Walk(self.kernels, _widened.bound_wide, visit, loops or Loops())
        return walk.run(self._closed, self._operands)

    def partly_on_chip(self, loops: Callable[[], Loops]) -> Callable[[_Choice], Arrays]:
        """Returns a function that runs the chosen kernels on the chip, and all else in float32.

        What no chosen kernel comes before is worked out only once, for all its calls.
        """
        known: dict[tuple[int, ...], tuple[Arrays, Arrays]] = {}
        room = _MOST_REMEMBERED_BYTES

        def walked(is_chosen: _Choice, *, remembers: bool = False) -> Arrays:
            def bound(eqn: Any, *operands: Any) -> Arrays:
                nonlocal room
                key = id(eqn), *map(id, operands)
                made = known[key][1] if key in known else _widened.bound_wide(eqn, *operands)
                if remembers and room > 0 and not eqn.effects:  # a ref changes under its identity
                    known[key] = operands, made  # which keeps the operands' identities in use
                    room -= sum(getattr(each, "nbytes", 0) for each in made)
                return made

            def visit(step: KernelCall, operands: Arrays) -> Arrays:
                return step.alone(operands) if is_chosen(step) else bound(step.eqn, *operands)

            return _Walk(self.kernels, bound, visit, loops()).run(self._closed, self._operands)

        walked(lambda _: False, remembers=True)
        return walked

    def nudged(self, loops: Loops) -> Arrays:
        """Returns the results in float32, from arguments whose last bits have been changed."""
        rng = np.random.default_rng(0)

        def nudged(x: Any) -> Any:
            if not jnp.issubdtype(jax.typeof(x).dtype, jnp.floating):
                return x
            x = np.asarray(_widened.wide(x))
            changed = x * (1 - _NUDGE * rng.random(x.shape, np.float32))
            return jnp.where(x == np.round(x), x, changed)  # whole numbers may be masks or labels

        walk = _Walk(self.kernels, _widened.bound_wide, KernelCall.in_float32, loops)
        return walk.run(self._closed, list(map(nudged, self._operands)))


def floats(arrays: Arrays) -> list[Any]:
    return [each for each in arrays if jnp.issubdtype(jax.typeof(each).dtype, jnp.inexact)]


def nested_equations(jaxpr: Any) -> Iterator[Any]:
    for eqn in jaxpr.eqns:
        yield eqn
        own = eqn.params.get("op")
        ruled = [own.body.closed.jaxpr] if isinstance(own, Exact) and not own.kernel else []
        for body in (*jaxprs_in_params(eqn.params), *ruled):
            yield from nested_equations(body)


class _Walk(Frozen, eq=False):
    kernels: ComparedKernels
    bind: Callable[..., Arrays]
    """For all other equations."""
    visit: Visit
    loops: Loops

    def run(self, closed: Any, operands: Arrays, scope: Scope = (), key: Any = ()) -> Arrays:
        places = itertools.count()

        def step(eqn: Any, *given: Any) -> Arrays:
            return self._step(eqn, given, (*scope, *names_of(eqn)), (*key, next(places)))

        return _widened.run(closed, operands, step)

    def _step(self, eqn: Any, given: Arrays, scope: Scope, key: tuple[int, ...]) -> Arrays:
        def call(closed: Any, operands: Arrays, *places: int) -> Arrays:
            return self.run(closed, operands, scope, (*key, *places))

        own, name = eqn.params.get("op"), eqn.primitive.name
        if kernel := self.kernels.at(eqn):
            return self.visit(KernelCall(eqn, kernel, "/".join(shown(scope)), key), given)
        if body := own.body.closed if isinstance(own, Exact) else callee(eqn):
            return call(body, given)
        if name == "cond":
            branches = eqn.params["branches"]
            index = min(max(int(given[0]), 0), len(branches) - 1)
            return call(branches[index], given[1:], index)
        if name == "scan" and _has_floats(eqn) and eqn.params["length"]:
            return _scanned(eqn, given, call)
        if name == "while" and _has_floats(eqn):
            return _repeated(eqn, given, call, self.loops)
        return self.bind(eqn, *given)


def _has_floats(eqn: Any) -> bool:
    dtypes = (getattr(var.aval, "dtype", bool) for var in (*eqn.invars, *eqn.outvars))
    return any(jnp.issubdtype(each, jnp.floating) for each in dtypes)


def _scanned(eqn: Any, given: Arrays, call: Callable[..., Arrays]) -> Arrays:
    carried, step = scan_carries(eqn), -1 if eqn.params["reverse"] else 1
    fixed, state, stacked = given[: carried.start], given[carried.start : carried.stop], []
    for trip in range(eqn.params["length"])[::step]:
        items = (x[trip] for x in given[carried.stop :])
        made = call(eqn.params["jaxpr"], [*fixed, *state, *items], trip)
        state = made[: len(carried)]
        stacked.append(made[len(carried) :])
    return [*state, *map(jnp.stack, zip(*stacked[::step], strict=True))]


def _repeated(eqn: Any, given: Arrays, call: Callable[..., Arrays], loops: Loops) -> Arrays:
    params = eqn.params
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    state = given[second:]
    for trip in itertools.count():
        (goes_on,) = call(params["cond_jaxpr"], [*given[:first], *state], trip, 0)
        if not jnp.any(goes_on):
            break
        loops.count(trip + 1)
        made = call(params["body_jaxpr"], [*given[first:second], *state], trip, 1)
        state = list(map(functools.partial(_where, goes_on), made, state))
    return state


def _where(goes_on: Any, new: Any, old: Any) -> Any:
    """Under `vmap`, each member stops by itself."""
    if not (rank := jnp.ndim(goes_on)):
        return new
    chosen = jax.lax.broadcast_in_dim(goes_on, new.shape, range(rank))
    return jnp.where(chosen, new, jnp.asarray(old, new.dtype))
