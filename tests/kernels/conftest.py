import pytest

import tests.support.tree_step  # noqa: F401 (switches the interpreter on)


@pytest.fixture(params=["wide", "gpu"])
def tiles(request, monkeypatch):
    """Run a test with the interpreter's tiles, and with those that a GPU gets."""
    monkeypatch.setattr("kernels.tiling.WIDE_TILES", request.param == "wide")
