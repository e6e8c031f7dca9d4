import json

import pytest

from patchkit.errors import BadInput, DoesNotFit, Refused
from patchkit.series import find
from patchkit.workflows.apply import apply
from patchkit.workflows.drop import drop
from patchkit.workflows.listing import list_series
from tests.support import small

ARGS = "srt/server_args.py"


@pytest.fixture
def toy(pulled):
    small.three_kinds(pulled.root)
    apply(pulled.workspace, ["toy"])
    return pulled


def steps(patchkit, name="toy"):
    return [step.name for step in find(patchkit.workspace, name).steps]


def test_a_dropped_step_leaves_the_series_the_tree_and_the_lock_but_is_kept(toy):
    dropped = json.loads(toy("drop", "ten", "--json").stdout)
    assert steps(toy) == ["flag", "helper"]
    assert "return 10" not in (toy.package / ARGS).read_text()
    assert not (toy.root / "patches/toy/diffs/ten.diff").exists()
    kept = small.read(toy.root / dropped["kept"])
    assert b"+    return 10" in kept["diffs/ten.diff"].data
    assert b"A comment that must survive" in kept["step.toml"].data
    again = apply(toy.workspace, None)
    assert not again.changed and not again.differs_from_lock


@pytest.mark.parametrize(
    "table", ['[condition]\nmine = { file = "*" }', '[condition.mine]\nfile = "*"']
)
@pytest.mark.parametrize("remark", ["", '# [[step]]\n# name = "switched-off"\n'])
def test_conditions_and_remarks_that_follow_a_dropped_step_stay(toy, table, remark):
    manifest = toy.root / "patches/toy/series.toml"
    small.edit(manifest, 'name = "ten"', 'name = "ten"\nwhen = "mine"')
    manifest.write_text(f"{manifest.read_text()}\n{remark}\n# Mine.\n{table}\n")
    drop(toy.workspace, "helper")
    assert steps(toy) == ["flag", "ten"]
    assert f"# Mine.\n{table}" in manifest.read_text() and remark in manifest.read_text()


def test_a_codemod_stays_on_disk_and_is_named(toy):
    assert "no step uses patches/toy/codemods/flag.py" in toy("drop", "flag").stdout
    assert (toy.root / "patches/toy/codemods/flag.py").exists()
    assert "fast" not in (toy.package / ARGS).read_text()


def test_a_step_that_another_builds_on_is_not_dropped(toy):
    small.diff_series(toy.root, "more", small.returning("first", 10, 100))
    apply(toy.workspace, ["toy", "more"])
    before = small.read(toy.root / "patches")
    with pytest.raises(DoesNotFit, match=r'without "ten".*more-step'):
        drop(toy.workspace, "ten")
    assert small.read(toy.root / "patches") == before


def test_unsaved_edits_refuse_a_drop(toy):
    small.edit(toy.package / ARGS, "return 2", "return 20")
    with pytest.raises(Refused):
        drop(toy.workspace, "ten")
    assert "ten" in steps(toy)


def test_a_series_that_is_not_applied_is_named_and_stays_unapplied(toy):
    small.diff_series(toy.root, "other", small.returning("second", 2, 20))
    with pytest.raises(BadInput, match="no step"):
        drop(toy.workspace, "other-step")
    drop(toy.workspace, "other:other-step")
    assert steps(toy, "other") == []
    assert [one.name for one in list_series(toy.workspace) if one.applied] == ["toy"]


def test_list_shows_bundled_own_and_broken_series(toy):
    small.series(toy.root, "broken", "descripton = 'x'")
    rows = {line.split()[0]: line.split()[1:] for line in toy("list").stdout.splitlines()}
    assert rows["toy"] == ["workspace", "3", "steps", "applied"]
    assert rows["ddtree"][0] == "bundled" and "applied" not in rows["ddtree"]
    assert rows["broken"][:2] == ["workspace", "error"]
    assert "\n  ten\n" in toy("list", "-v").stdout


def test_list_needs_no_snapshot_and_writes_nothing(patchkit):
    assert "ddtree" in [one["name"] for one in json.loads(patchkit("list", "--json").stdout)]
    assert not list(patchkit.root.iterdir())
