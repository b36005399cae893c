"""The settings that all tests share.

Beside `extended` and `slow`, a test may have these markers:

- `both_jax`, if a JAX release could break it.
- `both_backends`, if it guards bits against XLA, so that `make test-xla` runs it again.
- `unoptimised`, if it guards none. LLVM's optimiser is then off, which saves about 40% of a
  compile. `unoptimised(False)` exempts one test of a marked file.

In a parameterized class, put a marker directly above `def`, or it has no effect. To mark some
cases as slow, put `support.slow_except` above absl's decorator, or use `pytest.param`.

Most of the time is XLA's compiler, so compile little:

- Sweep strategies with `interpret=True`. They share one compiled program, which a test asserts.
- Take cycles from `profile`, on shapes.
- Jit a reference. Run op by op, each op is compiled on its own.

Workers and later runs share compiled programs through `.jax_cache/`, which is safe to delete. Its
key holds the program, XLA's version and its options, so a changed kernel is compiled again. CI
starts with an empty one.
"""

import gc
import os
import pathlib

import jax
import pytest

os.environ.pop("TESSELLA_DEVICE", None)
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

# The environment passes the cache on to the examples' processes.
CACHE = pathlib.Path(__file__).parent.parent / ".jax_cache"
jax.config.update(
    "jax_compilation_cache_dir", os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(CACHE))
)
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def pytest_addoption(parser):
    parser.addoption("--x64", action="store_true", help="run with jax_enable_x64")


def pytest_configure(config):
    jax.config.update("jax_enable_x64", config.getoption("--x64"))


def is_unoptimised(item):
    marker = item.get_closest_marker("unoptimised")
    return marker is not None and marker.args != (False,)


def pytest_collection_modifyitems(items):
    items.sort(key=is_unoptimised)  # so that no worker has to clear its caches


def pytest_collection_finish():
    # Tracing makes many objects, and by default Python keeps searching all of them for cycles.
    gc.freeze()
    gc.set_threshold(100_000, 20, 100)


@pytest.fixture(autouse=True)
def optimiser(request, monkeypatch):
    wanted = is_unoptimised(request.node)
    if jax.config.read("jax_disable_most_optimizations") and not wanted:
        jax.clear_caches()  # jit's caches ignore the flag, and would hand on unoptimised code
    jax.config.update("jax_disable_most_optimizations", wanted)
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(wanted))


@pytest.fixture(autouse=True)
def verifier(monkeypatch):
    """Checks every plan that a clock reads."""
    from tessella.clock import _schedule  # once JAX is configured
    from tessella.compiler._second_stage import planned
    from tessella.compiler.plan._verifying import verify

    def verified(*args):
        verify(plan := planned(*args))
        return plan

    monkeypatch.setattr(_schedule, "planned", verified)
