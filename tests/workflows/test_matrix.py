import json

import pytest

from patchkit.series import find
from patchkit.workflows.matrix import matrix
from tests.support import small


def test_each_release_shows_what_became_of_each_step(pulled, tmp_path):
    small.three_kinds(pulled.root)
    sources = [
        small.source(tmp_path / name, {"srt/server_args.py": small.ARGS.replace("return 1", code)})
        for name, code in [("fits", "return 1"), ("absorbed", "return 10"), ("moved", "return 7")]
    ]
    before = small.read(pulled.workspace.snapshot)
    options = [word for source in [*sources, "./absent"] for word in ("-r", source)]
    result = pulled("matrix", "toy", *options, status=1)
    assert "toy: ten     +  =  X" in result.stdout
    assert "passes compile, names" in result.stdout
    assert "ten: srt/server_args.py" in result.stdout and "./absent does not exist" in result.stdout
    assert f"fails on {sources[2]}, ./absent" in result.stderr
    assert small.read(pulled.workspace.snapshot) == before


def test_a_series_that_fits_but_fails_a_rung_does_not_pass(pulled, tmp_path):
    small.diff_series(pulled.root, "mine", small.returning("first", 1, "undefined"))
    (row,) = matrix(pulled.workspace, ["mine"], [str(tmp_path / "source")], launch=False)
    assert not row.passed
    assert [rung.name for rung in row.rungs if rung.failed] == ["names"]


@pytest.mark.slow
@pytest.mark.parametrize("step", [6, pytest.param(1, marks=pytest.mark.releases)])
def test_ddtree_passes_the_static_rungs_on_the_tested_releases(patchkit, step):
    tested = find(patchkit.workspace, "ddtree").tested[step // 2 :: step]
    options = [word for release in tested for word in ("-r", release)]
    rows = json.loads(patchkit("matrix", "ddtree", "--json", *options).stdout)
    assert len(rows) == len(tested) >= 3
    assert {rung["status"] for row in rows for rung in row["rungs"]} == {"passed"}
