"""Add DDTree's flags where each annotated field names the namespace that publishes it."""

from patchkit.codemods import Tree

from .flags_by_annotation import add_fields


def apply(tree: Tree) -> None:
    add_fields(tree, 'NS("spec")')
