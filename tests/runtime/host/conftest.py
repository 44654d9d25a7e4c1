import jax
import pytest
from jax.sharding import AxisType

from shunter import host


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def platform(request):
    """Runs a test in the quick tier, and again on a GPU."""
    assert jax.default_backend() == {"cpu": "cpu", "cuda": "gpu"}[request.param]
    return request.param


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    return jax.make_mesh((2, 2), ("a", "b"), (request.param,) * 2)


@pytest.fixture(autouse=True)
def nothing_is_left_to_raise():
    yield
    host.flush()
