import textwrap

import libcst as cst
import pytest

from patchkit.codemods import Tree, assert_codemod, sample_tree
from patchkit.errors import BadInput, DoesNotFit
from patchkit.files import File, MemoryFiles

BEFORE = '''
    class A:
        x = 1

        def f(self):
            """Doc."""
            # About y.
            y = g(1)  # Trailing.
            return not y
'''


@pytest.mark.parametrize(
    ("edit", "old", "new"),
    [
        (lambda f: f.prepend("a()"), '"""Doc."""\n', '"""Doc."""\n            a()\n'),
        (lambda f: f.append("a()"), "not y\n", "not y\n            a()\n"),
        (lambda f: f.insert_before("y = ...", "a()"), "# About", "a()\n            # About"),
        (lambda f: f.insert_after("y = ...", "a()"), "Trailing.\n", "Trailing.\n            a()\n"),
        (lambda f: f.replace("g(...)", "__old__ or 2"), "g(1)", "g(1) or 2"),
        (lambda f: f.replace("not y", "__old__ == 2"), "not y", "(not y) == 2"),
        (lambda f: f.replace("g", "a or b"), "g(1)", "(a or b)(1)"),
        (
            lambda f: f.replace_statement("y = ...", "with lock:\n    __old__"),
            "y = g",
            "with lock:\n                y = g",
        ),
        (lambda f: f.add_decorator("cache"), "def f", "@cache\n        def f"),
        (lambda f: f.add_import("import os"), "class A", "import os\n    class A"),
    ],
)
def test_a_function_edit_changes_only_its_place(edit, old, new):
    assert_codemod(
        lambda tree: edit(tree.find_function("A.f")), before=BEFORE, after=BEFORE.replace(old, new)
    )


def test_members_and_methods_land_after_the_named_one():
    def codemod(tree):
        owner = tree.find_class("A")
        owner.add_method("def h(self):\n    return 1", after="x")
        owner.add_member("z = 2")

    added = "x = 1\n        z = 2\n\n        def h(self):\n            return 1\n"
    assert_codemod(codemod, before=BEFORE, after=BEFORE.replace("x = 1\n", added))


def test_a_transformer_sees_only_the_definition():
    class Rename(cst.CSTTransformer):
        def leave_Integer(self, original_node, updated_node):
            return cst.Integer("7")

    assert_codemod(
        lambda tree: tree.find_function("A.f").transform(Rename()),
        before=BEFORE,
        after=BEFORE.replace("g(1)", "g(7)"),
    )


def test_bom_crlf_tabs_and_a_missing_last_newline_are_kept():
    before = "\ufeffdef f():\r\n\tx = 'é' + y\r\n\treturn x".encode()
    tree = Tree(MemoryFiles({"a.py": File(before, executable=True)}))
    function = tree.find_function("f")
    function.replace("y", "z")
    function.append("if x:\n    pass")
    after = before.replace(b"y", b"z") + b"\r\n\tif x:\r\n\t\tpass\r\n"
    assert tree.files.get("a.py") == File(after, executable=True)


def test_indenting_new_code_leaves_its_strings_alone():
    tree = sample_tree("def f():\n    pass\n")
    tree.find_function("f").append('return """a\nb"""')
    namespace = {}
    exec(tree.read("sample.py"), namespace)
    assert namespace["f"]() == "a\nb"


def test_an_import_goes_below_the_others_and_only_once():
    def codemod(tree):
        for _ in range(2):
            tree.module("sample.py").add_import("import os")

    before = '"""Doc."""\nfrom __future__ import annotations\n\nx = 1\n'
    assert_codemod(codemod, before=before, after=before.replace("ons\n", "ons\nimport os\n"))


