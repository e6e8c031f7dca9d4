"""Fixtures that every folder of tests may use."""

import pytest
from hypothesis import settings

from patchkit import wheels
from patchkit.pull import pull
from tests.support import small
from tests.support.cli import Patchkit

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def patchkit(tmp_path):
    """The real command, in an empty workspace."""
    (tmp_path / "workspace").mkdir()
    return Patchkit(tmp_path / "workspace")


@pytest.fixture(scope="session")
def wheel():
    """The path of a release's real wheel, from patchkit's cache."""
    return wheels.fetch


@pytest.fixture
def pulled(patchkit, tmp_path):
    """The same, with a snapshot of a small package."""
    pull(patchkit.workspace, str(small.source(tmp_path / "source")))
    return patchkit
