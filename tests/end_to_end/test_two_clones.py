"""Two people share a workspace through git, and push to one host."""

import os
import re
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from patchkit.errors import PatchkitError
from patchkit.series import plan, resolve
from patchkit.snapshot import Lock
from patchkit.wheels import Wheel
from patchkit.workflows.apply import reapply, unapply
from patchkit.workflows.new import new
from patchkit.workflows.partial import apply_partly
from patchkit.workflows.pull import pull
from patchkit.workflows.save import save
from patchkit.workflows.verify import verify
from tests.support import fake_sglang, small
from tests.support.cli import Patchkit
from tests.support.ssh import make_venv
from tests.support.team import clone, commit, git

PEOPLE = st.sampled_from([0, 1])
FILES = {f"srt/file{number}.py": "VALUE = 0\n" for number in range(3)}


def attempt(command, *arguments, **options):
    """Any command may refuse. None may crash."""
    try:
        command(*arguments, **options)
    except PatchkitError:
        return False
    return True


class Team(RuleBasedStateMachine):
    seen: set[str] = set()  # noqa: RUF012

    @initialize()
    def set_up(self):
        self.scratch = tempfile.TemporaryDirectory()
        folder = Path(self.scratch.name)
        wheel = fake_sglang.build_wheel(folder, changes=FILES)
        self.stock, self.host = Wheel(wheel), make_venv(folder / "host", wheel)
        (folder / "first").mkdir()
        first = Patchkit(folder / "first")
        pull(first.workspace, str(wheel))
        new(first.workspace, "mine", requires=(), codemod=None, check=False)
        commit(first)
        self.people = [first, clone(first, folder / "second")]
        pull(self.people[1].workspace, None)
        reapply(self.people[1].workspace)
        self.edits, self.unsaved = 0, [{}, {}]

    def teardown(self):
        if hasattr(self, "scratch"):
            self.scratch.cleanup()

    @rule(who=PEOPLE, path=st.sampled_from(sorted(FILES)), and_save=st.sampled_from([1, 1, 0]))
    def edit(self, who, path, and_save):
        self.edits += 1
        line = f"VALUE = {self.edits}\n"
        (self.people[who].package / path).write_text(line)
        self.unsaved[who][path] = line
        if and_save:
            self.save(who)

    @rule(who=PEOPLE)
    def save(self, who):
        person = self.people[who]
        if attempt(save, person.workspace, "mine", step=f"s{self.edits}", why="A reason."):
            described = self.described(person)
            for path, line in self.unsaved[who].items():
                assert described[path] == line.encode()
            self.unsaved[who] = {}
            commit(person)

    @rule(who=PEOPLE, source=st.sampled_from(["colleague", "colleague", "HEAD~1", "main"]))
    def check_out(self, who, source):
        """git changes the lock and the series, and leaves snapshot/tree as it is."""
        person = self.people[who]
        commit(person)
        if source == "colleague":
            git(person.root, "fetch", "-q", self.people[1 - who].root, "HEAD")
            source = "FETCH_HEAD"
        git(person.root, "checkout", "-q", "--detach", source, check=False)

    @rule(who=PEOPLE)
    def change_a_diff_by_hand(self, who):
        if diffs := sorted(
            self.people[who].root.glob("patches/mine/diffs/*"), key=os.path.getmtime
        ):
            diffs[-1].write_text(re.sub(r"(?m)^(\+VALUE.*)", r"\1 + 1", diffs[-1].read_text()))

    @rule(who=PEOPLE, how=st.sampled_from(["whole", "whole", "discard", "partly", "unapply"]))
    def apply(self, who, how):
        workspace = self.people[who].workspace
        if how == "unapply":
            attempt(unapply, workspace, None)
        elif how == "partly":
            steps = resolve(workspace, ["mine"])[0].steps
            attempt(apply_partly, workspace, None, upto=None, without=[s.name for s in steps[-1:]])
        elif attempt(reapply, workspace, discard_edits=how == "discard") and how == "discard":
            self.unsaved[who] = {}

    @rule(who=PEOPLE)
    def verify(self, who):
        attempt(verify, self.people[who].workspace)

    @rule(who=PEOPLE)
    def push(self, who):
        person, before = self.people[who], self.on_host()
        result = person("push", self.host.root, status=None)
        if result.returncode == 0:
            assert not self.unsaved[who]
            assert self.on_host() == self.described(person)
            self.seen.add("changed" if self.on_host() != before else "unchanged")
        else:
            assert result.returncode == 3 and self.on_host() == before, result.stderr
            self.seen.add("stale" if "out of date" in result.stdout + result.stderr else "refused")

    @rule(who=PEOPLE, source=st.sampled_from(["colleague", "HEAD~1"]), mend=st.booleans())
    def check_out_and_push(self, who, source, mend):
        self.check_out(who, source)
        if mend:
            self.apply(who, "whole")
        self.push(who)

    @rule(who=PEOPLE)
    def rollback(self, who):
        self.people[who]("rollback", self.host.root, status=None)

    @invariant()
    def no_edit_has_vanished(self):
        for person, edits in zip(self.people, self.unsaved, strict=True):
            assert {path: (person.package / path).read_text() for path in edits} == edits

    def described(self, person):
        """From the wheel, the lock and the series alone: neither the snapshot nor any cache."""
        stack = resolve(person.workspace, Lock.read(person.workspace.snapshot).series)
        tree = plan(self.stock, stack).tree
        return {path: tree.get(path).data for path in tree.paths()}

    def on_host(self):
        return {path: file.data for path, file in small.read(self.host.package).items()}


@pytest.mark.slow
@pytest.mark.parametrize("runs", [3, pytest.param(25, marks=pytest.mark.releases)])
def test_a_push_ships_what_the_files_on_disk_describe_and_no_edit_vanishes(runs):
    Team.seen.clear()
    options = {"suppress_health_check": list(HealthCheck), "phases": [Phase.generate]}
    run_state_machine_as_test(
        Team, settings=settings(max_examples=runs, stateful_step_count=25, **options)
    )
    assert {"changed", "stale"} <= Team.seen  # Or the runs have shown nothing.