@pytest.mark.parametrize(
    ("edit", "says"),
    [
        (lambda m: m.replace("g(2)", "h()"), r"matches 0 times.*\n  nearest: line \d: g\(1\)"),
        (lambda m: m.insert_after("g(1)", "h()"), "matches 2 times.*lines 3, 4"),
        (lambda m: m.insert_before("if b: ...", "h()"), "elif"),
        (lambda m: m.insert_before("g(1)", "h()", count=2), "shares its line"),
        (lambda m: m.replace("a = 1", "2"), "use replace_statement"),
        (lambda m: m.transform(cst.CSTTransformer()), "changed nothing"),
    ],
)
def test_an_edit_without_one_safe_place_is_refused(edit, says):
    tree = sample_tree("a = 1\nif a:\n    g(1)\nelif b: g(1)\n")
    with pytest.raises(DoesNotFit, match=says):
        edit(tree.module("sample.py"))
    assert not tree.files.changes


def test_a_member_that_is_already_there_is_refused():
    with pytest.raises(DoesNotFit, match="already has x"):
        sample_tree(BEFORE).find_class("A").add_member("x = 2")


def test_new_code_that_is_not_python_is_refused():
    with pytest.raises(BadInput, match="not valid Python"):
        sample_tree(BEFORE).find_function("A.f").append("if x")


def test_the_test_helper_fails_with_a_diff():
    with pytest.raises(AssertionError, match=r"-y = 3\n\+y = 2"):
        assert_codemod(
            lambda tree: tree.module("sample.py").append("y = 2"),
            before="x = 1\n",
            after="x = 1\ny = 3\n",
        )


@pytest.mark.parametrize(
    ("before", "pattern", "after"),
    [
        ("y = any(x for x in xs)", "(x for x in xs)", "y = any(z)"),
        ("y = a in(1, 2)", "(1, 2)", "y = a in z"),
        ('y = f"DFLASH{a}", "DFLASH"', '"DFLASH"', 'y = f"DFLASH{a}", z'),
    ],
)
def test_a_replaced_expression_leaves_its_neighbours_whole(before, pattern, after):
    assert_codemod(
        lambda tree: tree.module("sample.py").replace(pattern, "z"), before=before, after=after
    )


def test_code_that_is_only_a_comment_is_refused():
    with pytest.raises(BadInput, match="only a comment"):
        sample_tree(BEFORE).find_function("A.f").prepend("# A note.")


@pytest.mark.parametrize(
    "edit",
    [
        lambda f: f.prepend("a()"),
        lambda f: f.append("# Why.\na()"),
        lambda f: f.insert_before("return ...", "a()\n\nb()"),
        lambda f: f.insert_after("y = ...", "if y:\n    a()"),
    ],
)
def test_code_that_already_stands_at_its_place_is_not_repeated(edit):
    function = sample_tree(BEFORE).find_function("A.f")
    edit(function)
    with pytest.raises(DoesNotFit, match="already has"):
        edit(function)


@pytest.mark.parametrize(
    "edit",
    [
        lambda f: f.add_decorator("cache(size = 1)"),
        lambda f: f.replace_statement("y = ...", "__old__\ny += 1"),
        lambda f: f.replace_statement("return ...", "a()\n__old__"),
        lambda f: f.replace_statement("y = ...", "with lock:\n    __old__"),
    ],
)
def test_a_decorator_or_the_code_around_a_statement_is_not_repeated(edit):
    function = sample_tree(BEFORE).find_function("A.f")
    edit(function)
    with pytest.raises(DoesNotFit, match="already has"):
        edit(function)


def test_the_same_line_in_another_block_is_no_repeat():
    assert_codemod(
        lambda tree: tree.find_function("f").replace_statement("a()", "__old__\nb()"),
        before="def f():\n    if x:\n        a()\n    b()\n",
        after="def f():\n    if x:\n        a()\n        b()\n    b()\n",
    )


