import pytest

from patchkit.audit import Audit
from patchkit.codemods import sample_tree
from patchkit.errors import BadInput

HEAD = """
format = 1
names = ["EAGLE", "is_eagle"]
covered_by = ["HAWK", "is_hawk"]
skip = ["hawk_*"]
releases = ["1.0", "2.0"]
"""
REASON = """
[[reason]]
why = "A hawk is drafted as an eagle is."
sites = [{{ at = "a.py:Runner.start", test = "is_eagle()"{} }}]
"""
RUNNER = """
class Runner:
    def start(self):
        if self.algorithm.is_eagle():
            {}
"""


@pytest.fixture
def problems(tmp_path):
    def run(files, record="", version=None):
        (tmp_path / "sites.toml").write_text(HEAD + record)
        files = {"a.py": files} if isinstance(files, str) else files
        stamp = {"_version.py": f"__version__ = version = '{version}'"} if version else {}
        return Audit.load(tmp_path / "sites.toml").problems(sample_tree(files | stamp))

    return run


@pytest.mark.parametrize(
    ("code", "test"),
    [
        ('x = name == "EAGLE"', "== 'EAGLE'"),
        ("x = 'EAGLE' != name", "!= 'EAGLE'"),
        ('x = name.lower() == "eagle"', "== 'eagle'"),
        ("x = algorithm is Algorithm.EAGLE", "== EAGLE"),
        ('x = name in ("EAGLE", "NGRAM")', "['EAGLE']"),
        ("x = {Algorithm.EAGLE: 1}", "EAGLE"),
        ("x = algorithm.is_eagle()", "is_eagle()"),
        ("x = is_eagle(algorithm)", "is_eagle()"),
        ('x = getattr(algorithm, "is_eagle")()', "'is_eagle'"),
        ('match name:\n    case "EAGLE": pass', "'EAGLE'"),
        ("@only(Algorithm.EAGLE)\ndef f(): pass", "EAGLE"),
    ],
)
def test_each_way_to_test_for_a_name_is_found(problems, code, test):
    (problem,) = problems(f"import os\n{code}")
    assert problem.startswith(f"a.py:{3 if code.startswith('match') else 2}: `{test}`")


@pytest.mark.parametrize(
    "code",
    [
        '# name == "EAGLE"',
        '"""Call algorithm.is_eagle() first."""',
        'x = "EAGLE is fast"',
        "x = algorithm.is_eagle3() or Algorithm.EAGLE3",
        'x = name in ("EAGLE", "HAWK")',
        'x = name in ("EAGLE",) + ("HAWK",)',
        "x = algorithm.is_eagle() and not algorithm.is_hawk()",
    ],
)
def test_prose_other_names_and_covered_tests_pass(problems, code):
    assert problems(code) == []


def test_a_mention_elsewhere_in_the_statement_covers_nothing(problems):
    assert len(problems('if name == "EAGLE":\n    x = "HAWK"')) == 1
    assert len(problems('f(a=name == "EAGLE", b=name == "HAWK")')) == 1


def test_a_recorded_site_passes_and_a_new_one_in_its_function_fails(problems):
    assert problems(RUNNER.format("pass"), REASON.format("")) == []
    assert problems(RUNNER.format('x = name == "EAGLE"'), REASON.format("")) == [
        "a.py:4: `== 'EAGLE'` in Runner.start is neither covered by the series "
        "nor recorded in sites.toml"
    ]


def test_a_second_site_just_like_the_recorded_one_fails_with_both_lines(problems):
    twice = RUNNER.format("other.is_eagle()")
    found = problems(twice, REASON.format(""))
    assert [problem.split()[0] for problem in found] == ["a.py:3:", "a.py:4:"]
    assert problems(twice, REASON.format(", count = 2")) == []


@pytest.mark.parametrize(("version", "passes"), [("2.0", 1), ("1.0", 0), ("1.0.1.dev3", 1)])
def test_another_releases_entry_counts_only_for_unknown_versions(problems, version, passes):
    found = problems(RUNNER.format("pass"), REASON.format(', releases = "2.0.."'), version)
    assert (not found) == passes


def test_lines_are_counted_in_a_file_with_a_bom_and_crlf(problems):
    (problem,) = problems('\ufeffa = 1\r\nb = 2\r\nc = d == "EAGLE"\r\n')
    assert problem.startswith("a.py:3:")


def test_skipped_files_are_not_read(problems):
    assert problems({"hawk_worker.py": "x = algorithm.is_eagle()"}) == []


def test_a_file_that_does_not_parse_is_never_taken_for_clean(problems):
    (problem,) = problems('x = name == "EAGLE"\ndef (')
    assert problem.startswith("a.py:2")


@pytest.mark.parametrize(
    ("record", "says"),
    [
        (REASON.format("").replace("A hawk is drafted as an eagle is.", " "), "why` is empty"),
        (REASON.format(', releases = "soon"'), "not a version"),
        (REASON.format(", cuont = 2"), "did you mean `count`"),
    ],
)
def test_a_mistake_in_the_record_is_named(problems, record, says):
    with pytest.raises(BadInput, match=says):
        problems("", record)
