"""A push says what it takes away, and a patched package is never called the original."""

import json
import shutil

import pytest

from patchkit.remote.deploy.marks import flag_marks
from patchkit.workflows.apply import apply
from patchkit.workflows.pull import pull
from tests.support import small
from tests.support.deploying import configure, contents, mood, record_mistakes, report, use_series
from tests.support.fake_sglang import FILES, TOY
from tests.support.served import Served
from tests.support.team import clone, commit, git, save_edit

pytestmark = pytest.mark.slow
ALICE, BOB = ({"LOGNAME": name} for name in ("alice", "bob"))


def save(toy, series, step, line):
    """Change one line of a file that the other steps change too."""
    old, new = f"LINE_{line} = {line}\n", f"LINE_{line} = 'new'\n"
    save_edit(toy, step, old, new, path="srt/long.py", series=series)


def colleague(toy, folder):
    commit(toy)
    other = clone(toy, folder)
    pull(other.workspace, None)
    apply(other.workspace, None)
    return other


def test_a_step_that_goes_is_named_with_who_first_deployed_it(toy, local):
    save(toy, "fixes", "oom-hotfix", 2)
    toy("push", local.root, env=ALICE)
    save(toy, "more", "speed", 20)
    assert toy("push", local.root, env=BOB).stderr == ""

    # Under another name, and without the step before it in its file, a step is the same step.
    toy("unapply")
    (toy.root / "patches/more").rename(toy.root / "patches/renamed")
    toy("apply", "toy", "renamed")
    configure(toy, "box", exec=["env"], python=local.root, protect=True)
    refusal = toy("push", "box", env=BOB, status=3).stderr
    assert 'step "oom-hotfix" of fixes, which alice@' in refusal
    assert "speed" not in refusal
    forced = toy("push", "box", "--force", "--json", env=BOB)
    [lost] = json.loads(forced.stdout)["hosts"][0]["taken_off"]
    assert f"{lost['by']} deployed at {lost['when']}" in forced.stderr


def test_protect_lets_people_take_off_their_own_steps_only(toy, local):
    configure(toy, "box", exec=["env"], python=local.root, protect=True)
    toy("push", "box", env=ALICE)
    toy("rollback", "box", env=BOB, status=3)
    use_series(toy, {"srt/engine.py": "MOOD = 'other'\n"})
    assert "another version of it" in toy("try", "box", env=BOB, status=3).stderr
    assert 'replaces\n  step "toy" of toy' in toy("push", "box", env=ALICE).stderr


def test_work_that_a_workspace_has_never_held_stays_and_what_came_by_git_can_be_revised(
    toy, local, tmp_path
):
    def revise(old, new):
        small.edit(bob.root / "patches/fixes/diffs/oom-hotfix.diff", old, new)
        apply(bob.workspace, ["toy", "fixes"])

    bob = colleague(toy, tmp_path / "bob")
    save(toy, "fixes", "oom-hotfix", 2)
    toy("push", local.root, env=ALICE)
    save(toy, "fixes", "later", 20)  # So no commit's lock records the deployed tree.
    commit(toy)
    git(bob.root, "fetch", "-q")
    for command in ("push", "try"):
        refusal = bob(command, local.root, env=BOB, status=3).stderr
        assert 'never held\n  step "oom-hotfix" of fixes, which alice@' in refusal

    git(bob.root, "merge", "-q", "origin/main")
    revise("'new'", "'bob'")
    assert "this replaces" in bob("push", local.root, env=BOB).stderr
    # Alice has a step of that name, and has never seen this version of it.
    assert "another version of it" in toy("push", local.root, env=ALICE, status=3).stderr
    assert "brings that back" not in toy("push", local.root, "--force", env=ALICE).stderr


def test_a_fresh_clone_has_held_the_trees_in_its_locks_history(toy, local, tmp_path):
    toy("new", "mods", "--codemod", "limit")
    codemod = "def apply(tree):\n    tree.module('srt/long.py').append('LIMIT = {}')\n"
    for limit in (1, 2):
        (toy.root / "patches/mods/codemods/limit.py").write_text(codemod.format(limit))
        apply(toy.workspace, ["toy", "mods"])
        commit(toy)
        if limit == 1:
            toy("push", local.root, env=ALICE)
    robot = colleague(toy, tmp_path / "robot")
    robot("push", local.root, env=BOB)
    assert "LIMIT = 2" in (local.package / "srt/long.py").read_text()


def test_without_git_a_step_that_was_once_applied_here_may_go(toy, local):
    toy("push", local.root, env=ALICE)
    toy("unapply")
    assert "brings that back" in toy("push", local.root, env=BOB).stderr


