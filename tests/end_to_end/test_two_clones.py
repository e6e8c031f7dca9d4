"""Two people share a workspace through git, and deploy to a group of three hosts.

Whatever they do, a push ships what the files on disk describe, no edit vanishes, nobody takes off
work that they have never held, a rollback undoes one push, and the secret stays a secret.
"""

import json
import os
import random
import re
import tomllib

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
from patchkit.workflows.verify.workflow import verify
from tests.end_to_end.fleet_model import NAMES, SECRET, SERVED, Fleet, leaks
from tests.support import fake_sglang, small
from tests.support.cli import Patchkit
from tests.support.team import clone, commit, git

FILES = {f"srt/file{number}.py": 'MOOD = "stock"\n' for number in range(2)}
EDITED = (*FILES, "srt/engine.py")


def attempt(command, *arguments, **options):
    """Any command may refuse. None may crash."""
    try:
        command(*arguments, **options)
    except PatchkitError:
        return False
    return True


class Team:
    """Each method is one move of one person. `seen` names what the walk has come across."""

    def __init__(self, folder, seed):
        self.random = random.Random(seed)
        wheel = fake_sglang.build_wheel(folder, changes=FILES)
        self.stock, self.fleet = Wheel(wheel), Fleet(folder, wheel)
        (folder / "first").mkdir()
        first = Patchkit(folder / "first")
        first.workspace.config_file.write_text(self.fleet.settings(None))
        pull(first.workspace, str(wheel))
        new(first.workspace, "mine", requires=(), codemod=None, check=False)
        commit(first)
        self.people = [first, clone(first, folder / "second")]
        pull(self.people[1].workspace, None)
        apply(self.people[1].workspace, None)
        self.edits, self.unsaved, self.held, self.seen = 0, [{}, {}], [set(), set()], set()

    def opening(self):
        """A few set moves, so that every walk meets each kind of trouble."""
        self.edit(0, saves=True)
        self.set_flag(0, removes=False)
        self.deploy(0, "push", NAMES)
        self.edit(1, saves=True)
        self.deploy(1, "push", NAMES)
        self.edit(0, saves=True)
        self.deploy(0, "push", NAMES, fails=True)
        self.rollback(1, is_of_a_try=False)
        self.deploy(0, "try", ["c"])
        self.change_a_diff_by_hand(0)
        self.deploy(0, "push", NAMES)
        assert self.seen == {"push", "try", "flag", "protected", "half done", "spared", "stale"}

    def chance(self, of, given=None):
        return self.random.random() < of if given is None else given

    def move(self):
        weights = {
            self.edit: 5,
            self.save: 1,
            self.set_flag: 2,
            self.check_out: 4,
            self.change_a_diff_by_hand: 1,
            self.apply: 4,
            self.verify: 1,
            self.push: 4,
            self.try_: 1,
            self.rollback: 1,
        }
        (move,) = self.random.choices(list(weights), list(weights.values()))
        who = self.random.randrange(2)
        print(who, move.__name__)
        self.held[who] |= {*self.diffs(self.people[who]), self.flag(self.people[who])}
        move(who)
        for person, edits in zip(self.people, self.unsaved, strict=True):
            assert {path: (person.package / path).read_text() for path in edits} == edits

    def edit(self, who, saves=None):
        self.edits += 1
        path, line = self.random.choice(EDITED), f'MOOD = "edit {self.edits}"\n'
        (self.people[who].package / path).write_text(line)
        self.unsaved[who][path] = line
        if self.chance(0.8, saves):
            self.save(who)

    def save(self, who):
        person = self.people[who]
        if attempt(save, person.workspace, "mine", step=f"s{self.edits}", why="A reason."):
            described = self.described(person)
            for path, line in self.unsaved[who].items():
                assert described[path] == line.encode()
            self.unsaved[who] = {}
            commit(person)

    def set_flag(self, who, removes=None):
        self.edits += 1
        flag = None if self.chance(0.3, removes) else f"name-{self.edits}"
        self.people[who].workspace.config_file.write_text(self.fleet.settings(flag))
        commit(self.people[who])

    def check_out(self, who):
        """git changes the lock and the series, and leaves snapshot/tree as it is."""
        person = self.people[who]
        commit(person)
        git(person.root, "fetch", "-q", self.people[1 - who].root, "HEAD")
        target = self.random.choice(["FETCH_HEAD", "FETCH_HEAD", "HEAD~2", "main"])
        git(person.root, "checkout", "-q", "--detach", target, check=False)
        self.held[who] |= self.in_git(person)

    def change_a_diff_by_hand(self, who):
        diffs = self.people[who].root.glob("patches/mine/diffs/*")
        if last := max(diffs, key=lambda path: int(path.stem[1:]), default=None):
            last.write_text(re.sub(r"(?m)^(\+MOOD.*)", r"\1  # revised", last.read_text()))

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
        names = self.random.choice([NAMES, NAMES, [self.random.choice(NAMES)]])
        self.deploy_anyhow(who, "push", names)

    def try_(self, who):
        self.deploy_anyhow(who, "try", [self.random.choice(NAMES)])

    def deploy_anyhow(self, who, command, names):
        if self.chance(0.7):  # Or nearly every tree would be refused before it reached a host.
            attempt(apply, self.people[who].workspace, None)
            if command == "push" and self.unsaved[who]:
                self.save(who)
        self.deploy(who, command, names, fails=self.chance(0.3), force=self.chance(0.25))

    def deploy(self, who, command, names, fails=False, force=False):
        person, fleet = self.people[who], self.fleet
        options = ["--parallel=1"] * (command == "push") + ["--force"] * force
        if fails:
            fleet.served.busy.touch()
        result = self.run(who, command, *names, *options, "--json")
        fleet.served.busy.unlink(missing_ok=True)
        hosts = json.loads(result.stdout or "{}").get("hosts", [])
        taken = [host["host"] for host in hosts if host["outcome"] in ("done", "unchanged")]
        assert (result.returncode == 0) == (len(taken) == len(names))
        assert result.returncode in (0, 1, 3), result.stderr
        if "out of date" in result.stderr:
            self.seen.add("stale")
        if "never held" in result.stderr:
            self.seen.add("protected")
            others = {piece for name in names for piece in fleet.others_work(name, who)}
            assert others - self.in_git(person), "it refused to revise what came through git"
        if result.returncode == 1:
            fleet.has_failed = True
            assert "Rolled back" in result.stderr or "No file" in result.stderr, result.stderr
            self.seen.add("half done" if "done" in [h["outcome"] for h in hosts] else "failed")
        fleet.pushes += 1
        files, flag = self.tree(person), self.flag(person)
        self.held[who] |= {*self.diffs(person), flag}
        work = [*self.applied_diffs(person), *self.unsaved[who].values()]
        for name in taken if result.returncode != 3 else ():
            assert command == "try" or (files, {}) == (self.described(person), self.unsaved[who])
            if not force:
                self.require_held(who, name, files, flag)
            fleet.took(name, files, flag, who, command == "try", work)
            self.seen |= {command, "flag" if flag and name == SERVED else command}
        fleet.check()

    def require_held(self, who, name, files, flag):
        """What the host loses must be this person's own, or have been in their workspace."""
        top = self.fleet.top(name)
        lost = [data.decode() for path, data in top.files.items() if data != files.get(path)]
        for piece in self.fleet.others_work(name, who) - self.held[who]:
            assert not any(piece == line or f"\n+{line}" in piece for line in lost), piece
            assert piece != top.flag or piece == flag

    def rollback(self, who, is_of_a_try=None):
        fleet = self.fleet
        if self.chance(0.25, is_of_a_try):
            name = self.random.choice(NAMES)
            assert self.run(who, "try", name, "--undo").returncode == 0
            fleet.histories[name] = fleet.lasting(name)
        elif (result := self.run(who, "rollback", "all")).returncode == 0:
            latest = max(fleet.top(name).push for name in NAMES)
            due = [name for name in NAMES if latest and fleet.top(name).push == latest]
            self.seen |= {"spared"} if 0 < len(due) < len(NAMES) else set()
            for name in due:
                fleet.histories[name].pop()
        else:
            has_failed = "gone back already" in result.stderr and fleet.has_failed
            assert has_failed or "forgotten" in result.stderr, result.stderr
            fleet.has_failed = False
        fleet.check()

    def plant_and_replace_a_private_hotfix(self):
        """Every command that shows a host's files or its log gets to see the secret."""
        apply(self.people[0].workspace, None, discard_edits=True)
        (self.people[0].package / "srt/old.py").write_text("OLD = False\n")
        (file := self.fleet.venvs[SERVED].package / "srt/old.py").unlink()
        file.touch(0o600)
        file.write_text(f'HF_TOKEN = "{SECRET}"\n')
        assert "+HF_TOKEN = ***" in self.run(0, "try", SERVED).stderr
        assert "are kept in" in self.run(0, "try", SERVED, "--force").stdout
        assert "api_key=***" in self.run(0, "logs", SERVED).stdout
        assert self.run(1, "status", "all").returncode == 0

    def run(self, who, *arguments):
        result = self.people[who](*arguments, status=None, env={"LOGNAME": f"person{who}"})
        print(result.stderr, end="")
        assert SECRET not in result.stdout + result.stderr
        return result

    def described(self, person):
        """From the wheel, the lock and the series alone: neither the snapshot nor any cache."""
        stack = resolve(person.workspace, Lock.read(person.workspace.snapshot).series)
        tree = inside(plan(self.stock, stack).tree)
        return {path: tree.get(path).data for path in tree.paths()}

    def tree(self, person):
        return {path: file.data for path, file in small.read(person.package).items()}

    def diffs(self, person):
        return [file.read_text() for file in person.root.glob("patches/mine/diffs/*")]

    def applied_diffs(self, person):
        return self.diffs(person) if Lock.read(person.workspace.snapshot).series else []

    def flag(self, person):
        settings = tomllib.loads(person.workspace.config_file.read_text())
        return (settings["hosts"][SERVED]["flags"] or [None])[-1]

    def in_git(self, person):
        """The diffs and the flags in the history of what is checked out."""
        log = git(person.root, "log", "--raw", "--no-abbrev", "--", "patches/mine/diffs")
        blobs = {*re.findall(r"(?m)^:\d+ \d+ \w+ (?!0{40})(\w+)", log)}
        flags = re.findall(r"name-\d+", git(person.root, "log", "-p", "--", "patchkit.toml"))
        return {*flags, *(git(person.root, "cat-file", "blob", blob) + "\n" for blob in blobs)}


@pytest.fixture
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "moves"),
    [(0, 15), *(pytest.param(seed, 80, marks=pytest.mark.releases) for seed in (1, 2, 3))],
)
def test_whatever_two_people_do_to_three_hosts(tmp_path, usual_umask, seed, moves):
    team = Team(tmp_path, seed)
    with team.fleet.served:
        team.opening()
        for _ in range(moves):
            team.move()
        team.plant_and_replace_a_private_hotfix()
    assert list(leaks(tmp_path)) == []
