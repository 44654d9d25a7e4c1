import pytest


@pytest.fixture
def torch():
    """Imported late, so that the quick tier never pays for it."""
    module = pytest.importorskip("torch", reason="needs the torch extra")
    module.manual_seed(0)
    module.set_num_threads(1)  # Its threads spin, which is ruinous on a busy machine.
    return module


@pytest.fixture(
    params=[pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def device(request):
    return request.param
