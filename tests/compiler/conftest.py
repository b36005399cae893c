import jax
import pytest


@pytest.fixture(autouse=True)
def promoting_as_users_do():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
