"""Going back undoes one push, on the hosts that have it, and takes nothing else off."""

import json

import pytest

from patchkit.remote.deploy.pushes import Standing, to_undo
from tests.support.deploying import configure, contents, mood, report, use_series
from tests.support.fake_sglang import engine
from tests.support.served import Served
from tests.support.ssh import make_venv


def standing(*pushes, age=0, just_undone=None):
    return Standing(list(pushes), age, just_undone, "", [], False)


@pytest.mark.parametrize(
    ("hosts", "push"),
    [
        ([standing(), standing()], None),
        ([standing("v1", age=9), standing("v1", "v2", age=5), standing()], "v2"),
        ([standing("a", age=9), standing("b", age=5)], "b"),
        # The second host's clock was set forward between the two.
        ([standing("v1", age=9), standing("v1", "v2", age=3600)], "v2"),
        ([standing("v1", just_undone="v2"), standing("v1")], "v2"),
    ],
)
def test_the_push_to_undo_is_the_latest_that_a_host_still_has(hosts, push):
    assert to_undo(hosts) == push


@pytest.fixture
def group(toy, tmp_path, tiny_wheel):
    venvs = [make_venv(tmp_path / name / "venv", tiny_wheel) for name in "abc"]
    (toy.root / "patchkit.toml").write_text('[groups]\nall = ["a", "b", "c"]\n')
    for name, venv in zip("abc", venvs, strict=True):
        configure(toy, name, exec=["env"], python=venv.root)
    return lambda: [mood(venv) for venv in venvs]


@pytest.mark.slow
def test_a_group_goes_back_push_by_push_and_spares_the_other_hosts(toy, group):
    toy("push", "all")
    use_series(toy, engine("second"))
    toy("push", "a", "b")
    toy("rollback", "b")
    (toy.package / "srt/engine.py").write_text("MOOD = 'tried'\n")
    toy("try", "c")
    assert group() == ["second", "toyed", "tried"]

    assert "a: spared, since it does not have the latest push" in toy("rollback", "all").stdout
    assert group() == ["second", "toyed", "toyed"]
    hosts = json.loads(toy("rollback", "all", "--json").stdout)["hosts"]
    assert [(h["outcome"], h["spared"]) for h in hosts] == [("done", False)] + [
        ("unchanged", True)
    ] * 2
    assert group() == ["toyed"] * 3
    toy("rollback", "all")
    assert group() == ["stock"] * 3


@pytest.mark.slow
def test_no_host_goes_back_while_one_cannot_say_what_it_has(toy, group, tmp_path):
    toy("push", "a")
    configure(toy, "gone", exec=["false"], python=tmp_path)
    toy("rollback", "a", "gone", status=4)
    assert group()[0] == "toyed"


@pytest.fixture
def served(toy, tmp_path, tiny_wheel):
    with Served(tmp_path / "ct", tiny_wheel) as served:
        configure(toy, "ct", **served.settings())
        yield served


@pytest.mark.slow
@pytest.mark.parametrize("canary", ["toyed", "stock"])
def test_after_a_failed_canary_a_group_rollback_takes_nothing_off(toy, served, local, canary):
    hosts = "ct", local.root
    toy("push", *hosts[canary == "stock" :])
    use_series(toy, engine("second"))
    served.busy.touch()
    toy("push", *hosts, status=1)
    assert "has gone back already" in toy("rollback", *hosts, status=3).stderr
    assert (served.answer(), mood(local)) == (canary, "toyed")
    toy("rollback", *hosts)
    assert (served.answer(), mood(local)) == ("stock", "stock")


@pytest.mark.slow
def test_a_restart_that_fails_for_an_outside_cause_takes_no_good_deployment_off(toy, served):
    toy("push", "ct", "--no-restart")
    served.start()  # Its owner restarts it, and it serves.
    for options in (["--restart"], ["--restart"], []):
        served.stop()
        served.busy.touch()
        assert "No file was changed" in toy("push", "ct", *options, status=1).stderr
        assert mood(served.venv) == "toyed"
    assert report(toy, "push", "ct")["healthy"]


@pytest.mark.slow
def test_a_deployment_that_has_never_run_is_taken_off_if_its_first_restart_fails(toy, served):
    use_series(toy, engine("crash"))
    toy("push", "ct", "--no-restart")
    assert "Rolled back." in toy("push", "ct", status=1).stderr
    assert (mood(served.venv), served.answer()) == ("stock", "stock")


@pytest.mark.slow
@pytest.mark.parametrize("is_loaded", [False, True])
def test_an_adopted_edit_is_restarted_into_once_and_then_counts_as_good(toy, served, is_loaded):
    toy("push", "ct")
    with (served.venv.package / "srt/long.py").open("a") as file:
        file.write("HOTFIX = 1\n")
    if is_loaded:
        toy("push", "ct", "--restart")
    toy("adopt", "ct")
    pushed = report(toy, "push", "ct")
    assert (pushed["files"], pushed["restart"]) == ({}, not is_loaded)
    served.busy.touch()
    assert "No file was changed" in toy("push", "ct", "--restart", status=1).stderr


@pytest.mark.slow
def test_flags_follow_a_service_that_is_described_in_another_way(toy, served):
    def describe(**settings):
        (toy.root / "patchkit.toml").unlink()
        configure(toy, "ct", **settings)

    flags, bare = ["--served-model-name", "m"], {"exec": ["env"], "python": served.venv.root}
    describe(**bare, flags=flags)
    toy("push", "ct", "--no-restart")
    describe(**bare)
    toy("push", "ct", "--no-restart")
    assert report(toy, "status", "ct")["flags"] == []
    toy("rollback", "ct", "--no-restart")

    describe(**served.settings())
    toy("push", "ct")
    assert "m" not in served.flags()
    toy("rollback", "ct")
    assert served.flags()[-2:] == flags


@pytest.mark.slow
def test_going_back_after_a_reinstall_never_hides_what_was_wiped(toy, local, tiny_wheel):
    def wiped():
        return (report(toy, "status", local.root)["wiped"] or {}).get("series")

    toy("push", local.root)
    (toy.package / "srt/engine.py").write_text("MOOD = 'tried'\n")
    toy("try", local.root)
    local.uv("install", "--reinstall", "--no-deps", tiny_wheel)
    before = contents(local.site, skip=())
    for command in (["try", local.root, "--undo"], ["rollback", local.root]):
        assert "was wiped when SGLang was reinstalled" in toy(*command, status=3).stderr
    assert contents(local.site, skip=()) == before

    toy("try", local.root)
    assert "which wiped what" in toy("try", local.root, "--undo").stderr
    assert (mood(local), wiped()) == ("stock", ["toy"])
    toy("rollback", local.root, "--original")
    assert wiped() is None
