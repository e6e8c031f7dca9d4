import pytest

from patchkit.errors import BadInput
from patchkit.series import find, resolve
from patchkit.workspace import Workspace
from tests.support import small

STEP = '[[step]]\nname = "a"\nwhy = "b"\n'


@pytest.mark.parametrize(
    ("manifest", "says"),
    [
        ("testd = []", "`testd` is not a known key; did you mean `tested`"),
        (STEP + 'Diff = "x.diff"', r"`step\[1\].Diff` is not a known key; did you mean `diff`"),
        ('[[step]]\nname = "a"\ndiff = "x.diff"', r"`step\[1\].why` is missing"),
        (STEP, "has no action"),
        (STEP + 'diff = "x.diff"\ncodemod = "x.diff"', "has codemod and diff"),
        (STEP + 'diff = "y.diff"', "names y.diff, and there is no such file"),
        (STEP + 'files = {"../x" = "x.diff"}', "outside the package"),
        (STEP + 'diff = "x.diff"\nwhen = {symbl = "A"}', "did you mean `symbol`"),
        (STEP + 'files = {"sglang/srt/x" = "x.diff"}', "starts with sglang/"),
        (STEP + 'diff = "x.diff"\nwhen = {file = "python/sglang/x.py"}', "starts with python/"),
        (STEP + 'diff = "x.diff"\nwhen = {file = "srt/"}', "names a folder"),
        (STEP + 'diff = "x.diff"\nwhen = "old"', "names the condition 'old', and there is none"),
        ('[condition]\nold = "srt/x.py"', "`condition.old` must be a table"),
        ('[condition]\nold = {fil = "x"}', "did you mean `file`"),
        (2 * (STEP + 'diff = "x.diff"\n'), "repeats 'a'"),
        ('tested = "0.5.11"', "must be a list of strings"),
        ('[step]\nname = "a"', "must be a list of tables"),
        ("description = oops", "not valid TOML.*line 2"),
    ],
)
def test_a_mistake_names_the_file_and_the_key(tmp_path, manifest, says):
    small.series(tmp_path, "toy", manifest, {"x.diff": ""})
    with pytest.raises(BadInput, match=rf"toy/series.toml.*{says}"):
        find(Workspace(tmp_path), "toy")


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("", "is empty"),
        ("```toml\nformat = 1\n```", "Markdown fence"),
        ("format\xa0= 1", "non-breaking"),
        ("description = \u201cx\u201d", "curly quotes"),
        ('enabled_by = ""', "`enabled_by` is empty"),
    ],
)
def test_what_a_paste_or_a_failed_copy_leaves_is_named(tmp_path, text, says):
    small.write(tmp_path, {"patches/toy/series.toml": text})
    with pytest.raises(BadInput) as raised:
        find(Workspace(tmp_path), "toy")
    assert says in f"{raised.value.message} {raised.value.hint}"


def test_a_newer_format_is_refused_before_its_keys_are_judged(tmp_path):
    small.write(tmp_path, {"patches/toy/series.toml": "format = 3\nnovelty = 1\n"})
    with pytest.raises(BadInput, match="reads formats up to 2"):
        find(Workspace(tmp_path), "toy")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_manifest_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    manifest = small.three_kinds(tmp_path) / "series.toml"
    clean = find(Workspace(tmp_path), "toy")
    manifest.write_bytes(manifest.read_text().replace("\n", newline).encode(encoding))
    assert find(Workspace(tmp_path), "toy") == clean


def test_a_named_condition_is_the_one_written_out(tmp_path):
    steps = STEP + 'when = IT\n[[step.variant]]\nname = "v"\ndiff = "x.diff"\nunless = IT\n'
    condition = '{ symbol = "A", text = "b" }'
    folder = small.series(tmp_path, "toy", steps.replace("IT", condition), {"x.diff": ""})
    written_out = find(Workspace(tmp_path), "toy")
    named = f"[condition]\nold = {condition}\n" + steps.replace("IT", '"old"')
    (folder / "series.toml").write_text(f"format = 1\n{named}")
    assert find(Workspace(tmp_path), "toy").steps == written_out.steps
    assert written_out.steps[0].when.symbol == written_out.steps[0].actions[0].unless.symbol == "A"


def test_a_series_comes_after_those_that_it_requires(tmp_path):
    small.series(tmp_path, "low", "")
    small.series(tmp_path, "high", 'requires = ["low"]')
    assert [s.name for s in resolve(Workspace(tmp_path), ["high", "low"])] == ["low", "high"]
    small.series(tmp_path, "low", 'requires = ["high"]')
    with pytest.raises(BadInput, match="high -> low -> high"):
        resolve(Workspace(tmp_path), ["high"])


def test_a_workspace_series_wins_over_a_bundled_one(tmp_path):
    assert find(Workspace(tmp_path), "ddtree").steps
    small.series(tmp_path, "ddtree", "")
    assert not find(Workspace(tmp_path), "ddtree").steps


def test_an_unknown_series_names_the_nearest(tmp_path):
    with pytest.raises(BadInput, match="did you mean ddtree"):
        find(Workspace(tmp_path), "DDTree")
