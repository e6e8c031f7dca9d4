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
