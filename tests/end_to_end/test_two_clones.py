"""Two people share a workspace through git, and push to one host."""

import random
import re

import pytest

from patchkit.errors import PatchkitError
from patchkit.files import inside
from patchkit.series import plan, resolve
from patchkit.snapshot import Lock
from patchkit.wheels import Wheel
from patchkit.workflows.apply import apply, unapply
from patchkit.workflows.new import new
from patchkit.workflows.partial import apply_partly
from patchkit.workflows.pull import pull
from patchkit.workflows.save import save
from patchkit.workflows.verify import verify
from tests.support import fake_sglang, small
from tests.support.cli import Patchkit
from tests.support.ssh import make_venv
from tests.support.team import clone, commit, git

FILES = {f"srt/file{number}.py": "VALUE = 0\n" for number in range(3)}


def attempt(command, *arguments, **options):
    """Any command may refuse. None may crash."""
    try:
        command(*arguments, **options)
    except PatchkitError:
        return False
    return True


class Team:
    """Each method is one move of one person."""

    def __init__(self, folder, seed):
        self.random = random.Random(seed)
        wheel = fake_sglang.build_wheel(folder, changes=FILES)
        self.stock, self.host = Wheel(wheel), make_venv(folder / "host", wheel)
        (folder / "first").mkdir()
        first = Patchkit(folder / "first")
        pull(first.workspace, str(wheel))
        new(first.workspace, "mine", requires=(), codemod=None, check=False)
        commit(first)
        self.people = [first, clone(first, folder / "second")]
        pull(self.people[1].workspace, None)
        apply(self.people, None[1].workspace)
        self.edits, self.unsaved, self.pushes = 0, [{}, {}], set()

    def move(self):
        weights = {
            self.edit: 5,
            self.save: 1,
            self.check_out: 4,
            self.change_a_diff_by_hand: 1,
            self.apply: 4,
            self.verify: 1,
            self.push: 4,
            self.rollback: 1,
        }
        (move,) = self.random.choices(list(weights), list(weights.values()))
        who = self.random.randrange(2)
        print(who, move.__name__)
        move(who)
        for person, edits in zip(self.people, self.unsaved, strict=True):
            assert {path: (person.package / path).read_text() for path in edits} == edits

    def edit(self, who):
        self.edits += 1
        path, line = self.random.choice(sorted(FILES)), f"VALUE = {self.edits}\n"
        (self.people[who].package / path).write_text(line)
        self.unsaved[who][path] = line
        if self.random.random() < 0.75:
            self.save(who)

    def save(self, who):
        person = self.people[who]
        if attempt(save, person.workspace, "mine", step=f"s{self.edits}", why="A reason."):
            described = self.described(person)
            for path, line in self.unsaved[who].items():
                assert described[path] == line.encode()
            self.unsaved[who] = {}
            commit(person)

    def check_out(self, who):
        """git changes the lock and the series, and leaves snapshot/tree as it is."""
        person = self.people[who]
        commit(person)
        git(person.root, "fetch", "-q", self.people[1 - who].root, "HEAD")
        target = self.random.choice(["FETCH_HEAD", "FETCH_HEAD", "HEAD~2", "main"])
        git(person.root, "checkout", "-q", "--detach", target, check=False)

    def change_a_diff_by_hand(self, who):
        diffs = self.people[who].root.glob("patches/mine/diffs/*")
        if last := max(diffs, key=lambda path: int(path.stem[1:]), default=None):
            last.write_text(re.sub(r"(?m)^(\+VALUE.*)", r"\1 + 1", last.read_text()))

    def apply(self, who):
        workspace = self.people[who].workspace
        how = self.random.choice(["whole", "whole", "discard", "discard", "partly", "unapply"])
        if how == "unapply":
            attempt(unapply, workspace, None)
        elif how == "partly":
            last = [step.name for step in resolve(workspace, ["mine"])[0].steps[-1:]]
            attempt(apply_partly, workspace, None, upto=None, without=last)
        elif attempt(apply, workspace, None, discard_edits=how == "discard") and how == "discard":
            self.unsaved[who] = {}

    def verify(self, who):
        attempt(verify, self.people[who].workspace)

    def push(self, who):
        person, before = self.people[who], self.on_host()
        result = person("push", self.host.root, status=None)
        if result.returncode == 0:
            assert not self.unsaved[who]
            assert self.on_host() == self.described(person)
            self.pushes.add("changed" if self.on_host() != before else "unchanged")
        else:
            assert result.returncode == 3 and self.on_host() == before, result.stderr
            self.pushes.add("stale" if "out of date" in result.stderr else "refused")

    def rollback(self, who):
        self.people[who]("rollback", self.host.root, status=None)

    def described(self, person):
        """From the wheel, the lock and the series alone: neither the snapshot nor any cache."""
        stack = resolve(person.workspace, Lock.read(person.workspace.snapshot).series)
        tree = inside(plan(self.stock, stack).tree)
        return {path: tree.get(path).data for path in tree.paths()}

    def on_host(self):
        return {path: file.data for path, file in small.read(self.host.package).items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "moves"),
    [(0, 50), *(pytest.param(seed, 120, marks=pytest.mark.releases) for seed in (1, 2, 3))],
)
def test_a_push_ships_what_the_files_on_disk_describe_and_no_edit_vanishes(tmp_path, seed, moves):
    team = Team(tmp_path, seed)
    for _ in range(moves):
        team.move()
    assert {"changed", "stale"} <= team.pushes  # Or this walk has shown nothing.
