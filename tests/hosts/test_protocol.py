"""Typed requests: what crosses, what is refused, and which sources travel."""

import subprocess
import sys
import zipfile
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Literal, NamedTuple, TypedDict

import pytest

from patchkit.remote import framing, shipping
from patchkit.remote.site import description
from patchkit.remote.values import Mismatch, parse
from patchkit.targets.connection import connect
from patchkit.targets.host import Host


class Entry(TypedDict):
    digest: str | None


class Row(NamedTuple):
    path: Path
    entries: dict[str, Entry]
    side: Literal["old", "new"] = "old"


@dataclass
class Reply:
    rows: tuple[Row, ...]
    pair: tuple[bytes, float]
    names: set[str]


def crossed(kind, value):
    return parse(kind, framing.decode(BytesIO(framing.encode(value)).read))


def test_a_value_arrives_with_its_types():
    reply = Reply((Row(Path("a"), {"b": {"digest": None}}, "new"),), (b"\0", 1), {"c"})
    assert repr(crossed(Reply | None, reply)) == repr(reply)


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (int, True),
        (str, b""),
        (list[str], "text"),
        (tuple[int, int], [1]),
        (Entry, {}),
        (Entry, {"digest": "", "more": 1}),
        (Row, ["a", {}, "middle"]),
        (Row, {"path": "a"}),
        (Reply | None, 0),
    ],
)
def test_a_value_of_another_type_is_refused(kind, value):
    with pytest.raises(Mismatch):
        crossed(kind, value)


def test_a_bundle_passes_on_the_files_that_it_was_made_of(tmp_path):
    files = shipping.all_files()
    assert {"patchkit/errors.py", "patchkit/remote/site/manifest.py"} <= files.keys()
    assert not [path for path in files if "/workflows/" in path]
    with zipfile.ZipFile(tmp_path / "bundle.pyz", "w") as archive:
        for path, source in files.items():
            archive.writestr(path, source)
        archive.writestr(
            "__main__.py",
            "import patchkit.remote.deploy.bundled, patchkit.remote.shipping as s\n"
            "print(*s.all_files())",
        )
    printed = subprocess.check_output([sys.executable, "-IS", tmp_path / "bundle.pyz"], text=True)
    assert sorted(printed.split()) == sorted(files)


@pytest.mark.slow
def test_a_fault_of_ours_is_not_blamed_on_the_host(local):
    with pytest.raises(TypeError), connect(Host("box", python=str(local.root))) as connection:
        assert connection.call(description.describe).version + 1
