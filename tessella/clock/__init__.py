"""The one clock that `cycle_count`, `measure` and `profile` read.

It works on StableHLO, where vmap, grad, remat and dead-code elimination have already happened and
control flow is only call, while and case.
"""
