"""The program IR, the event engine and the machines that run it. Internal.

A program gives each tile buffers and threads. Threads wait on circular buffers, semaphores, syncs
and their own transfers. Sizes and trip counts are fixed, and only addresses vary, so timing does
not depend on data. That allows two exact shortcuts, both tested against the full run:

- Symmetry. Tiles with the same code are run once, and their DRAM traffic is multiplied. This is why
  pages are dealt to banks in turn, not by address, and why a trip over the NoC is priced by laps.
  Tiles in teams are alike only if their teams are.
- Steady state. When the chip's whole state recurs in a loop, the remaining periods are skipped.

A collective is simulated on one chip, which receives what it sends, since all chips do the same.
The tests also run its program on a whole line of chips, with data.

The interpreter is the same engine with memory attached. Alike tiles take each step together, each
on its own bytes, as the leading axis of NumPy arrays; a test compares that with one by one. Fresh
bytes and page padding are NaN, and a transfer happens only once it is awaited. It reports
deadlocks, overflows and reads of unwritten memory. JAX rewraps an exception from a callback, so a
plan is first rehearsed on zeros while it is lowered. A tile's own shards, and what a team gathers
and multicasts, are in the tiles' memories. Other L1 arrays are kept beside DRAM's, with their room
set aside on each core.

`_checking` runs a program without data, to find races and to follow what each page is made from.
"""
