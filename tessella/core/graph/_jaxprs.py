"""Editing jaxprs: inlining, cutting a part out, and rewriting the bodies of control flow."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var

from tessella._jax_versions import REMAT_PRIMITIVES, is_unspecified, names_in_stack
from tessella.core._scope import settings_of

_CONTAINERS = ("jit", "scan", "while", "cond", *REMAT_PRIMITIVES, "closed_call", "shard_map")
CUSTOM = ("custom_jvp_call", "custom_vjp_call")
_CALLS = ("jit", "closed_call", *CUSTOM, *REMAT_PRIMITIVES)


def names_of(eqn: Any, kind: str = "Scope") -> list[str]:
    """Those of the scopes around it, or of the `Transform`s."""
    return names_in_stack(eqn, kind)


def callee(eqn: Any) -> Any:
    """Returns the closed jaxpr that the equation only calls, or None if it is no call."""
    if eqn.primitive.name not in _CALLS:
        return None
    body = eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]
    return body if hasattr(body, "consts") else ClosedJaxpr(body, [])


def inlined(jaxpr: Any, *, drops_rules: bool = False) -> Any:
    """With the equations of each plain jit in its place.

    Args:
        drops_rules: the same for every other call, such as one with a derivative rule of its own.
    """
    eqns: list[Any] = []
    names = {var: var for var in (*jaxpr.constvars, *jaxpr.invars)}
    return jaxpr.replace(outvars=_copied(jaxpr, names, eqns, None, drops_rules), eqns=eqns)


def _copied(
    jaxpr: Any, names: dict[Any, Any], eqns: list[Any], outer: Any, drops_rules: bool
) -> list[Any]:
    def read(atoms: Iterable[Any]) -> list[Any]:
        return [each if isinstance(each, Literal) else names[each] for each in atoms]

    for eqn in jaxpr.eqns:
        where = eqn.source_info
        if outer is not None:
            is_users = bool(source_info_util.summarize(where))
            traceback = where.traceback if is_users else outer.traceback
            where = where.replace(
                traceback=traceback, name_stack=outer.name_stack + where.name_stack
            )
        called = callee(eqn) if drops_rules or _is_plain_jit(eqn) else None
        if called and not called.consts:
            body = called.jaxpr
            given = dict(zip(body.invars, read(eqn.invars), strict=True))
            results = _copied(body, given, eqns, where, drops_rules)
        else:
            results = [Var(each.aval) for each in eqn.outvars]
            eqns.append(eqn.replace(invars=read(eqn.invars), outvars=results, source_info=where))
        names.update(zip(eqn.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _is_plain_jit(eqn: Any) -> bool:
    if eqn.primitive.name != "jit" or settings_of(eqn.params["name"]) or eqn.effects:
        return False
    shardings = (*eqn.params["in_shardings"], *eqn.params["out_shardings"])
    return all(map(is_unspecified, shardings)) and not eqn.params["jaxpr"].consts


def without_transposed_operands(jaxpr: Any) -> Any:
    """A product reads through a transpose, so that no derivative keeps the transposed array."""
    transposes = {e.outvars[0]: e for e in jaxpr.eqns if e.primitive.name == "transpose"}

    def folded(eqn: Any) -> Any:
        operands, numbers = (
            list(eqn.invars),
            [list(each) for each in eqn.params["dimension_numbers"]],
        )
        for side, operand in enumerate(eqn.invars):
            if isinstance(operand, Literal) or operand not in transposes:
                continue
            order, named = (
                transposes[operand].params["permutation"],
                [each[side] for each in numbers],
            )
            free = [old for new, old in enumerate(order) if new not in (*named[0], *named[1])]
            if free == sorted(free):
                operands[side] = transposes[operand].invars[0]
                for each in numbers:
                    each[side] = tuple(order[axis] for axis in each[side])
        params = {**eqn.params, "dimension_numbers": tuple(map(tuple, numbers))}
        return eqn.replace(invars=operands, params=params)

    return jaxpr.replace(
        eqns=[folded(e) if e.primitive.name == "dot_general" else e for e in jaxpr.eqns]
    )


def pruned(jaxpr: Any) -> Any:
    """Without the equations that nothing needs."""
    needed, kept = {id(each) for each in jaxpr.outvars}, []
    for eqn in reversed(jaxpr.eqns):
        if eqn.effects or any(id(each) in needed for each in eqn.outvars):
            needed.update(map(id, eqn.invars))
            kept.append(eqn)
    return jaxpr.replace(eqns=kept[::-1])


def cut_out(whole: Any, eqns: Sequence[Any], first: Sequence[Any], results: Sequence[Any]) -> Any:
    """The equations as a closed jaxpr, and its operands: the `first`, then all else they read."""
    made = {var for eqn in eqns for var in eqn.outvars}
    taken: dict[Any, None] = {}
    for atom in first:  # one that is a literal, or is given twice, is passed and not read
        taken[Var(atom.aval) if isinstance(atom, Literal) or atom in taken else atom] = None
    read = (var for eqn in eqns for var in eqn.invars if not isinstance(var, Literal))
    taken |= dict.fromkeys(var for var in read if var not in made)
    effects = frozenset().union(*(eqn.effects for eqn in eqns))
    about = whole.debug_info._replace(arg_names=None, result_paths=None)
    part = Jaxpr([], list(taken), list(results), list(eqns), effects, about)
    return ClosedJaxpr(part, []), [*first, *list(taken)[len(first) :]]


def with_bodies(eqn: Any, rewrite: Callable[[Any, Sequence[Any]], Any]) -> Any:
    """`rewrite` takes a jaxpr and its constants, and gives a jaxpr."""
    if eqn.primitive.name not in (*_CONTAINERS, *CUSTOM) or settings_of(eqn.params.get("name", "")):
        return eqn

    def changed(value: Any) -> Any:
        if isinstance(value, Jaxpr):
            return rewrite(value, getattr(value, "consts", ()))
        if isinstance(value, ClosedJaxpr):
            return value.replace(jaxpr=rewrite(value.jaxpr, value.consts))
        return tuple(map(changed, value)) if type(value) is tuple else value

    return eqn.replace(params={name: changed(value) for name, value in eqn.params.items()})