def test_a_colleagues_scratch_deployment_stays_and_no_rollback_is_promised_for_it(toy, local):
    (engine := toy.package / "srt/engine.py").write_text("MOOD = 'tried'\n")
    toy("try", local.root, env=ALICE)
    engine.write_text(TOY["srt/engine.py"])
    assert "unsaved edits, which alice@" in toy("push", local.root, env=BOB, status=3).stderr
    forced = toy("push", local.root, "--force", env=BOB).stderr
    assert "which is not kept" in forced
    assert "brings that back" not in forced


def test_steps_that_are_merged_and_added_to_take_nothing_off(toy, local, tmp_path):
    bob = colleague(toy, tmp_path / "bob")
    save(toy, "fixes", "one", 2)
    save(toy, "fixes", "two", 10)
    toy("push", local.root, env=ALICE)
    text = (toy.package / "srt/long.py").read_text()
    use_series(bob, {**TOY, "srt/long.py": text + "MORE = 1\n"})
    assert bob("push", local.root, env=BOB).stderr == ""


def test_a_step_that_only_undoes_a_line_of_another_is_work_too(toy, local, tmp_path):
    use_series(toy, {"srt/long.py": FILES["srt/long.py"] + "RISKY = 1\nFINE = 1\n"})
    bob = colleague(toy, tmp_path / "bob")
    save_edit(toy, "hotfix", "RISKY = 1\n", "", path="srt/long.py")
    toy("push", local.root, env=ALICE)
    assert 'step "hotfix" of mine' in bob("push", local.root, env=BOB, status=3).stderr


def test_a_colleagues_flag_stays_until_it_has_come_through_git(toy, tmp_path, tiny_wheel):
    def set_flags(person, *flags):
        (person.root / "patchkit.toml").unlink(missing_ok=True)
        configure(person, "ct", **served.settings(flags=flags))

    with Served(tmp_path / "ct", tiny_wheel) as served:
        set_flags(toy, "--served-model-name", "old")
        bob = colleague(toy, tmp_path / "bob")
        set_flags(toy, "--served-model-name", "new")
        toy("push", "ct", env=ALICE)
        refusal = bob("push", "ct", env=BOB, status=3).stderr
        assert "the flag --served-model-name new of port-" in refusal

        commit(toy)
        git(bob.root, "pull", "-q")
        set_flags(bob)
        assert "flags are now only the service's own" in bob("push", "ct", env=BOB).stdout


@pytest.mark.parametrize(
    "text",
    [
        'flags = [\n  "--sizes", "1", "2",\n  "--json", "{\\"a\\": 1}",\n]\nlog = "x"',
        "patchkit_flags:\n  - --sizes\n  - 1\n  - 2\n  - --json\n  - '{\"a\": 1}'\nother: 1",
        "ct patchkit_flags=\"['--sizes=1', '2', '--json', '{\\\"a\\\": 1}']\"",
    ],
)
def test_flags_are_recognised_in_each_kind_of_settings_file(text):
    assert flag_marks('--sizes 1 2 --json {"a": 1}') <= flag_marks(text)
    for other in ("--sizes 1 3", '--json {"a": 2}', "--fast"):
        assert not flag_marks(other) <= flag_marks(text)


def test_a_flag_in_a_comment_has_not_been_held():
    text = '# flags = ["--speculative-algorithm", "DDTREE"]\nflags = ["--fast"]  # Not --faster.'
    assert flag_marks(text) == flag_marks("--fast")


def test_a_patched_package_is_known_as_such_after_its_history_is_lost(toy, local, tiny_wheel):
    before = contents(local.site)
    toy("push", local.root)
    shutil.rmtree(local.site / ".patchkit")
    for options in ([], ["--original"]):
        assert "not the originals" in toy("rollback", local.root, *options, status=3).stderr
    status = report(toy, "status", local.root)
    assert (status["history_lost"], set(status["drift"])) == (True, set(TOY))
    toy("pull", "--from", local.root)
    toy("unapply")
    assert (toy.package / "srt/engine.py").read_text() == FILES["srt/engine.py"]
    assert "would leave them patched" in toy("push", local.root, status=3).stderr

    toy("apply", "toy")
    toy("push", local.root)
    assert record_mistakes(local.site) == []
    toy("rollback", local.root)
    assert contents(local.site) == before

    toy("push", local.root)
    shutil.rmtree(local.site / ".patchkit")
    local.uv("install", "--reinstall", "--no-deps", tiny_wheel)
    assert not report(toy, "status", local.root)["history_lost"]
    assert mood(local) == "stock"
