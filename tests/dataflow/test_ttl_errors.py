"""Each fault of a tt-lang kernel is reported at the user's line."""

import linecache
import re

import jax
import numpy as np
import pytest

import tessella as ts
from tessella import ttl

import ttl_kernels
from support import shaped

X = shaped(32, 64)


def failure(kind, operation, out_shape=X, x=X):
    """Returns the message, with each file and line replaced by the source that is there."""
    with pytest.raises(kind) as found:
        jax.eval_shape(ttl.call(operation, out_shape), x)

    def source(place):
        return f"<{linecache.getline(place[1], int(place[2])).strip()}>"

    return re.sub(r"(\S+\.py):(\d+)", source, str(found.value))


def fetch(x, into):
    with into.reserve() as block:
        ttl.copy(x[0, ttl.node(1)], block).wait()


def negate(given, made):
    with given.wait() as block, made.reserve() as result:
        result.store(-block)


def put(made, y):
    with made.wait() as block:
        ttl.copy(block, y[0, ttl.node(1)]).wait()


def kernel(read=fetch, compute=negate, write=put, grid=(2, 1), shape=(1, 1), count=2):
    @ttl.operation(grid=grid)
    def negated(x, y):
        x_dfb = ttl.make_dataflow_buffer_like(x, shape, count)
        y_dfb = ttl.make_dataflow_buffer_like(y, shape=(1, 1))

        @ttl.datamovement()
        def reader():
            read(x, x_dfb)

        @ttl.compute()
        def worker():
            compute(x_dfb, y_dfb)

        @ttl.datamovement()
        def writer():
            write(y_dfb, y)

    return negated


def test_a_deadlock_names_each_waiting_thread():
    assert failure(ts.DeadlockError, kernel(read=lambda *_: None)).splitlines()[1:] == [
        "  <with given.wait() as block, made.reserve() as result:>: worker() on node (0, 0), "
        "node (1, 0) waits for a block of x_dfb, which is empty",
        "  <with made.wait() as block:>: writer() on node (0, 0), node (1, 0) waits for a block of "
        "y_dfb, which is empty",
    ]


def test_a_race_names_both_accesses():
    def write(made, y):
        with made.wait() as block:
            if ttl.node(1):
                ttl.copy(block, y[0, 1]).wait()
            else:
                ttl.copy(block, y[0, 1:2]).wait()

    heading, *accesses = failure(ts.RaceError, kernel(write=write)).splitlines()
    assert "page (0, 1) of y" in heading
    assert sorted(accesses) == [
        "  <ttl.copy(block, y[0, 1:2]).wait()>: writer() on node (0, 0) writes it",
        "  <ttl.copy(block, y[0, 1]).wait()>: writer() on node (1, 0) writes it",
    ]


def test_two_threads_that_fill_one_buffer_race():
    @ttl.operation(grid=(1, 1))
    def twice(x, y):
        dfb = ttl.make_dataflow_buffer_like(x, (1, 1))
        for _ in range(2):
            ttl.datamovement()(lambda: fetch(x, dfb))

    assert "race on page 0 of dfb on node (0, 0)" in failure(ts.RaceError, twice)


def unawaited(x, into):
    with into.reserve() as block:
        ttl.copy(x[0, 0], block)


def unawaited_at_the_end(made, y):
    ttl.copy(made.wait(), y[0, 0])


def reads_too_soon(given, made):
    with made.reserve() as result:
        result.store(result + given.wait())


def reads_too_late(given, made):
    with given.wait() as block:
        value = -block
    made.reserve().store(value + block)


def writes_only_one(made, y):
    if not ttl.node(1):
        put(made, y)


def reads_the_result(made, y):
    with made.wait() as block:
        ttl.copy(y[0, ttl.node(1)], block).wait()
        ttl.copy(block, y[0, ttl.node(1)]).wait()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"read": unawaited}, "the copy at <ttl.copy(x[0, 0], block)> has not been awaited"),
        ({"write": unawaited_at_the_end}, "y[0, 0])>: writer() on node (0, 0) starts a copy that"),
        ({"compute": reads_too_soon}, "given.wait())>: worker() on node (0, 0) reads a block of y"),
        ({"compute": reads_too_late}, "which was popped at <with given.wait() as block:>"),
        ({"read": lambda x, dfb: dfb.reserve().push()}, "pushes a block of x_dfb before it is wri"),
        ({"write": lambda dfb, y: dfb.wait().pop()}, "pops a block of y_dfb before it is read"),
        ({"write": writes_only_one}, "1 of the 2 pages of the result y are left unwritten, such "),
        ({"write": writes_only_one}, "(0, 1); others are written at <ttl.copy(block, y[0, ttl.no"),
        ({"write": reads_the_result}, "block).wait()>: writer() on node (0, 0) reads a page of y"),
        ({"count": 400}, "like(x, shape, count)>: x_dfb takes 1,638,400"),
    ],
)
def test_a_misuse_of_memory_names_its_line(changes, message):
    assert message in failure(ts.TileMemoryError, kernel(**changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"read": lambda x, dfb: x[0, 2]}, "axis 1 of x is sliced at 2:3; take some of 0:2"),
        ({"shape": (1, 2)}, "between 1 float32 tiles of x and 2 float32 tiles of x_dfb"),
        ({"compute": lambda given, _: given.wait() * 2}, "has 2 where a block belongs"),
        ({"compute": lambda a, _: a.wait() + ttl.block.fill(0, (1, 2))}, "(1, 1) and (1, 2)"),
        ({"read": lambda x, dfb: -dfb.reserve()}, "belongs in a @ttl.compute() thread"),
        ({"compute": lambda a, b: ttl.copy(a, b)}, "belongs in a @ttl.datamovement() thread"),
        ({"grid": (12, 1)}, "has 11 columns and 10 rows"),
    ],
)
def test_a_bad_argument_names_its_values(changes, message):
    assert message in failure(ValueError, kernel(**changes))


