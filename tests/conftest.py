"""Fixtures that every folder of tests may use."""

import os

import pytest
from hypothesis import settings

from patchkit import wheels
from patchkit.workflows.pull import pull
from tests.support import small
from tests.support.cli import Patchkit

pytest.register_assert_rewrite("tests.ddtree.server.rig", "tests.ddtree.server.scenarios")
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


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker takes every launch, so that one server runs at a time, and starts at once."""
    for item in items:
        launches = item.get_closest_marker("launch")
        item.add_marker(pytest.mark.xdist_group("launch" if launches else item.path.stem))


def pytest_sessionfinish(session):
    """In CI every tool is installed, so a skipped test is a failure."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("CI") and reporter and reporter.stats.get("skipped"):
        reporter.write_line("error: tests were skipped, and CI allows none")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
