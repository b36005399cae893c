"""Interleaved timings. Only ratios within one run mean anything."""

import functools
import gc
import random
import resource
import statistics
import sys
import time

import jax


def seconds(run, calls=1):
    start = time.perf_counter()
    for _ in range(calls):
        jax.block_until_ready(run())
    return time.perf_counter() - start


def cold_seconds(run):
    """With JAX's caches and Tessella's empty."""
    jax.clear_caches()
    for each in gc.get_objects():
        if type(each) is functools._lru_cache_wrapper and each.__module__.startswith("tessella"):
            each.cache_clear()
    return seconds(run)


def peak_bytes():
    """Of the whole process, so far."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024)


def ratios(ours, others, rounds, clock=seconds):
    """The median of our time over each other's. Order matters to caches, so rounds shuffle it."""
    runs, order, timed = [ours, *others], random.Random(0), []
    for _ in range(rounds):
        places = order.sample(range(len(runs)), len(runs))
        timed.append({place: clock(runs[place]) for place in places})
    return [statistics.median(t[0] / t[place] for t in timed) for place in range(1, len(runs))]
