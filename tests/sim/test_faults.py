"""Small hand-written programs, each one instruction away from a correct one."""

import numpy as np
from absl.testing import parameterized

import tessella as ts
from tessella.sim import _program as ir
from tessella.sim._engine import execute_program, time_program
from tessella.sim._storage import Storage

from support import normal

RING = ir.Buffer("pipe", "float32", 2, circular=True)
PAGE = ir.Span(RING, 0, 1)
SOURCE, TARGET = (ir.PagedArray(name, "float32", 1, 20, 24) for name in ("source", "target"))
READ = ir.Transfer(ir.Window(SOURCE, 0, 0, 1, 1), PAGE)
WRITE = ir.Transfer(PAGE, ir.Window(TARGET, 0, 0, 1, 1))
READER = [ir.Reserve(RING, 1), READ, ir.Barrier(), ir.Push(RING, 1)]
WRITER = [ir.Wait(RING, 1), WRITE, ir.Barrier(), ir.Pop(RING, 1)]


def program(reader=READER, writer=WRITER, buffers=(RING,)):
    return ir.Program((32, 32), [ir.Cohort({3: {}}, buffers, {"reader": reader, "writer": writer})])


def run(*args, **kwargs):
    storage = Storage({"source": normal(20, 24)})
    execute_program(program(*args, **kwargs), ts.device("p150"), storage)
    return storage.result("target")


class FaultTest(parameterized.TestCase):
    def test_the_correct_program_copies_its_bytes(self):
        ts.testing.assert_same_bits(run(), normal(20, 24))

    def test_padding_is_poisoned(self):
        whole = ir.Window(ir.PagedArray("target", "float32", 1, 32, 32), 0, 0, 1, 1)
        page = run(writer=[ir.Wait(RING, 1), ir.Transfer(PAGE, whole), ir.Barrier()])
        self.assertEqual(np.isnan(page).sum(), 32 * 32 - 20 * 24)

    def test_deadlock_names_who_waits_for_what_without_data(self):
        stuck = program([*READER, ir.Await("go", 1)], [ir.Wait(RING, 2), ir.Signal("go")])
        with self.assertRaises(ts.DeadlockError) as caught:
            time_program(stuck, ts.device("p150"))
        self.assertIn("the reader of tile 3 waits for semaphore 'go'", str(caught.exception))
        self.assertIn(
            "the writer of tile 3 waits for 2 pages in buffer 'pipe', which holds 1",
            str(caught.exception),
        )

    def test_deadlock_on_a_full_buffer(self):
        with self.assertRaisesRegex(ts.DeadlockError, "reader.*1 free pages in buffer 'pipe'"):
            run(READER * 3, [])

    def test_deadlock_on_a_sync_that_a_tile_skips(self):
        cohorts = [ir.Cohort({n: {}}, [], {"supervisor": [ir.Sync()] * n}) for n in (1, 2)]
        with self.assertRaisesRegex(ts.DeadlockError, "tile 2 waits for a sync.*tile 1 does not"):
            time_program(ir.Program((1, 1), cohorts), ts.device("bow"))

    @parameterized.named_parameters(
        ("push", {"reader": [*READER[:3], ir.Push(RING, 2)]}, "reader of tile 3 overflows.*'pipe'"),
        ("write", {"reader": READER[1:]}, "overflows buffer 'pipe'.*reserved 0"),
        ("pop", {"writer": [*WRITER[:3], ir.Pop(RING, 2)]}, "pops 2 pages.*holds 1"),
        ("l1", {"buffers": [RING, ir.Buffer("big", "float32", 373)]}, "1,536,000 bytes"),
        (
            "dram",
            {"reader": [READER[0], ir.Transfer(ir.Window(SOURCE, 1, 0, 1, 1), PAGE), *READER[2:]]},
            "out of bounds in 'source'",
        ),
    )
    def test_overflow(self, changes, message):
        with self.assertRaisesRegex(ts.TileMemoryError, message):
            run(**changes)

    def test_overflow_of_a_plain_buffer(self):
        plain = ir.Buffer("plain", "float32", 1)
        fill = ir.Fill(ir.Span(plain, 1, 1), 0.0)
        with self.assertRaisesRegex(ts.TileMemoryError, "overflows buffer 'plain'"):
            run([fill], [], [plain])

    @parameterized.named_parameters(
        ("no_read_barrier", {"reader": [*READER[:2], READER[3]]}, "writer of tile 3 reads page 0"),
        ("no_wait", {"writer": WRITER[1:]}, "writer of tile 3 reads unwritten"),
        (
            "early_pop",
            {"writer": [*WRITER[:2], WRITER[3], WRITER[2]]},
            "'pipe', which is unwritten",
        ),
        ("no_write_barrier", {"writer": WRITER[:2]}, "'target' unwritten"),
        (
            "dram",
            {"reader": [READER[0], ir.Transfer(WRITE.target, PAGE), *READER[2:]]},
            "part of 'target' that is unwritten",
        ),
    )
    def test_read_of_unwritten_memory(self, changes, message):
        with self.assertRaisesRegex(ts.TileMemoryError, message):
            run(**changes)

    def test_write_to_an_input(self):
        with self.assertRaisesRegex(ts.TileMemoryError, "which is an input"):
            run(writer=[WRITER[0], ir.Transfer(PAGE, READER[1].source), *WRITER[2:]])


class TeamTest(parameterized.TestCase):
    """Tile 3 leads. It reads a page that tile 4 has, and multicasts it."""

    BOX, INBOX = ir.Buffer("box", "float32", 1), ir.Buffer("inbox", "float32", 1, circular=True)
    MEMBER = (*READER, ir.Reserve(INBOX, 1), ir.Signal("ready", "leader"), ir.Await("sent", 1))
    LEADER = (
        ir.Reserve(INBOX, 1),
        ir.Await("ready", 1),
        ir.Transfer(ir.TeamSpan(RING, 1, 1, per_member=1), ir.Span(BOX, 0, 1)),
        ir.Barrier(),
        ir.Multicast(ir.Span(BOX, 0, 1), ir.Span(INBOX, 0, 1), rectangles=1),
        ir.Barrier(),
        ir.Signal("sent", "team"),
    )

    def result(self, leader=LEADER, member=MEMBER):
        write = ir.Transfer(ir.Span(self.INBOX, 0, 1), WRITE.target)
        codes = {3: leader, 4: [*member, ir.Push(self.INBOX, 1), write, ir.Barrier()]}
        buffers = RING, self.BOX, self.INBOX
        cohorts = [ir.Cohort({t: {}}, buffers, {"writer": code}) for t, code in codes.items()]
        storage = Storage({"source": normal(20, 24)})
        execute_program(ir.Program((32, 32), cohorts, teams=[(3, 4)]), ts.device("p150"), storage)
        return storage.result("target")

    def test_the_correct_program_copies_its_bytes(self):
        ts.testing.assert_same_bits(self.result(), normal(20, 24))

    def test_gathering_without_the_semaphore(self):
        with self.assertRaisesRegex(ts.TileMemoryError, "tile 3 reads unwritten.*on tile 4"):
            self.result(leader=self.LEADER[:1] + self.LEADER[2:])

    def test_multicast_to_a_member_that_has_no_room(self):
        with self.assertRaisesRegex(ts.TileMemoryError, "overflows buffer 'inbox' on tile 4"):
            self.result(member=(*READER, *self.MEMBER[-2:]))

    def test_a_signal_is_used_up(self):
        with self.assertRaisesRegex(ts.DeadlockError, "tile 4 waits for semaphore 'sent'"):
            self.result(member=(*self.MEMBER, ir.Await("sent", 1)))
