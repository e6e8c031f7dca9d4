"""A whole file never undoes what an earlier step changed in it."""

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
