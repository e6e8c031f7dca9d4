"""Keep the command line as typed, so that a refusal can end with a corrected one."""

from patchkit.codemods import Tree

from .names import PACKAGE


def apply(tree: Tree) -> None:
    prepare = tree.find_function("prepare_server_args", file="srt/server_args.py")
    prepare.prepend("remember_command_line(argv)")
    prepare.import_from(f"{PACKAGE}.command_line", "remember_command_line")
