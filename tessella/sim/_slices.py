"""What each thread did and when, for a trace."""

import dataclasses

from tessella.sim import _program as ir
from tessella.sim._state import Thread


@dataclasses.dataclass(slots=True)
class Slice:
    label: str
    start: int
    end: int


class Recorder:
    def __init__(self) -> None:
        self.slices: dict[Thread, list[Slice]] = {}

    def record(self, thread: Thread, label: str, end: int, start: int | None = None) -> None:
        """By default from the thread's present time. It joins a like slice that it carries on."""
        start = thread.time if start is None else start
        slices = self.slices.setdefault(thread, [])
        if slices and (slices[-1].label, slices[-1].end) == (label, start):
            slices[-1].end = end
        else:
            slices.append(Slice(label, start, end))


def label_of(instruction: object) -> str:
    match instruction:
        case ir.Compute():
            steps = [node.operation for node in instruction.steps if node.operation != "constant"]
            return (
                " ".join(dict.fromkeys(steps + ["accumulate"] * len(instruction.accumulates)))
                or "copy"
            )
        case ir.Operate(operation):
            return operation
        case ir.Burst(name, kind=kind):
            return f"{'read' if kind == 'bank' else kind} {name}"
        case ir.Transfer(ir.Window(tensor)):
            return f"read {tensor.name}"
        case ir.Transfer(_, ir.Window(tensor), over_link):
            return f"{'send' if over_link else 'write'} {tensor.name}"
        case ir.Transfer(ir.TeamSpan()):
            return "gather"
        case ir.Barrier():
            return "wait for copies"
        case ir.Wait(buffer):
            return f"wait for {buffer.name}"
        case ir.Reserve(buffer):
            return f"wait for room in {buffer.name}"
        case ir.Await(semaphore) | ir.Receive(semaphore):
            return f"wait for {semaphore}"
    return type(instruction).__name__.lower()
