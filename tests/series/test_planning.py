import pytest

from patchkit.errors import BadInput, DoesNotFit
from patchkit.series import plan, resolve
from patchkit.workspace import Workspace
from tests.support import small
from tests.support.patches import site


def planned(root, *names, args=small.ARGS):
    files = small.PACKAGE | {"srt/server_args.py": args}
    return plan(site(files), resolve(Workspace(root), names), version="1.2.3")


def outcomes(result):
    return [(step.outcome, step.variant) for step in result.results]


def variants(root, first="", second=""):
    manifest = f"""
        [[step]]
        name = "ten"
        why = "Because."
        [[step.variant]]
        name = "old"
        diff = "old.diff"
        {first}
        [[step.variant]]
        name = "new"
        diff = "new.diff"
        {second}
    """
    diffs = {
        "old.diff": small.returning("first", 1, 10),
        "new.diff": small.returning("first", 5, 10),
    }
    small.series(root, "toy", manifest, diffs)


def test_a_variant_is_chosen_by_what_fits(tmp_path):
    variants(tmp_path)
    assert outcomes(planned(tmp_path, "toy")) == [("applied", "old")]
    newer = small.ARGS.replace("return 1", "return 5")
    assert outcomes(planned(tmp_path, "toy", args=newer)) == [("applied", "new")]


def test_a_variant_whose_condition_holds_must_fit(tmp_path):
    variants(tmp_path, first='when = { symbol = "first" }')
    with pytest.raises(DoesNotFit, match=r'"ten" of toy does not fit sglang 1.2.3\n  variant old'):
        planned(tmp_path, "toy", args=small.ARGS.replace("return 1", "return 5"))


def test_no_variant_for_the_tree_is_a_miss(tmp_path):
    variants(tmp_path, 'when = { file = "gone.py" }', 'unless = { text = "ServerArgs" }')
    with pytest.raises(DoesNotFit, match=r"conditions of no variant \(old, new\)"):
        planned(tmp_path, "toy")


@pytest.mark.parametrize(
    ("condition", "holds"),
    [
        ('symbol = "ServerArgs.port"', True),
        ('symbol = "first", text = "return 1"', True),
        ('symbol = "first", text = "return 2"', False),
        ('symbol = "first", file = "version.py"', False),
        ('file = "srt/*_args.py"', True),
        ('file = "version.py", text = "ServerArgs"', False),
    ],
)
def test_a_step_whose_condition_is_false_is_not_needed(tmp_path, condition, holds):
    folder = small.diff_series(tmp_path, "toy", small.returning("first", 1, 10))
    small.edit(folder / "series.toml", "diff =", f"when = {{ {condition} }}\ndiff =")
    assert outcomes(planned(tmp_path, "toy")) == [("applied" if holds else "not needed", None)]


def test_a_diff_that_upstream_absorbed_is_noticed_and_not_reversed(tmp_path):
    small.diff_series(tmp_path, "toy", small.returning("first", 0, 1))
    result = planned(tmp_path, "toy")
    assert (outcomes(result), result.tree.changes) == ([("already upstream", None)], {})


@pytest.mark.parametrize("value", [10, 11])
def test_a_clash_names_both_steps(tmp_path, value):
    small.three_kinds(tmp_path)
    small.diff_series(tmp_path, "mine", small.returning("first", 1, value))
    with pytest.raises(
        DoesNotFit, match=r'"mine-step" of mine.*\n.*clashes with step "ten" of toy'
    ):
        planned(tmp_path, "toy", "mine")


def test_a_new_file_does_not_replace_one_of_upstream(tmp_path):
    manifest = '[[step]]\nname = "a"\nwhy = "b"\nfiles = { "version.py" = "mine.py" }'
    small.series(tmp_path, "toy", manifest, {"mine.py": "x = 1\n"})
    with pytest.raises(DoesNotFit, match=r"version.py, which is already there"):
        planned(tmp_path, "toy")


@pytest.mark.parametrize(
    ("code", "error", "says"),
    [
        ("def apply(tree):\n    1 / 0\n", BadInput, r"flag.py:2: ZeroDivisionError"),
        ("def apply(tree:\n", BadInput, r"flag.py:1: SyntaxError"),
        ("x = 1\n", BadInput, "no function `apply`"),
        ("def apply(tree):\n    pass\n", DoesNotFit, "changed nothing"),
    ],
)
def test_a_faulty_codemod_is_reported_by_its_line(tmp_path, code, error, says):
    small.write(small.three_kinds(tmp_path), {"codemods/flag.py": code})
    with pytest.raises(error, match=says):
        planned(tmp_path, "toy")


def test_a_codemod_may_import_its_neighbours(tmp_path):
    code = 'from .names import CODE\ndef apply(tree):\n    tree.module("version.py").append(CODE)\n'
    files = {"codemods/flag.py": code, "codemods/names.py": 'CODE = "A = 1"'}
    small.write(small.three_kinds(tmp_path), files)
    assert planned(tmp_path, "toy").tree.get("sglang/version.py").data.endswith(b"A = 1\n")


def test_a_shipped_file_cannot_take_the_place_of_a_folder(tmp_path):
    manifest = '[[step]]\nname = "a"\nwhy = "b"\nfiles = { "srt" = "x.py" }'
    small.series(tmp_path, "toy", manifest, {"x.py": ""})
    with pytest.raises(DoesNotFit, match="needs a folder where the file srt"):
        planned(tmp_path, "toy")
