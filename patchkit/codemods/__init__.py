"""The API for codemods and structure checks. docs/codemods.md describes it."""

from patchkit.codemods.scopes import Class, Function, Module
from patchkit.codemods.testing import assert_codemod, sample_tree
from patchkit.codemods.tree import Tree

__all__ = ["Class", "Function", "Module", "Tree", "assert_codemod", "sample_tree"]
