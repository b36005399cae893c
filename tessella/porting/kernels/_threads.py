"""Prints a thread of a tile program as C++."""

import re
from collections.abc import Iterator, Mapping, Sequence

from tessella.core._ttnn_calls import NoCallError
from tessella.sim import _program as ir
from tessella.sim._index import Index, text_of

_ON_RINGS = {
    ir.Reserve: "cb_reserve_back",
    ir.Push: "cb_push_back",
    ir.Wait: "cb_wait_front",
    ir.Pop: "cb_pop_front",
}


def identifier(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")


def buffer_name(buffer: ir.Buffer) -> str:
    return f"cb_{identifier(buffer.name)}_pages"


def tensor_name(name: str) -> str:
    return f"TENSOR_{identifier(name).upper()}"


def semaphores_of(body: Sequence[ir.Instruction]) -> list[str]:
    used = (each for each, _ in ir.executions(body) if isinstance(each, ir.Signal | ir.Await))
    return list(dict.fromkeys(each.semaphore for each in used))


class ThreadPrinter:
    def __init__(self, program: ir.Program, cohort: ir.Cohort, semaphores: Sequence[str]) -> None:
        self._program, self._semaphores = program, semaphores
        self._buffers = [buffer for buffer in cohort.buffers if buffer.circular]
        ends = (*cohort.resident_inputs, *cohort.resident_outputs)
        self._shards: Mapping[ir.Buffer, ir.Window | None] = {
            e.local.buffer: e.window for e in ends
        }
        self._under_way: dict[str, None] = {}
        """Whether reads or writes have been started since the last barrier."""

    def dataflow(self, body: Sequence[ir.Instruction]) -> str:
        own = semaphores_of(body)
        declared = (f"Semaphore {name}({self._semaphores.index(name)});" for name in own)
        return _main([*declared, *self._lines(body), *["finish();"] * bool(own)])

    def compute(self, body: Sequence[ir.Instruction]) -> str:
        first = buffer_name(self._buffers[0])
        return _main(
            [f"init_sfpu({first}.id, {first}.id);", "RUN(set_constants());", *self._lines(body)]
        )

    def _lines(self, body: Sequence[ir.Instruction]) -> Iterator[str]:
        for instruction in body:
            match instruction:
                case ir.Repeat(variable, count, inner):
                    yield from _loop(variable, count, 1, list(self._lines(inner)))
                case ir.Reserve() | ir.Push() | ir.Wait() | ir.Pop():
                    name = buffer_name(instruction.buffer)
                    yield f"{_ON_RINGS[type(instruction)]}({name}.id, {instruction.pages});"
                case ir.Transfer():
                    yield self._transfer(instruction)
                case ir.Multicast(source, target):
                    self._under_way["write"] = None
                    names = buffer_name(source.buffer), buffer_name(target.buffer)
                    yield f"multicast({names[0]}, {source.pages}, {names[1]});"
                case ir.Barrier():
                    yield from (f"noc_async_{kind}_barrier();" for kind in self._under_way)
                    self._under_way.clear()
                case ir.Signal(semaphore, to):
                    yield f"{semaphore}.signal_{to}();"
                case ir.Await(semaphore, count):
                    yield f"{semaphore}.wait_for({count});"
                case ir.Compute():
                    yield from _actions(instruction)
                case ir.Configure():
                    yield ""
                case _:
                    raise NotImplementedError(f"no generated kernel has {instruction}")

    def _transfer(self, transfer: ir.Transfer) -> str:
        source, target = transfer.source, transfer.target
        if isinstance(target, ir.Window) or target.buffer in self._shards:
            self._under_way["write"] = None
            return f"write({self._pages(target)}, {buffer_name(_buffer_of(source))});"
        self._under_way["read"] = None
        ring = buffer_name(target.buffer)
        if isinstance(source, ir.TeamSpan):
            pages = f"{source.per_member}, {_text(source.start)}, {source.pages}"
            return f"gather({buffer_name(source.buffer)}, {pages}, {ring});"
        is_cut = isinstance(source, ir.Window) and source.has_one_row
        size = f", {self._program.bytes_of_each(transfer)}" * is_cut
        return f"read({self._pages(source)}, {ring}{size});"

    def _pages(self, place: ir.Window | ir.Span) -> str:
        """Returns the tensor, the first page's number, the step to the next, and the count."""
        if place.shift:
            raise NoCallError(
                f"it reads a slice that starts {place.shift} columns into a page; slice at "
                "multiples of 32, or before the kernel"
            )
        window = place if isinstance(place, ir.Window) else self._shards[place.buffer]
        if window is None:
            raise TypeError(place)
        band, column = window.band, window.column
        if isinstance(place, ir.Span):  # the core's own shard, which the NoC also reaches
            band, column = (
                band + place.start // window.columns,
                column + place.start % window.columns,
            )
        _, columns = window.tensor.pages(self._program.page_shape)
        step = columns if place is window and window.bands > 1 else 1
        first = _text(band * columns + column)
        return f"{tensor_name(window.tensor.name)}, {first}, {step}, {place.pages}"


def _buffer_of(place: ir.Window | ir.Span | ir.TeamSpan) -> ir.Buffer:
    if isinstance(place, ir.Window):
        raise TypeError(place)
    return place.buffer


def _actions(compute: ir.Compute) -> list[str]:
    is_loop = compute.columns > compute.stride
    fixed = {} if is_loop else {ir.PAGE_IN_COMPUTE.name: 0}
    lines = []
    for action in compute.actions:
        match action:
            case ir.Acquire():
                lines.append("tile_regs_acquire();")
            case ir.Unpack(buffer, page, slot):
                lines.append(f"unpack({buffer_name(buffer)}, {_text(page, fixed)}, {slot});")
            case ir.Turn(slot):
                lines.append(f"transpose({slot});")
            case ir.Routine(name):
                in_row = _text(compute.first_column + ir.PAGE_IN_COMPUTE, fixed)
                lines.append(f"RUN({name}({in_row * action.takes_page}));")
            case ir.Pack(pages, clears=clears):
                packs = (f"pack({s}, {buffer_name(b)}, {_text(p, fixed)});" for s, b, p in pages)
                lines += [
                    "tile_regs_commit();",
                    "tile_regs_wait();",
                    *packs,
                    f"tile_regs_release{'' if clears else '_uncleared'}();",
                ]
    variable = ir.PAGE_IN_COMPUTE.name
    return _loop(variable, compute.columns, compute.stride, lines) if is_loop else lines


def _text(index: Index, fixed: Mapping[str, int] | None = None) -> str:
    return text_of(index, fixed or {}).replace("first ", "first_")


def _loop(variable: str, end: int, step: int, lines: Sequence[str]) -> list[str]:
    advance = f"++{variable}" if step == 1 else f"{variable} += {step}"
    heading = f"for (uint32_t {variable} = 0; {variable} < {end}; {advance}) {{"
    return [heading, *_indented(lines), "}"]


def _indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}".rstrip() for line in lines[not lines[0] :]] if lines else []


def _main(lines: Sequence[str]) -> str:
    starts = [
        f"const uint32_t {name} = argument({name.upper()});"
        for name in ("first_band", "first_column")
        if any(name in line for line in lines)
    ]
    return "\n".join(["void kernel_main() {", *_indented([*starts, *lines]), "}"])