@pytest.mark.parametrize(
    ("before", "pattern", "item", "after"),
    [
        ("x = (1, 2)", "(..., 2)", "3", "x = (1, 2, 3)"),
        ("x = (1, (2))", "(..., 2)", "3", "x = (1, (2), 3)"),
        ("x = 1, 2", "(..., 2)", "3", "x = 1, 2, 3"),
        ("x = []", "[]", "3", "x = [3]"),
        ("x = {\n    1,\n    2,\n}", "{1, ...}", "3", "x = {\n    1,\n    2,\n    3,\n}"),
        ("x = [\n    1,\n]", "[1]", "3", "x = [\n    1,\n    3,\n]"),
        (
            "x = [\n    1,  # A.\n    2,  # B.\n]",
            "[1, 2]",
            "3",
            "x = [\n    1,  # A.\n    2,  # B.\n    3,\n]",
        ),
        ("f(\n    a,\n    b=1,\n)", "f(...)", "c=2", "f(\n    a,\n    b=1,\n    c=2,\n)"),
        ("f(\n    a, b\n)", "f(...)", "c=2", "f(\n    a, b, c=2\n)"),
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_an_item_is_added_once_and_laid_out_as_the_others(before, pattern, item, after, newline):
    def inside_a_function(code):
        return f"def g():\n{textwrap.indent(code, '    ')}\n".replace("\n", newline)

    tree = Tree(MemoryFiles({"a.py": File(inside_a_function(before).encode())}))
    tree.find_function("g").add_item(pattern, item)
    assert tree.read("a.py") == inside_a_function(after)
    with pytest.raises(DoesNotFit, match="already has"):
        tree.find_function("g").add_item(after.removeprefix("x = "), item)


@pytest.mark.parametrize("code", ["1, (2)", "f(x for x in y)", "x.y"])
def test_an_item_that_would_change_the_others_does_not_fit(code):
    with pytest.raises(DoesNotFit, match="line 1"):
        sample_tree(f"a = {code}\n").module("sample.py").add_item(code, "3")


IMPORTS = """
    import os
    from typing import TYPE_CHECKING, Optional

    from pkg.b import b
    from pkg.d import d

    if TYPE_CHECKING:
        from pkg.b import B

    def f():
        from pkg.b import b
"""


@pytest.mark.parametrize(
    ("names", "typing_only", "old", "new"),
    [
        (("pkg.a", "a"), False, "from pkg.b", "from pkg.a import a\n    from pkg.b"),
        (("pkg.c", "c", "C"), False, "from pkg.d", "from pkg.c import C, c\n    from pkg.d"),
        (("pkg.b", "a", "b"), False, "import b", "import a, b"),
        (("pkg.b", "b"), False, "", ""),
        (("typing", "Callable"), False, "Optional", "Callable, Optional"),
        (("pkg.c", "C"), True, "import B", "import B\n        from pkg.c import C"),
        (
            ("pkg.d", "x" * 70),
            False,
            "import d",
            f"import (\n        d,\n        {'x' * 70},\n    )",
        ),
        (("other", "e"), False, "import d", "import d\n    from other import e"),
    ],
)
def test_an_import_lands_where_isort_would_put_it(names, typing_only, old, new):
    assert_codemod(
        lambda tree: tree.find_function("f").import_from(*names, typing_only=typing_only),
        before=IMPORTS,
        after=IMPORTS.replace(old, new, 1),
    )


def test_a_replacement_can_be_kept_inside_one_call():
    assert_codemod(
        lambda tree: tree.find_function("f").replace("n", "n + 1", inside="g(...)"),
        before="def f(n):\n    return h(n), g(size=n)\n",
        after="def f(n):\n    return h(n), g(size=n + 1)\n",
    )


def test_an_attribute_stands_apart_and_code_can_go_below_a_functions_imports():
    def codemod(tree):
        tree.find_class("A").add_attribute("z = 2")
        tree.find_function("A.f").prepend("a()", below_imports=True)

    before = "class A:\n    x = 1\n\n    def f():\n        import os\n\n        b()\n\n    y = 1\n"
    after = before.replace("x = 1", "x = 1\n\n    z = 2").replace("b()", "a()\n        b()")
    assert_codemod(codemod, before=before, after=after)
