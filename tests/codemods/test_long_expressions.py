"""Whatever Python can parse can be edited. What it cannot is named."""

import pytest

from patchkit.codemods import sample_tree
from patchkit.errors import DoesNotFit


def summing(terms):
    return sample_tree({"a.py": "def f(a):\n    x = " + " + ".join(["a"] * terms) + "\n"})


def test_a_statement_of_two_thousand_terms_is_wrapped():
    function = summing(2000).find_function("f")
    function.replace_statement("x = ...", "if a:\n    __old__")
    assert function.code.startswith("def f(a):\n    if a:\n        x = a + a")
    with pytest.raises(DoesNotFit, match="matches 0 times"):
        function.insert_before("y = ...", "pass")


def test_a_file_that_is_too_deep_for_python_is_named():
    with pytest.raises(DoesNotFit, match=r"a\.py is nested too deeply"):
        summing(200_000).find_function("f")
