"""The one clock that `cycle_count`, `measure` and `profile` read.

It works on StableHLO, where vmap, grad, remat and dead-code elimination have already happened and
control flow is only call, while and case.

That is why reads are resolved at lowering time. A clock carried in arrays cannot see a sibling op,
and one kept in a Ref or a callback breaks under those transformations. The price is that a read
must see its whole program, so `cycle_count` belongs in the outermost jit and `measure` has its own.

The scheduler reduces StableHLO, and the plan of each offloaded call, to launches and their
dependencies. Fixed control flow is worked out in NumPy, so the count is a constant in the program.
Where data decides, the op gets a shadow (`_shadows.py`). At a collective in a shadow, the chips
exchange their clocks too.

An op that `runs_beside` the others has cores of its own. It waits only for its operands, so the
program must order such ops among themselves.

A norm that needs other chips' data is still one primitive, so its derivative rules do not change.
Its lowering expands into one-chip kernels and collectives. `profile` lowers an outline, in which
the norms have no arithmetic.
"""
