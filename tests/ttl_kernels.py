"""Kernels in tt-lang. Each maker takes the module, so that tt-lang-sim can run the same source."""


def multicast_matmul(ttl, grid, depth, **options):
    """The first node of each row reads A's blocks and multicasts them, and so for columns and B."""

    @ttl.operation(grid=grid, **options)
    def matmul(a, b, y):
        columns, rows = ttl.grid_size(dims=2)
        m, n, blocks = (
            y.shape[0] // 32 // rows,
            y.shape[1] // 32 // columns,
            b.shape[0] // 32 // depth,
        )
        a_net = ttl.PipeNet([ttl.Pipe((0, r), (slice(1, columns), r)) for r in range(rows)])
        b_net = ttl.PipeNet([ttl.Pipe((c, 0), (c, slice(1, rows))) for c in range(columns)])
        a_dfb = ttl.make_dataflow_buffer_like(a, shape=(m, depth))
        b_dfb = ttl.make_dataflow_buffer_like(b, shape=(depth, n))
        sums_dfb = ttl.make_dataflow_buffer_like(y, shape=(m, n))
        y_dfb = ttl.make_dataflow_buffer_like(y, shape=(m, n))

        def share(net, dfb, part):
            with dfb.reserve() as block:

                def send(pipe):
                    ttl.copy(part, block).wait()
                    ttl.copy(block, pipe).wait()

                net.if_src(send)
                net.if_dst(lambda pipe: ttl.copy(pipe, block).wait())

        @ttl.datamovement()
        def read():
            column, _ = ttl.node(dims=2)
            for k in range(blocks):
                share(b_net, b_dfb, b[k * depth : (k + 1) * depth, column * n : (column + 1) * n])

        @ttl.compute()
        def multiply():
            with sums_dfb.reserve() as sums:
                sums.store(ttl.block.fill(0, shape=(m, n)))
            for k in range(blocks):
                target = y_dfb if k == blocks - 1 else sums_dfb
                with a_dfb.wait() as left, b_dfb.wait() as right, sums_dfb.wait() as so_far:  # noqa: SIM117
                    with target.reserve() as sums:
                        sums.store(so_far + left @ right)

        @ttl.datamovement()
        def write():
            column, row = ttl.node(dims=2)
            own = slice(row * m, (row + 1) * m)
            for k in range(blocks):
                share(a_net, a_dfb, a[own, k * depth : (k + 1) * depth])
            with y_dfb.wait() as block:
                ttl.copy(block, y[own, column * n : (column + 1) * n]).wait()

    return matmul


def of_whole_arrays(ttl, expression, **options):
    """One node takes each tensor as one block. `expression` gives a value for each result."""

    @ttl.operation(grid=(1, 1), **options)
    def whole(*tensors, inputs=expression.__code__.co_argcount):
        shapes = [(*x.shape[:-2], x.shape[-2] // 32, x.shape[-1] // 32) for x in tensors]
        dfbs = [
            ttl.make_dataflow_buffer_like(*each, 1) for each in zip(tensors, shapes, strict=True)
        ]
        parts = [x[tuple(slice(0, n) for n in s)] for x, s in zip(tensors, shapes, strict=True)]

        @ttl.datamovement()
        def read():
            for part, dfb in zip(parts[:inputs], dfbs, strict=False):
                with dfb.reserve() as block:
                    ttl.copy(part, block).wait()

        @ttl.compute()
        def compute():
            blocks = [dfb.wait() for dfb in dfbs[:inputs]]
            for value, dfb in zip(expression(*blocks), dfbs[inputs:], strict=True):
                with dfb.reserve() as block:
                    block.store(value)

        @ttl.datamovement()
        def write():
            for part, dfb in zip(parts[inputs:], dfbs[inputs:], strict=True):
                with dfb.wait() as block:
                    ttl.copy(block, part).wait()

    return whole


def relay(ttl, nodes, without=None):
    """Each node doubles a page into `scratch`, and the next reads it once a token says so.

    `without` names a synchronisation to leave out, with the node that lacks it.
    """

    @ttl.operation(grid=(nodes, 1))
    def relayed(x, scratch, y):
        net = ttl.PipeNet([ttl.Pipe((i, 0), ((i + 1) % nodes, 0)) for i in range(nodes)])
        x_dfb = ttl.make_dataflow_buffer_like(x, shape=(1, 1))
        doubled_dfb = ttl.make_dataflow_buffer_like(x, shape=(1, 1))
        y_dfb = ttl.make_dataflow_buffer_like(x, shape=(1, 1))

        def has(name, node=None):
            return without != (name, ttl.node(dims=1) if node is None else node)

        def wait(name, copy):
            if has(name):
                copy.wait()

        @ttl.datamovement()
        def read():
            own = ttl.node(dims=1)
            with x_dfb.reserve() as block:
                wait("read", ttl.copy(x[0, own], block))
            with y_dfb.reserve() as block:
                if has("token") and has("receive"):
                    net.if_dst(lambda pipe: wait("arrival", ttl.copy(pipe, block)))
                    ttl.copy(block, y[1, own]).wait()
                wait("second read", ttl.copy(scratch[0, (own - 1) % nodes], block))
                wait("result", ttl.copy(block, y[0, own]))

        @ttl.compute()
        def double():
            with x_dfb.wait() as block, doubled_dfb.reserve() as doubled:
                doubled.store(block + block)

        @ttl.datamovement()
        def write():
            own = ttl.node(dims=1)
            with doubled_dfb.wait() as block:
                written = ttl.copy(block, scratch[0, own])
                wait("write", written)
                if has("token", (own + 1) % nodes) and has("send"):
                    net.if_src(lambda pipe: wait("departure", ttl.copy(block, pipe)))
                written.wait()

    return relayed
