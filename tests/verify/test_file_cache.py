"""`verify` parses only the files that changed, and says the same as without its cache."""

import ast
import os
import threading

from patchkit.workflows.verify import verify
from tests.support import small
from tests.support.toy_server import toy_series

AUDIT = """\
from pathlib import Path

from patchkit.audit import Audit


def check_sites(tree):
    return Audit.load(Path(__file__).with_name("sites.toml")).problems(tree)
"""
FILES = {
    "srt/gives.py": "GIFT = 1\n",
    "srt/takes.py": "from sglang.srt.gives import GIFT\n",
    "srt/stars.py": "from sglang.srt.gives import *\n\nprint(GIFT)\n",
    "srt/tests.py": "def of(kind):\n    return kind == 'EAGLE'\n",
}


def problems(patchkit):
    return [problem for rung in verify(patchkit.workspace).rungs for problem in rung.problems]


def test_only_the_edited_file_is_parsed_again(toy, monkeypatch):
    toy_series(toy, FILES, own={"checks.py": AUDIT, "sites.toml": 'names = ["EAGLE"]'})
    first, parsed, parse = problems(toy), [], ast.parse
    assert len(first) == 1
    monkeypatch.setattr(ast, "parse", lambda data, *rest: parsed.append(data) or parse(data, *rest))
    small.write(toy.package, {"srt/gives.py": "GIFT = 2\n"})
    assert problems(toy) == first
    assert parsed == [b"GIFT = 2\n"]


def test_an_edit_still_breaks_the_unchanged_files_that_depend_on_it(toy):
    toy_series(toy, FILES)
    assert problems(toy) == []
    small.write(toy.package, {"srt/gives.py": "PRESENT = 1\n"})
    assert {problem.split(":")[0] for problem in problems(toy)} == {"srt/stars.py", "srt/takes.py"}


def test_the_audit_looks_again_when_it_watches_other_names(toy):
    toy_series(toy, FILES, own={"checks.py": AUDIT, "sites.toml": 'names = ["EAGLE"]'})
    assert problems(toy)
    small.write(toy.root / "patches/toy", {"sites.toml": 'names = ["EAG"]'})
    assert not problems(toy)


def test_a_damaged_cache_is_ignored(toy):
    toy_series(toy, {"srt/extra.py": "EXTRA = typo\n"})
    first = problems(toy)
    (toy.workspace.state / "cache" / "files").write_bytes(b"\xff")
    assert problems(toy) == first != []


def test_many_new_files_are_read_by_several_processes_with_the_same_result(toy, monkeypatch):
    toy_series(toy, {f"srt/new{number:02}.py": f"A = typo{number}\n" for number in range(16)})
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    monkeypatch.setattr(threading, "active_count", lambda: 1)
    parsed, parse = [], ast.parse
    monkeypatch.setattr(ast, "parse", lambda data, *rest: parsed.append(data) or parse(data, *rest))
    assert problems(toy) == [f"srt/new{n:02}.py:1: undefined name 'typo{n}'" for n in range(16)]
    assert not parsed  # Not in this process.
