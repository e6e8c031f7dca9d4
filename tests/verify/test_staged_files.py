"""A launch runs exactly the files that a push would send."""

import pytest

from patchkit.workflows.pull import pull
from tests.support import small, toy_server
from tests.support.ssh import make_venv
from tests.support.toy_server import SMOKE, toy_series

pytestmark = pytest.mark.slow
LIBRARIES = {f"srt/{name}.so": "stock" for name in ("deleted", "kept", "rebuilt")}
LIST = """return " ".join(
        f"{file.name}={file.read_text()}"
        for file in sorted((launch.runtime.tree / "sglang/srt").glob("*.so*"))
    )"""


@pytest.mark.parametrize(("place", "kept"), [("here", "stock"), ("host", "own")])
def test_a_launch_has_the_changed_libraries_and_no_backup(
    patchkit, tmp_path, monkeypatch, place, kept
):
    monkeypatch.setenv("PATCHKIT_CACHE", str(tmp_path / "cache"))
    pull(patchkit.workspace, str(small.source(tmp_path / "source", toy_server.FILES | LIBRARIES)))
    smoke = SMOKE.replace('return "the answer is right"', LIST)
    toy_series(
        patchkit, {"srt/rebuilt.so": "new", "srt/added.so": "new"}, {"smoke/smoke.py": smoke}
    )
    (patchkit.package / "srt/deleted.so").unlink()
    (patchkit.package / "srt/kept.so.old").write_text("a backup")
    host = toy_server.install_in(make_venv(tmp_path / "host"))
    small.write(host.package, dict.fromkeys(LIBRARIES, "own"))
    where = ["--python" if place == "here" else "--on", host.root]
    said = patchkit("verify", "--launch", *where).stdout
    assert f" added.so=new kept.so={kept} rebuilt.so=new " in said.replace("\n", " ")
