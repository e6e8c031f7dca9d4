import pytest


@pytest.fixture(scope="class", params=["0.5.11", pytest.param("1.0.1", marks=pytest.mark.releases)])
def release(request):
    """One release for each generation of the DFlash worker."""
    return request.param
