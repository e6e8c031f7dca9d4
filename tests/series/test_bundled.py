"""`save` copies a bundled series into workspaces, where later releases of patchkit must run it."""

import ast
import re

import pytest

from patchkit import codemods
from patchkit.series.catalog import BUNDLED
from tests.support.manual import PAGES, ROOT

SPANS = [span for page in PAGES for span in re.findall(r"(?s)```.*?```|`.*?`", page.read_text())]
SHOWN = set(re.findall(r"\w+", " ".join(SPANS)))
PUBLIC = (ROOT / "docs/architecture.md").read_text().partition("## The public Python API")[2]
MODULES = set(re.findall(r"`(patchkit[\w.]*)`", PUBLIC.partition("\n## ")[0]))
CLASSES = (codemods.Tree, codemods.Class, codemods.Function)
METHODS = {name for owner in CLASSES for name in dir(owner) if not name.startswith("__")}


def undocumented(code):
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import):
            names = (alias.name for alias in node.names)
            yield from (n for n in names if n.startswith("patchkit") and n not in MODULES)
        elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith("patchkit"):
            for alias in node.names:
                if node.module not in MODULES or alias.name not in SHOWN:
                    yield f"{node.module}.{alias.name}"
        elif isinstance(node, ast.Attribute) and node.attr in METHODS - SHOWN:
            yield node.attr


@pytest.mark.parametrize("name", ["ddtree", "sglang-fixes"])
def test_a_bundled_series_uses_only_the_documented_api(name):
    files = set(BUNDLED.glob(f"{name}/**/*.py")) - set(BUNDLED.glob("*/files/**/*.py"))
    used = {(file.name, use) for file in files for use in undocumented(file.read_text())}
    assert files and used == set()


@pytest.mark.parametrize(
    "code",
    [
        "import patchkit.launch",
        "from patchkit.codemods.source import parse",
        "from patchkit.codemods import patterns_of",
        "scope._splice()",
    ],
)
def test_the_check_sees_what_is_internal(code):
    assert list(undocumented(code))
