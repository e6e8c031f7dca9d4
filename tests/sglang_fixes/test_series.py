"""sglang-fixes by itself, on real releases."""

import json

import pytest

from patchkit import series
from patchkit.files import FolderFiles, inside
from tests.support.launch import CHECKOUT, RELEASES, stock_tree

pytestmark = pytest.mark.slow
FIXES = series.find(CHECKOUT, "sglang-fixes")


@pytest.mark.parametrize(
    "releases", [("0.5.14",), pytest.param(RELEASES, marks=pytest.mark.releases)], ids=len
)
def test_it_applies_and_verifies_alone(patchkit, releases):
    options = [word for release in releases for word in ("-r", release)]
    rows = json.loads(patchkit("matrix", "sglang-fixes", "--json", *options).stdout)
    assert len(rows) == len(releases)
    rungs = {(rung["name"], rung["status"]) for row in rows for rung in row["rungs"]}
    # It has no checks of its own.
    assert {rung for rung in rungs if rung[1] != "passed"} == {("structure", "skipped")}


def test_it_is_tested_wherever_ddtree_is():
    assert FIXES.tested == series.find(CHECKOUT, "ddtree").tested == RELEASES


@pytest.mark.parametrize(
    "release", [pytest.param(r, marks=[pytest.mark.releases] * (r != "0.5.11")) for r in RELEASES]
)
def test_it_leaves_no_mention_of_ddtree(release):
    changes = inside(series.plan(FolderFiles(stock_tree(release)), [FIXES]).tree).changes
    texts = {path: path.encode() + file.data for path, file in changes.items()}
    assert texts and [path for path, text in texts.items() if b"ddtree" in text.lower()] == []
