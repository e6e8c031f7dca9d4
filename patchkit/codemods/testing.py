"""Try a codemod or a check on a few lines, with no SGLang at hand."""

import difflib
import textwrap
from collections.abc import Callable, Mapping

from patchkit.codemods.tree import Tree
from patchkit.files import File, MemoryFiles

Sample = str | Mapping[str, str]


def sample_tree(sample: Sample) -> Tree:
    """A tree of the given sources by path; one string is `sample.py`. Each is dedented."""
    sources = _sources(sample)
    return Tree(MemoryFiles({path: File(text.encode()) for path, text in sources.items()}))


def assert_codemod(codemod: Callable[[Tree], None], *, before: Sample, after: Sample) -> None:
    """Raise AssertionError, with a diff, unless `codemod` turns `before` into `after`.

    Files that `after` leaves out must stay as they were.
    """
    tree = sample_tree(before)
    codemod(tree)
    expected = _sources(before) | _sources(after)
    lines: list[str] = []
    for path in sorted({*expected, *tree.files.paths()}):
        wanted = expected.get(path, "").splitlines(keepends=True)
        found = tree.read(path).splitlines(keepends=True) if tree.exists(path) else []
        lines += difflib.unified_diff(wanted, found, f"expected {path}", f"actual {path}")
    if lines:
        raise AssertionError("the codemod gave another result:\n" + "".join(lines))


def _sources(sample: Sample) -> dict[str, str]:
    sources = {"sample.py": sample} if isinstance(sample, str) else sample
    return {path: textwrap.dedent(text).lstrip("\n") for path, text in sources.items()}
