import os

import jax

os.environ.pop("TESSELLA_DEVICE", None)
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")


def pytest_addoption(parser):
    parser.addoption("--x64", action="store_true", help="run with jax_enable_x64")


def pytest_configure(config):
    jax.config.update("jax_enable_x64", config.getoption("--x64"))