def test_a_bad_call_says_what_to_do():
    with pytest.raises(ValueError, match=r"use ttl.call\(negated, out_shape\)"):
        kernel()(X, X)
    with pytest.raises(ts.UnsupportedError, match="IPU"):
        ttl.call(kernel(), X, "bow")(np.ones(X.shape, "f"))
    assert "1 inputs and 2 outputs" in failure(ValueError, kernel(), [X, X])
    assert "int32" in failure(ts.UnsupportedError, kernel(), x=shaped(32, 64, dtype="int32"))


def test_a_program_past_the_limits_is_refused(monkeypatch):
    assert "4,194,304 pages" in failure(ts.UnsupportedError, kernel(), x=shaped(2**16, 2**16))
    monkeypatch.setattr("tessella.ttl._threads.MOST_INSTRUCTIONS", 1000)
    endless = kernel(read=lambda *args: [fetch(*args) for _ in iter(int, 1)])
    assert "past the limit of 1,000 instructions" in failure(ts.UnsupportedError, endless)


REMOVALS = {
    **dict.fromkeys(("read", "second read", "result", "arrival", "departure"), ts.TileMemoryError),
    "write": ts.RaceError,
    "token": ts.RaceError,
    "receive": ts.RaceError,
    "send": ts.DeadlockError,
}


@pytest.mark.parametrize("seed", range(3))
def test_each_synchronisation_that_is_removed_is_reported(seed):
    rng = np.random.default_rng(seed)
    nodes = int(rng.integers(2, 8))
    x = shaped(32, 32 * nodes)
    outputs = x, shaped(64, 32 * nodes)
    assert jax.eval_shape(ttl.call(ttl_kernels.relay(ttl, nodes), outputs), x) == outputs
    for name, kind in REMOVALS.items():
        faulty = ttl_kernels.relay(ttl, nodes, without=(name, int(rng.integers(nodes))))
        assert re.search(r"<.*copy.*>", failure(kind, faulty, outputs, x))


def test_a_deadlock_names_each_nodes_own_pipe_and_a_buffer_in_a_list():
    @ttl.operation(grid=(2, 1))
    def ring(x, y):
        net = ttl.PipeNet([ttl.Pipe((i, 0), (1 - i, 0)) for i in np.arange(2)])
        dfbs = [ttl.make_dataflow_buffer_like(x, (1, 1))]
        ttl.datamovement()(lambda: net.if_dst(lambda p: ttl.copy(p, dfbs[0].reserve()).wait()))
        ttl.datamovement()(lambda: put(dfbs[0], y))

    message = failure(ts.DeadlockError, ring)
    assert "node (0, 0) waits for a block through the pipe from (1, 0) to (0, 0)" in message
    assert "node (1, 0) waits for a block through the pipe from (0, 0) to (1, 0)" in message
    assert "waits for a block of dfbs[0]" in message


@pytest.mark.parametrize(
    ("ends", "message"),
    [
        (((0, 0), (2, 0)), "off the grid (2, 1)"),
        (((slice(0, 2), 0), 1), "only dst may have slices"),
        (([0, 0], [1, 0]), "as a tuple"),
    ],
)
def test_a_bad_pipe_names_its_line(ends, message):
    def read(*_):
        pipe = ttl.Pipe(*ends)
        ttl.PipeNet([pipe]).is_src()

    found = failure(ValueError, kernel(read=read))
    assert found.startswith("<pipe = ttl.Pipe(*ends)>") and message in found


def test_a_net_of_the_module_says_which_nodes_run(monkeypatch):
    monkeypatch.setitem(globals(), "NET", ttl.PipeNet([ttl.Pipe(0, 1)]))
    (op,) = ts.profile(ttl.call(kernel(grid=(4, 1)), X))(X).ops
    assert op.num_tiles == 2


def test_a_number_that_jit_has_traced_is_not_taken_for_a_tensor():
    assert "x is a Python number" in failure(ValueError, kernel(), x=0.0)
