import runpy

import pytest

from patchkit.errors import BadInput
from patchkit.workflows.apply import apply
from patchkit.workflows.new import new
from patchkit.workflows.save import save
from tests.support import small


def test_the_scaffolds_apply_pass_their_test_and_can_fail(pulled):
    pulled("new", "mine", "--codemod", "add-flag", "--check")
    runpy.run_path(str(pulled.root / "patches/mine/tests/test_add_flag.py"))[
        "test_marks_the_package"
    ]()
    apply(pulled.workspace, ["mine"])
    pulled("verify")
    small.edit(pulled.package / "srt/server_args.py", "return 1", "breakpoint()")
    save(pulled.workspace, None, step=None, why="Debugging.")
    assert "a breakpoint() is left" in pulled("verify", status=1).stdout


@pytest.mark.parametrize(
    ("name", "requires", "says"),
    [
        ("ddtree", (), "already a series"),
        ("../up", (), "cannot name"),
        ("a", ("b",), "no series 'b'"),
    ],
)
def test_a_refused_series_leaves_nothing_behind(patchkit, name, requires, says):
    with pytest.raises(BadInput, match=says):
        new(patchkit.workspace, name, requires=requires, codemod=None, check=False)
    assert not list(patchkit.root.iterdir())


def test_a_series_that_cannot_go_on_top_at_once_says_what_to_apply(pulled):
    options = {"requires": (), "check": False}
    assert new(pulled.workspace, "plain", codemod=None, **options).to_apply == []
    assert new(pulled.workspace, "mine", codemod="flag", **options).to_apply == ["plain", "mine"]
