import json

import pytest

from patchkit.workflows.pull import pull
from tests.support import small, toy_server


@pytest.fixture
def toy(patchkit, tmp_path, monkeypatch):
    """A workspace with a snapshot of the toy server."""
    monkeypatch.setenv("PATCHKIT_CACHE", str(tmp_path / "cache"))
    pull(patchkit.workspace, str(small.source(tmp_path / "source", toy_server.FILES)))
    return patchkit


@pytest.fixture(scope="session")
def toy_python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy-environment")
    toy_server.make_environment(folder)
    return folder


@pytest.fixture
def launch(toy, toy_python):
    """Runs `verify --launch --json`, and returns the report with its rungs by name."""

    def run(*arguments, python=toy_python, **options):
        place = ["--python", python] if python else []
        report = json.loads(
            toy("verify", "--launch", "--json", *place, *arguments, **options).stdout
        )
        return report | {rung["name"]: rung for rung in report["rungs"]}

    return run
