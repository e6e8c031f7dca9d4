import pytest

from tests.support.patches import DIALECTS, InProcess


@pytest.fixture
def run(tmp_path):
    """A workspace whose snapshot is the small package that the dialect cases patch."""
    run = InProcess(tmp_path / "workspace")
    run("pull", "--from", DIALECTS / "base")
    return run
