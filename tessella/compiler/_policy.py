"""`Policy`: the formats and the fidelity that a model runs in, by scope."""

from __future__ import annotations

import dataclasses
import fnmatch
import itertools
import json
import types
from collections.abc import Mapping, Sequence
from typing import Any

from jax.typing import DTypeLike

from tessella.chips._formats import BLOCK_FLOATS, BlockFloat, format_name
from tessella.core._arguments import checked_choice, checked_flag, opened
from tessella.core._module_scopes import as_written, shown
from tessella.core._stock import FIDELITIES
from tessella.errors import UnsupportedError, _ArgumentError

FORMAT, VERSION = "tessella.policy", 2
"""Version 1 has the overrides as an object. Their order counts, so version 2 has them as a list."""
FORMATS = ("weights", "activations")
FLAGS = ("fp32_accumulate", "packer_l1_acc", "approximate")
OPTIONS = (*FORMATS, "math_fidelity", *FLAGS)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Policy:
    """The formats and the compute settings of an offloaded function. None is ttnn's default.

    Args:
        weights: the format of the weights of matmuls and convolutions: a dtype or a block float.
            None keeps what the model has.
        activations: the same for what the kernels hand on to one another.
        math_fidelity: `LoFi`, `HiFi2`, `HiFi3` or `HiFi4`.
        fp32_accumulate: keep partial sums in float32.
        packer_l1_acc: add up a matmul's blocks of K in L1.
        approximate: take the fast forms of GELU, of exponentials, of a multiply, and of the square
            roots in ttnn's norms and in GroupNorm.
        norm: `fused`, or `ttnn` for Tenstorrent's own kernel. If no policy names one, `fused`.
        overrides: policies by scope. A key is a pattern such as `"*mlp*"`, for a report's `scope`
            or the start of one. Each inherits what it leaves out, and later ones come last.
    """

    weights: DTypeLike | BlockFloat | None = None
    activations: DTypeLike | BlockFloat | None = None
    math_fidelity: str | None = None
    fp32_accumulate: bool | None = None
    packer_l1_acc: bool | None = None
    approximate: bool | None = None
    norm: str | None = None
    overrides: Mapping[str, Policy] | None = None
    _in_order: tuple[tuple[str, Policy], ...] = dataclasses.field(default=(), init=False)

    def __post_init__(self) -> None:
        checked: dict[str, Any] = {}
        for name in (each for each in (*OPTIONS, "norm") if getattr(self, each) is not None):
            checked[name] = _checked(name, getattr(self, name))
        given = {} if self.overrides is None else self.overrides
        if not isinstance(given, Mapping) or not all(
            isinstance(key, str) and isinstance(each, Policy) for key, each in given.items()
        ):
            raise _ArgumentError(
                f"overrides={given!r} does not map patterns to policies; write it as "
                '{"*mlp*": Policy(weights=bfloat4_b)}'
            )
        own = dict(given)
        checked |= {"overrides": types.MappingProxyType(own), "_in_order": tuple(own.items())}
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    def to_json(self) -> str:
        """In a versioned format that `from_json` reads."""
        return json.dumps({"format": FORMAT, "version": VERSION, **self._stored()})

    @classmethod
    def from_json(cls, text: str | bytes) -> Policy:
        stored = opened(text, FORMAT, VERSION, "a Tessella policy", "Policy.to_json")
        try:
            policy = cls._read({k: v for k, v in stored.items() if k not in ("format", "version")})
        except (TypeError, AttributeError, KeyError) as error:
            raise _ArgumentError(f"the policy is damaged ({error}); write it again") from None
        if isinstance(stored.get("overrides"), dict) and list(stored) == sorted(stored):
            _check_order_is_idle(policy)
        return policy

    def __repr__(self) -> str:
        """Returns the call that makes it, which Python and `tessella profile --policy` take."""
        given = self._plain() | ({"overrides": dict(self._in_order)} if self._in_order else {})
        return f"Policy({', '.join(f'{name}={value!r}' for name, value in given.items())})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Policy) and self._meaning() == other._meaning()

    def __hash__(self) -> int:
        return hash(self._meaning())

    def _meaning(self, default_norm: str | None = "fused") -> tuple[Any, ...]:
        """Returns what equal policies share. An override has no default norm, since it inherits."""
        overrides = tuple((key, each._meaning(None)) for key, each in self._in_order)
        return *(getattr(self, name) for name in OPTIONS), self.norm or default_norm, overrides

    def __reduce__(self) -> tuple[Any, ...]:
        return Policy.from_json, (self.to_json(),)

    def _stated(self) -> dict[str, Any]:
        values = ((name, getattr(self, name)) for name in (*OPTIONS, "norm"))
        return {name: value for name, value in values if value is not None}

    def _plain(self) -> dict[str, Any]:
        return {n: str(v) if n in FORMATS else v for n, v in self._stated().items()}

    def _stored(self) -> dict[str, Any]:
        overrides = [{"pattern": key, "policy": each._stored()} for key, each in self._in_order]
        return self._plain() | {"overrides": overrides}

    @classmethod
    def _read(cls, stored: dict[str, Any]) -> Policy:
        listed = stored.get("overrides", {})
        if isinstance(listed, list):
            listed = {each["pattern"]: each["policy"] for each in listed}
        overrides = {key: cls._read(each) for key, each in listed.items()}
        fields: dict[str, Any] = stored | {"overrides": overrides}
        return cls(**fields)

    def _at(self, scope: Sequence[str], used: set[str]) -> Policy:
        """What holds in that scope. The patterns that match it are added to `used`."""
        spellings = shown(scope), as_written(scope)
        paths = ["/".join(s[:n]) for s in spellings for n in range(bool(s), len(s) + 1)]
        stated = self._stated()
        for pattern, each in self._in_order:
            if any(fnmatch.fnmatchcase(path, pattern) for path in paths):
                used.add(pattern)
                stated |= each._at(scope, used)._stated()
        return Policy(**stated)

    def _narrows_weights(self, around: Policy | None = None) -> bool:
        """Returns whether some scope has a format for weights that its activations do not have."""
        own = Policy(**(around._stated() if around else {}) | self._stated())
        is_apart = own.weights is not None and own.weights != own.activations
        return is_apart or any(each._narrows_weights(own) for _, each in self._in_order)

    def _nested(self) -> list[tuple[str, Policy]]:
        """Its overrides, at any depth."""
        return [each for own in self._in_order for each in (own, *own[1]._nested())]


def _check_order_is_idle(policy: Policy) -> None:
    """Refuses overrides whose order was lost by sorting, if it could decide a setting."""
    for (first, a), (second, b) in itertools.combinations(policy._in_order, 2):
        may_overlap = any(sign in first + second for sign in "*?[")
        settings, later = a._stated(), b._stated()
        if may_overlap and any(later.get(name, own) != own for name, own in settings.items()):
            raise _ArgumentError(
                f"the policy's keys have been sorted, so which of {first!r} and {second!r} wins is "
                'lost; write its overrides in order, as [{"pattern": ..., "policy": {...}}, ...]'
            )
    for _, each in policy._in_order:
        _check_order_is_idle(each)


def _checked(name: str, value: Any) -> Any:
    if name in FLAGS:
        return checked_flag(name, value)
    if name in FORMATS:
        if "float" not in (own := format_name(value)):
            raise UnsupportedError(
                f"{name}={value!r} is not a format; use jnp.float32, jnp.bfloat16, jnp.float16, "
                "tessella.bfloat8_b or tessella.bfloat4_b"
            )
        return BLOCK_FLOATS.get(own, own)
    choices = FIDELITIES if name == "math_fidelity" else ("fused", "ttnn")
    return checked_choice(name, value, choices)
