"""A step is run again exactly when it, or something that it read, has changed."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from patchkit.files import File, MemoryFiles
from patchkit.series import StepCache, plan, planning
from patchkit.series.model import read_series
from tests.support import small

BASE = MemoryFiles({path: File(text.encode()) for path, text in small.PACKAGE.items()})
# Each codemod writes what it read into a file of its own.
READS = {
    "file": 'tree.read("new/a.py")',
    "absence": 'tree.exists("new/c.py")',
    "paths": 'sorted(path for path in tree.files.paths() if path.startswith("new/"))',
    "text": 'tree.search("needle")',
    "symbol": 'tree.has("Thing")',
    "stock": 'tree.search("END = True")',
    "helper": "VALUE",
}
CODEMOD = """\
from patchkit.files import File
{imports}
def apply(tree):
    tree.files.put("{name}.txt", File(repr({read}).encode()))
"""


def write_series(root):
    manifest = '[[step]]\nname = "ship"\nwhy = "a"\nfiles = { "new/" = "files/" }\n'
    manifest += '[[step]]\nname = "edit"\nwhy = "a"\ndiff = "edit.diff"\n'
    files = {"files/a.py": "", "files/b.py": "", "shared.py": "VALUE = 1\n"}
    files["edit.diff"] = small.returning("first", 1, 10)
    for name, read in READS.items():
        manifest += f'[[step]]\nname = "{name}"\nwhy = "a"\ncodemod = "{name}.py"\n'
        imports = "from .shared import VALUE" * (name == "helper")
        files[f"{name}.py"] = CODEMOD.format(name=name, read=read, imports=imports)
    return small.series(root, "toy", manifest, files)


def cached(folder, base_id="base"):
    cache = StepCache(folder.parents[1] / "cache", base_id)
    return plan(BASE, [read_series(folder)], cache=cache).tree.changes


@pytest.fixture
def ran(monkeypatch):
    names, run_step = [], planning.run_step

    def noting(series, step, *rest):
        names.append(step.name)
        return run_step(series, step, *rest)

    monkeypatch.setattr(planning, "run_step", noting)
    return names


NO_END = """\
--- a/sglang/srt/server_args.py
+++ b/sglang/srt/server_args.py
@@ -25,2 +25,2 @@
\x20
-END = True
+END = 0
"""


@pytest.mark.parametrize(
    ("change", "again"),
    [
        ({"README.md": "Words."}, []),
        ({"files/b.py": "Thing()\n"}, ["ship"]),
        ({"files/a.py": "A = 1\n"}, ["ship", "file"]),
        ({"files/b.py": "# needle\n"}, ["ship", "text"]),
        ({"files/b.py": "class Thing: ...\n"}, ["ship", "symbol"]),
        # Each of these steps adds a file, and so has checked its name against every path.
        ({"files/c.py": ""}, ["ship", *READS]),
        ({"edit.diff": NO_END}, ["edit", "stock"]),
        ({"shared.py": "VALUE = 2\n"}, ["helper"]),
    ],
)
def test_only_the_steps_that_a_change_can_affect_run_again(tmp_path, ran, change, again):
    folder = write_series(tmp_path)
    cached(folder)
    ran.clear()
    changes = cached(small.write(folder, change))
    assert ran == again
    assert changes == plan(BASE, [read_series(folder)]).tree.changes


TEXTS = st.sampled_from([None, "", "# needle\n", "class Thing: ...\n", "Thing = 1  # needle\n"])


@settings(max_examples=15)
@given(st.lists(st.tuples(st.sampled_from(["b.py", "c.py", "d/e.py"]), TEXTS), max_size=5))
def test_the_cache_never_changes_the_tree(tmp_path_factory, edits):
    folder = write_series(tmp_path_factory.mktemp("workspace"))
    for path, text in edits:
        small.write(folder / "files", {path: text})
        assert cached(folder) == plan(BASE, [read_series(folder)]).tree.changes


def test_another_base_or_a_damaged_cache_runs_every_step(tmp_path, ran):
    folder = write_series(tmp_path)
    assert cached(folder) == cached(folder, "another")
    for entry in (tmp_path / "cache").iterdir():
        entry.write_bytes(entry.read_bytes()[:-9])
    cached(folder, "another")
    assert len(ran) == 3 * (2 + len(READS))


def test_a_codemod_that_reads_outside_the_tree_always_runs(tmp_path):
    folder = write_series(tmp_path)
    read = f"open({str(tmp_path / 'data')!r}).read()"
    small.write(folder, {"file.py": CODEMOD.format(name="file", read=read, imports="")})
    for text in ("old", "new"):
        small.write(tmp_path, {"data": text})
        assert text in cached(folder)["file.txt"].data.decode()
