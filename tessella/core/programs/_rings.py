"""Moving pages into and out of a Tensix core's circular buffers."""

from collections.abc import Sequence

from tessella.core.programs._building import Code
from tessella.sim import _program as ir

BLOCK = 4
"""Pages handled at a time: half of the destination registers, in float32."""


def ring(name: str, dtype: str, pages: int) -> ir.Buffer:
    return ir.Buffer(name, dtype, pages, circular=True)


def whole(buffer: ir.Buffer, pages: int) -> ir.Span:
    """All that has just been reserved or waited for."""
    return ir.Span(buffer, 0, pages)


def filled(rings: Sequence[ir.Buffer], pages: int, code: Code) -> Code:
    return [*(ir.Reserve(r, pages) for r in rings), *code, *(ir.Push(r, pages) for r in rings)]


def emptied(rings: Sequence[ir.Buffer], pages: int, code: Code) -> Code:
    return [*(ir.Wait(r, pages) for r in rings), *code, *(ir.Pop(r, pages) for r in rings)]


def fetch(copies: Sequence[tuple[ir.Window | ir.Span | ir.TeamSpan, ir.Buffer]]) -> Code:
    return [
        *(ir.Reserve(buffer, source.pages) for source, buffer in copies),
        *(ir.Transfer(source, whole(buffer, source.pages)) for source, buffer in copies),
        ir.Barrier(),
        *(ir.Push(buffer, source.pages) for source, buffer in copies),
    ]


def drain(copies: Sequence[tuple[ir.Buffer, ir.Window | ir.Span]]) -> Code:
    if not copies:
        return []
    return [
        *(ir.Wait(buffer, target.pages) for buffer, target in copies),
        *(ir.Transfer(whole(buffer, target.pages), target) for buffer, target in copies),
        ir.Barrier(),
        *(ir.Pop(buffer, target.pages) for buffer, target in copies),
    ]


def spread(source: ir.Buffer, target: ir.Buffer, *, by_vector_unit: bool) -> Code:
    copy = ir.Spread(whole(source, 1), whole(target, 1), by_vector_unit)
    return emptied([source], 1, filled([target], 1, [copy]))
