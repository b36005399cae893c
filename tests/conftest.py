import os
import pathlib
import random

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
    parser.addoption("--half", type=int, choices=(1, 2), help="run that half of the slow tests")


def pytest_configure(config):
    jax.config.update("jax_enable_x64", config.getoption("--x64"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if half := config.getoption("--half"):
        slow = [item for item in items if item.get_closest_marker("slow")]
        # Every other case would give each half only one value of a sweep's last parameter.
        random.Random(0).shuffle(slow)
        other_half = set(slow[half % 2 :: 2])
        config.hook.pytest_deselected(items=list(other_half))
        items[:] = [item for item in items if item not in other_half]
