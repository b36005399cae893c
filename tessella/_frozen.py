"""The base of the private records that caches and JAX compare by value."""

import dataclasses
import typing


@typing.dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Frozen:
    """Each subclass is a frozen dataclass, so no field can be left out of its hash by oversight."""

    def __init_subclass__(cls, *, kw_only: bool = False, eq: bool = True) -> None:
        cls.__doc__ = cls.__doc__ or cls.__name__  # making one up would slow the import down
        dataclasses.dataclass(frozen=True, kw_only=kw_only, eq=eq)(cls)
