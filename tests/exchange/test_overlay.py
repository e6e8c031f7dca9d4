"""A whole file never undoes what an earlier step changed in it."""

import shutil

import pytest

from tests.support import small
from tests.support.patches import InProcess
from tests.support.team import ARGS, save_edit


@pytest.fixture
def run(pulled):
    save_edit(pulled, "ten", "return 1", "return 10")
    return InProcess(pulled.root)


def overlay(run, text):
    return small.write(run.root / "overlay", {ARGS: text})


@pytest.mark.parametrize("series", ["vendor", "mine"])
@pytest.mark.parametrize("first", ["return 1", "return 10"])
def test_it_is_merged_with_the_step(run, first, series):
    text = small.ARGS.replace("return 3", "return 30")
    said = run("import", overlay(run, text.replace("return 1", first)), "--series", series).stderr
    assert ("lacks the changes of earlier steps" in said) == (first == "return 1")
    run("apply", "mine", series)
    assert (run.package / ARGS).read_text() == text.replace("return 1", "return 10")


def test_one_that_changes_the_steps_own_lines_cannot_be_applied_on_top_of_it(run):
    folder = overlay(run, small.ARGS.replace("return 1", "return 5"))
    assert "would undo" in run("import", folder, "--series", "mine", status=1).stderr
    assert "would undo" in run("import", folder, "--series", "vendor").stderr
    assert 'clashes with step "ten"' in run("apply", "mine", "vendor", status=1).stderr


def test_a_revised_folder_replaces_its_own_step(run):
    for value in ("30", "31"):
        folder = overlay(run, small.ARGS.replace("return 3", f"return {value}"))
        run("import", "--update", folder, "--series", "vendor")
    run("apply", "mine", "vendor")
    text = (run.package / ARGS).read_text()
    assert "return 10" in text and "return 31" in text


@pytest.mark.parametrize("is_gone", [False, True])
def test_a_folder_of_the_same_name_does_not_wipe_another_vendors_step(run, is_gone):
    first, second = run.root / "a/overlay", run.root / "b/overlay"
    small.write(first, {ARGS: small.ARGS.replace("return 2", "return 20")})
    small.write(second, {ARGS: small.ARGS.replace("return 3", "return 30")})
    run("import", first, "--series", "vendor")
    if is_gone:  # It may have been renamed, so its step is replaced, and kept as a copy.
        shutil.rmtree(first)
    run("import", "--update", second, "--series", "vendor")
    run("apply", "mine", "vendor")
    assert "return 30" in (run.package / ARGS).read_text()
    (holder,) = run.root.glob(".patchkit/replaced/*") if is_gone else [run.package / ARGS]
    assert "return 20" in holder.read_text()
