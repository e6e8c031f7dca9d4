import pytest

from patchkit.codemods import sample_tree
from patchkit.errors import DoesNotFit

SOURCES = {
    "a.py": """
        LIMIT = 3

        class Worker:
            size: int = 1

            def run(self):
                def inner():
                    return launch(1, fast=True)
                return inner()

        if LIMIT:
            def guarded(): ...
    """,
    "pkg/b.py": """
        class Other:
            def run(self):
                # class Worker: is only a comment here
                return 'x' == self.name
    """,
}


@pytest.fixture
def tree():
    return sample_tree(SOURCES)


def test_a_symbol_is_found_in_whatever_file_holds_it(tree):
    assert str(tree.find_function("Other.run")) == "Other.run (pkg/b.py)"
    assert tree.find_class("Worker").line == 3
    assert tree.find_function("guarded").path == "a.py"
    assert tree.find_module("LIMIT").path == "a.py"
    assert tree.has("Worker.size") and not tree.has("Worker.inner")


def test_two_matches_are_listed_and_neither_is_taken(tree):
    with pytest.raises(DoesNotFit, match=r"2 times: Worker.run \(a.py:6\), Other.run \(pkg/b.py:2"):
        tree.find_function("*.run")


def test_a_pattern_or_a_glob_narrows_the_matches(tree):
    assert tree.find_function("*.run", containing='"x" == ...').name == "Other.run"
    assert tree.find_function("*.run", file="pkg/*").name == "Other.run"


def test_a_pattern_alone_finds_the_innermost_function(tree):
    assert tree.find_function(containing="launch(...)").name == "Worker.run.inner"


@pytest.mark.parametrize(
    ("symbol", "nearest"),
    [("Workers.run", "Worker.run"), ("Worker.runs", "Worker.run"), ("run", "Worker.run")],
)
def test_a_miss_names_the_nearest_symbol_and_its_file(tree, symbol, nearest):
    with pytest.raises(DoesNotFit, match=rf"no function {symbol}; nearest: .*{nearest} \(a.py"):
        tree.find_function(symbol)


def test_selectors_see_earlier_edits(tree):
    tree.module("pkg/b.py").append("class Worker: ...")
    with pytest.raises(DoesNotFit, match="2 times"):
        tree.find_class("Worker")
    tree.files.update({"a.py": None})
    assert tree.find_class("Worker").path == "pkg/b.py"


@pytest.mark.parametrize(
    ("pattern", "count"),
    [
        ("launch(1, fast=True)", 1),
        ("launch(1)", 0),
        ("launch(True, fast=True)", 0),
        ("launch(..., fast=True)", 1),
        ("launch(..., fast=False)", 0),
        ("launch(1, ...)", 1),
        ("return ...", 2),
        ("if LIMIT: ...", 1),
        ("if not LIMIT: ...", 0),
    ],
)
def test_patterns_match_by_structure(tree, pattern, count):
    assert tree.module("a.py").count(pattern) == count
