"""The base of the private records that caches and JAX compare by value."""

import dataclasses
import typing


@typing.dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Frozen:
    """Each subclass is a frozen dataclass, so no field can be left out of its hash by oversight."""

    def __init_subclass__(cls, *, kw_only: bool = False, eq: bool = True) -> None:
        # Making up a docstring and a repr for each class would slow the import down.
        cls.__doc__ = cls.__doc__ or cls.__name__
        dataclasses.dataclass(frozen=True, kw_only=kw_only, eq=eq, repr=False)(cls)

    def __repr__(self) -> str:
        fields = dataclasses.fields(typing.cast(typing.Any, self))
        shown = (f"{each.name}={getattr(self, each.name)!r}" for each in fields if each.repr)
        return f"{type(self).__qualname__}({', '.join(shown)})"
