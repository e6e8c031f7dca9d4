"""Keep the command line as typed, so that a refusal can end with a corrected one."""

from patchkit.codemods import Tree

from .editing import PACKAGE, add_sorted_import


def apply(tree: Tree) -> None:
    prepare = tree.find_function("prepare_server_args", file="srt/server_args.py")
    prepare.prepend("remember_command_line(argv)")
    add_sorted_import(tree, prepare, f"{PACKAGE}.command_line", "remember_command_line")
