"""The one way in which Tessella defines a primitive."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from tessella._jax_versions import DceRule, register_dce

Rule = Callable[..., Any]


def define_primitive(
    name: str,
    *,
    abstract_eval: Rule,
    lowering: Rule,
    batch: Rule,
    jvp: Rule,
    transpose: Rule | None = None,
    impl: Rule | None = None,
    dce: DceRule | None = None,
    lowers_in_place: bool = False,
) -> Primitive:
    """A pure primitive with several results.

    Args:
        transpose: None for a primitive that is not linear; its JVP binds one that is.
        impl: None to compile the lowering.
        lowers_in_place: the lowering must see the block that it is emitted into.
    """
    primitive = Primitive(name)
    primitive.multiple_results = True

    @functools.lru_cache(maxsize=1024)
    def compiled(**params: Any) -> Any:
        return jax.jit(functools.partial(primitive.bind, **params))

    def run_compiled(*args: Any, **params: Any) -> Any:
        with jax.disable_jit(False):
            return compiled(**params)(*args)

    primitive.def_impl(impl or run_compiled)
    primitive.def_abstract_eval(abstract_eval)
    mlir.register_lowering(primitive, lowering, cacheable=not lowers_in_place)
    batching.primitive_batchers[primitive] = batch
    ad.primitive_jvps[primitive] = jvp
    if transpose:
        ad.primitive_transposes[primitive] = transpose
    if dce:
        register_dce(primitive, dce)
    return primitive


def is_zero(tangent: object) -> bool:
    return isinstance(tangent, ad.Zero)


def zero_like(value: Any) -> ad.Zero:
    return ad.Zero(jax.typeof(value).to_tangent_aval())
